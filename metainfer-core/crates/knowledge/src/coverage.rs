//! Which models a workspace can serve: those that a verified recipe covers, or a shipped one. Drafts never count.

use std::path::{Path, PathBuf};

use metainfer_download::HubOptions;
use metainfer_engine::{Engine, EngineOptions, LoadError};
use metainfer_model::{Checkpoint, ModelError, Progress, Recipe, RecipeError, read_config, recipe};
use metainfer_util::text::quote_word;

use crate::{KnowledgeError, Workspace};

/// Whether a model can be served.
#[derive(Debug)]
#[non_exhaustive]
pub struct Coverage {
    /// The model's directory.
    pub folder: PathBuf,
    /// The name of the recipe that covers it, or why none does.
    pub recipe: Result<String, RecipeError>,
}

/// The verified recipes at the last commit that was fetched, newest first.
/// One that this release cannot read is left out with a warning, so that it cannot stop other models.
pub fn recipes(workspace: &Workspace) -> Result<Vec<Recipe>, KnowledgeError> {
    Ok(workspace.verified_recipes()?.iter().filter_map(|(path, text)| parse(path, text)).collect())
}

/// Tries `recipes`, then the shipped ones, on `model`: a directory or a Hugging Face id. No weights are loaded.
pub fn check(
    model: &str,
    recipes: &[Recipe],
    hub: &HubOptions,
    mut progress: impl FnMut(Progress),
) -> Result<Coverage, ModelError> {
    metainfer_download::check_before_download(model, hub)?;
    let directory = metainfer_download::resolve_model_directory(model, hub, &mut progress)?;
    Ok(Coverage { recipe: find_covering_recipe(&directory, recipes)?, folder: directory })
}

/// [`Engine::load_with_progress`], with the workspace's recipes after those of `options`.
///
/// The remote is asked only if the model is not covered without it. If it still is not, the error says how to learn it.
/// A workspace or a remote that fails is a warning, since the shipped recipes need neither.
pub fn load(
    workspace: Option<&Workspace>,
    model: &str,
    options: &EngineOptions,
    mut progress: impl FnMut(Progress),
) -> Result<Engine, LoadError> {
    with_recipes(workspace, model, options, |options| Engine::load_with_progress(model, options, &mut progress))
}

/// As [`load`], for any `attempt` that needs the model's recipe.
pub fn with_recipes<T>(
    workspace: Option<&Workspace>,
    model: &str,
    options: &EngineOptions,
    mut attempt: impl FnMut(&EngineOptions) -> Result<T, LoadError>,
) -> Result<T, LoadError> {
    retry_after_pull_if_uncovered(workspace, model, || {
        let mut options = options.clone();
        match workspace.map(recipes).transpose() {
            Ok(verified) => options.recipes.extend(verified.unwrap_or_default()),
            Err(error) => tracing::warn!("going on without the workspace's recipes: {error}"),
        }
        attempt(&options)
    })
}

/// If no recipe covers `model`, pulls and makes the `attempt` again. If none does then, the error says how to learn it.
pub fn retry_after_pull_if_uncovered<T>(
    workspace: Option<&Workspace>,
    model: &str,
    mut attempt: impl FnMut() -> Result<T, LoadError>,
) -> Result<T, LoadError> {
    let mut outcome = attempt();
    if let (Err(LoadError::Recipe(_)), Some(workspace)) = (&outcome, workspace) {
        match workspace.fetch() {
            Ok(_) => outcome = attempt(),
            Err(error) => tracing::warn!("cannot tell whether another machine has learned this model: {error}"),
        }
    }
    outcome.map_err(|error| match error {
        LoadError::Recipe(cause) if can_be_learned(&cause) => {
            let mut command = format!("metainfer learn {}", quote_word(model));
            if let Some(workspace) = workspace {
                command += &format!(" --workspace {}", quote_word(&workspace.folder().to_string_lossy()));
            }
            LoadError::NotCovered { cause, command }
        }
        error => error,
    })
}

/// The rest are faults of the model's own files, which no recipe can fix.
fn can_be_learned(error: &RecipeError) -> bool {
    use RecipeError::{MissingTensor, Pinned, UnaccountedTensors, UnknownModelType};
    matches!(error, UnknownModelType { .. } | Pinned { .. } | MissingTensor(_) | UnaccountedTensors { .. })
}

pub fn parse(path: &str, text: &str) -> Option<Recipe> {
    Recipe::parse(text).inspect_err(|error| tracing::warn!("leaving out {path}: {error}")).ok()
}

pub fn find_covering_recipe(directory: &Path, recipes: &[Recipe]) -> Result<Result<String, RecipeError>, ModelError> {
    resolve_recipe(directory, &[recipes, recipe::get_shipped_recipes()].concat())
}

/// Like [`find_covering_recipe`], without the shipped recipes.
pub fn resolve_recipe(directory: &Path, recipes: &[Recipe]) -> Result<Result<String, RecipeError>, ModelError> {
    let ((config, _), shapes) = (read_config(directory)?, Checkpoint::open(directory)?.shapes());
    Ok(recipe::resolve(recipes, &config, &shapes, false).map(|resolved| resolved.recipe))
}
