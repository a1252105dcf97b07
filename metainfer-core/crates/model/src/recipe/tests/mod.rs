//! Test helpers: the fixture recipes, and a model whose config and tensors can be edited.

mod coverage;
mod evidence;
mod hybrid;
mod logits;
mod quantized;
#[path = "../../../../../../tests/common/recorded_logits.rs"]
mod recorded_logits;
mod rules;
mod text;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use metainfer_compute::Attention;
use metainfer_test_support::recording::{self, fixture};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value as Json;

use super::{Recipe, RecipeError, ResolvedRecipe, get_shipped_recipes, resolve};
use crate::{Checkpoint, Config};

/// The shipped recipes and the fixture recipes that only test blocks.
fn load_all_recipes() -> Vec<Recipe> {
    let files = fs::read_dir(fixture("recipes")).unwrap().map(|entry| entry.unwrap().path());
    let parse = |file: &Path| {
        Recipe::parse(&fs::read_to_string(file).unwrap()).unwrap_or_else(|error| panic!("{}: {error}", file.display()))
    };
    get_shipped_recipes().iter().cloned().chain(files.map(|file| parse(&file))).collect()
}

fn load_recipe(name: &str) -> Recipe {
    load_all_recipes().into_iter().find(|recipe| recipe.name == name).unwrap()
}

/// A recipe with one field replaced, as a program would do it.
fn with_field(recipe: &Recipe, pointer: &str, value: Json) -> Recipe {
    let mut json = serde_json::to_value(recipe).unwrap();
    *json.pointer_mut(pointer).unwrap() = value;
    serde_json::from_value(json).unwrap()
}

/// `load_recipe(name)` with every attention and feed-forward matrix marked as transposed.
fn load_transposed_recipe(name: &str) -> Recipe {
    let recipe = with_field(&load_recipe(name), "/attention/transposed", true.into());
    with_field(&recipe, "/feed_forward/transposed", true.into())
}

struct OwnedTensor {
    name: String,
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

/// Applies `change` to the tensors of the model in `directory`.
fn edit_tensors(directory: &Path, change: impl FnOnce(&mut Vec<OwnedTensor>)) {
    let file = directory.join("model.safetensors");
    let mut tensors = Vec::new();
    for (name, view) in SafeTensors::deserialize(&fs::read(&file).unwrap()).unwrap().tensors() {
        tensors.push(OwnedTensor { name, dtype: view.dtype(), shape: view.shape().into(), bytes: view.data().into() });
    }
    change(&mut tensors);
    let views = tensors.iter().map(|OwnedTensor { name, dtype, shape, bytes }| {
        (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
    });
    fs::write(&file, safetensors::serialize(views, None).unwrap()).unwrap();
}

#[derive(Clone)]
struct Model {
    config: Json,
    shapes: BTreeMap<String, Vec<usize>>,
}

impl Model {
    fn open(directory: &Path) -> Self {
        let config = serde_json::from_slice(&fs::read(directory.join("config.json")).unwrap()).unwrap();
        Self { config, shapes: Checkpoint::open(directory).unwrap().shapes() }
    }

    fn from_fixture(name: &str) -> Self {
        Self::open(&fixture("models").join(name))
    }

    /// The Llama fixture with the config `keys` set.
    fn from_llama(keys: Json) -> Self {
        Self::from_fixture("llama").with_config(keys)
    }

    fn with_config(mut self, keys: Json) -> Self {
        self.config.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
        self
    }

    fn config(&self) -> Config {
        Config::from_json(self.config.clone()).unwrap()
    }

    fn resolve(&self, recipes: &[Recipe]) -> Result<ResolvedRecipe, RecipeError> {
        resolve(recipes, &self.config(), &self.shapes, false)
    }

    fn resolve_shipped(&self) -> ResolvedRecipe {
        self.resolve(get_shipped_recipes()).unwrap()
    }

    #[track_caller]
    fn assert_rejected(&self, parts: &[&str]) {
        assert_contains_all(&self.resolve(get_shipped_recipes()).unwrap_err().to_string(), parts);
    }

    /// Applies `read` to each full-attention layer.
    fn map_attention<T>(&self, recipe: Recipe, read: impl Fn(&Attention) -> T) -> Result<Vec<T>, String> {
        let layers = self.resolve(&[recipe]).map_err(|error| error.to_string())?.architecture.layers;
        Ok(layers.iter().filter_map(|layer| layer.attention.block.full()).map(read).collect())
    }
}

#[track_caller]
fn assert_contains_all(message: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| message.contains(part)), "{parts:?} are not all in: {message}");
}
