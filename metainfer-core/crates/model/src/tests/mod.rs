//! Tests of reading model directories, and the temporary model that they edit.

mod directory;
mod text;
mod turns;
mod weights;

use std::fs;
use std::path::PathBuf;

use metainfer_test_support::{assert_says, recording, safetensors};
use safetensors::Dtype;
use serde_json::{Map, Value, json};

use super::{ModelDirectory, ModelError};

fn get_text_fixture(name: &str) -> PathBuf {
    recording::fixture("text").join(name)
}

/// A valid model directory that a test can modify.
struct TempModel(tempfile::TempDir);

impl TempModel {
    fn new() -> Self {
        Self::with_tokenizer("byte-level")
    }

    fn with_tokenizer(name: &str) -> Self {
        let temp_model = Self(tempfile::Builder::new().prefix("模型 directory").tempdir().unwrap());
        for file in ["tokenizer.json", "tokenizer_config.json"] {
            temp_model.write(file, fs::read(get_text_fixture(name).join(file)).unwrap());
        }
        temp_model.set_json_keys("config.json", json!({"model_type": "tiny"}));
        temp_model.write("model.safetensors", safetensors(&[("a.weight", Dtype::BF16, 16)]));
        temp_model
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) -> &Self {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
        self
    }

    fn remove(&self, name: &str) -> &Self {
        fs::remove_file(self.path(name)).unwrap();
        self
    }

    /// Sets keys in a JSON file, creating it if necessary.
    fn set_json_keys(&self, name: &str, keys: Value) -> &Self {
        let saved = fs::read(self.path(name)).unwrap_or("{}".into());
        let mut object: Map<String, Value> = serde_json::from_slice(&saved).unwrap();
        object.extend(keys.as_object().unwrap().clone());
        self.write(name, serde_json::to_vec_pretty(&object).unwrap())
    }

    fn open(&self) -> ModelDirectory {
        ModelDirectory::open(self.0.path()).unwrap()
    }

    #[track_caller]
    fn assert_rejected(&self, parts: &[&str]) {
        assert_says(&ModelDirectory::open(self.0.path()).unwrap_err(), parts);
    }
}

/// The prompt's tokens for `chat`, which holds `messages` and perhaps `variables`.
fn encode_chat(model: &ModelDirectory, chat: &Value) -> Result<Vec<u32>, ModelError> {
    let variables = chat["variables"].as_object().cloned().unwrap_or_default();
    let (template, tokenizer) = (model.template.as_ref().unwrap(), &model.tokenizer);
    template.render(tokenizer, chat["messages"].as_array().unwrap(), &variables)?.encode(tokenizer)
}

fn render(model: &ModelDirectory, chat: &Value) -> String {
    encode_chat(model, chat).and_then(|ids| model.tokenizer.decode(&ids)).unwrap_or_else(|error| error.to_string())
}

fn create_user_chat(content: &str) -> Value {
    json!({"messages": [{"role": "user", "content": content}]})
}
