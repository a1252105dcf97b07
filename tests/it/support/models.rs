//! The tiny model, modified copies of it, and engine loading.

use std::fs;
use std::path::Path;

use metainfer_core::{Engine, EngineOptions, LoadError, Precision};
use safetensors::SafeTensors;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{edit_json, list_file_names, merge_json, write_file};

/// A Llama with random weights, one token for each byte, and 1,024 positions.
pub const TINY_MODEL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/models/llama");
pub const EOS_ID: u32 = 258;
/// The outputs of transformers on the tiny model. `metainfer reference MODEL --out FILE` regenerates it.
pub const RECORDING_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/recordings/llama.json");
/// Relative to the crate, and to any workspace.
pub const LLAMA_RECIPE_PATH: &str = "notebooks-cn/02_model_specifics/llama/recipes/llama.toml";
pub const LLAMA_RECIPE: &str = include_str!("../../../notebooks-cn/02_model_specifics/llama/recipes/llama.toml");

pub fn copy_model(source: impl AsRef<Path>) -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    for name in list_file_names(&source) {
        fs::copy(source.as_ref().join(&name), directory.path().join(&name)).unwrap();
    }
    directory
}

pub fn copy_tiny_with_file(name: &str, contents: impl AsRef<[u8]>) -> TempDir {
    let directory = copy_model(TINY_MODEL);
    write_file(directory.path().join(name), contents);
    directory
}

pub fn copy_tiny_without_template() -> TempDir {
    let directory = copy_model(TINY_MODEL);
    fs::remove_file(directory.path().join("chat_template.jinja")).unwrap();
    directory
}

pub fn copy_tiny_with_bytes(name: &str, modify: impl FnOnce(&mut Vec<u8>)) -> TempDir {
    let mut bytes = fs::read(Path::new(TINY_MODEL).join(name)).unwrap();
    modify(&mut bytes);
    copy_tiny_with_file(name, bytes)
}

pub fn copy_tiny_with_json(name: &str, modify: impl FnOnce(&mut Value)) -> TempDir {
    let directory = copy_model(TINY_MODEL);
    edit_json(directory.path().join(name), modify);
    directory
}

pub fn copy_tiny_with_config(fields: Value) -> TempDir {
    copy_tiny_with_json("config.json", |config| *config = merge_json(config.take(), fields))
}

/// Saves each tensor under all the names that `rename` returns.
pub fn copy_tiny_with_tensor_names(rename: impl Fn(&str) -> Vec<String>) -> TempDir {
    copy_tiny_with_bytes("model.safetensors", |bytes| {
        let tensors = SafeTensors::deserialize(bytes).unwrap().tensors();
        let renamed = tensors.iter().flat_map(|(name, view)| rename(name).into_iter().map(|name| (name, view.clone())));
        *bytes = safetensors::serialize(renamed, None).unwrap();
    })
}

/// Applies `modify` to the data of the tensor `name` in the model in `directory`.
pub fn edit_tensor(directory: &Path, name: &str, modify: impl FnOnce(&mut [u8], &[usize])) {
    let path = directory.join("model.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    let (header_length, metadata) = SafeTensors::read_metadata(&bytes).unwrap();
    let tensor = metadata.info(name).unwrap();
    modify(&mut bytes[8 + header_length..][tensor.data_offsets.0..tensor.data_offsets.1], &tensor.shape);
    write_file(path, bytes);
}

/// The tiny model under the `model_type` `wombat`, which no shipped recipe covers.
pub fn create_unsupported_model() -> TempDir {
    copy_tiny_with_config(json!({"model_type": "wombat"}))
}

/// Converts a recipe or a recording of the tiny model to one of [`create_unsupported_model`].
pub fn rename_model_type(text: &str) -> String {
    text.replace("\"llama\"", "\"wombat\"")
}

/// Loads at f32, and on one thread since tests run in parallel.
pub fn try_load(directory: impl AsRef<Path>, modify: impl FnOnce(&mut EngineOptions)) -> Result<Engine, LoadError> {
    let mut options = EngineOptions::default();
    options.precision = Precision::F32;
    options.threads = Some(1);
    modify(&mut options);
    Engine::load(directory.as_ref().to_str().unwrap(), &options)
}

pub fn load_with(directory: impl AsRef<Path>, modify: impl FnOnce(&mut EngineOptions)) -> Engine {
    try_load(directory, modify).unwrap()
}

pub fn load_model(directory: impl AsRef<Path>) -> Engine {
    load_with(directory, |_| {})
}
