//! Architectures as data. A recipe specifies a decoder's blocks, the config key for each size and the tensor for each
//! weight. Resolving it against a config and a checkpoint yields an [`Architecture`].

mod blocks;
mod error;
mod experts;
mod format;
mod keys;
mod linear;
mod modules;
mod positions;
mod rule;
mod scope;
mod tensors;
#[cfg(all(test, feature = "engine"))]
mod tests;
mod text;
mod value;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{LazyLock, OnceLock};

pub use error::RecipeError;
pub use format::{FORMAT, Recipe};
use metainfer_compute::Architecture;

use super::Config;

type Result<T, E = RecipeError> = std::result::Result<T, E>;

/// A recipe resolved against one model.
#[derive(Clone, Debug, PartialEq)]
pub struct ResolvedRecipe {
    /// The recipe's name.
    pub recipe: String,
    pub architecture: Architecture,
    /// The model's context length, including RoPE scaling.
    pub max_positions: Option<usize>,
}

/// If set, only the recipes and notes with these names count as shipped.
static SHIPPED_ALLOWLIST: OnceLock<Vec<String>> = OnceLock::new();

/// Restricts this process to the shipped recipes in the comma-separated `names`, so that the others can be learned
/// again. Must be called before any shipped recipe is used.
pub fn restrict_shipped_recipes(names: &str) {
    let names = SHIPPED_ALLOWLIST.get_or_init(|| names.split(',').map(|name| name.trim().into()).collect());
    let is_shipped = |name: &str| get_shipped_recipes().iter().any(|recipe| recipe.name == name);
    for name in names.iter().filter(|name| !name.is_empty() && !is_shipped(name)) {
        tracing::warn!("METAINFER_SHIPPED_RECIPES names `{name}`, which is not a shipped recipe");
    }
}

/// Whether [`restrict_shipped_recipes`] excluded the recipe and notes directory called `name`.
pub fn is_excluded(name: &str) -> bool {
    SHIPPED_ALLOWLIST.get().is_some_and(|names| !names.iter().any(|kept| kept == name))
}

/// The recipes compiled in from `notebooks-cn/`.
pub fn get_shipped_recipes() -> &'static [Recipe] {
    const TEXTS: &[&str] = &include!(concat!(env!("OUT_DIR"), "/recipes.rs"));
    static RECIPES: LazyLock<Vec<Recipe>> = LazyLock::new(|| {
        let all = TEXTS.iter().map(|text| Recipe::parse(text).expect("a shipped recipe is valid"));
        all.filter(|recipe| !is_excluded(&recipe.name)).collect()
    });
    &RECIPES
}

/// Resolves the first of `recipes` that covers the model. If none does, returns the error of the first one that lists
/// its `model_type`. `shapes` must contain every tensor of the checkpoint.
pub fn resolve(
    recipes: &[Recipe],
    config: &Config,
    shapes: &BTreeMap<String, Vec<usize>>,
    ignore_pins: bool,
) -> Result<ResolvedRecipe> {
    let model_type = config.model_type();
    let mut first_error = None;
    for recipe in recipes.iter().filter(|recipe| recipe.model_types.iter().any(|covered| covered == model_type)) {
        let pins = if ignore_pins { Ok(()) } else { keys::check_pins(recipe, config) };
        match pins.and_then(|()| blocks::resolve(recipe, config, shapes)) {
            Ok(resolved) => return Ok(resolved),
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    Err(first_error.unwrap_or_else(|| {
        let covered: BTreeSet<_> = recipes.iter().flat_map(|recipe| recipe.model_types.clone()).collect();
        RecipeError::UnknownModelType { model_type: model_type.into(), covered: covered.into_iter().collect() }
    }))
}
