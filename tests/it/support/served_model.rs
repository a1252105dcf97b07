//! A served copy of the tiny model with its own template and tokens, whose output can be scripted.

use metainfer_core::Engine;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;

/// The tiny model with `template`, and with `added` as further tokens after [`EOS_ID`].
pub fn create_model_directory(template: &str, added: &[&str], is_special: impl Fn(&str) -> bool) -> TempDir {
    let directory = copy_tiny_with_json("tokenizer.json", |tokenizer| {
        let tokens = tokenizer["added_tokens"].as_array_mut().unwrap();
        for (id, text) in (EOS_ID + 1..).zip(added) {
            tokens.push(merge_json(tokens[0].clone(), json!({"id": id, "content": text, "special": is_special(text)})));
        }
    });
    write_file(directory.path().join("chat_template.jinja"), template);
    directory
}

pub struct Model {
    pub engine: Engine,
    pub server: Running,
    /// The fields of every request.
    pub common: Value,
}

impl Model {
    pub fn new(directory: &TempDir, common: Value) -> Self {
        let engine = load_model(directory);
        Self { server: Running::start(&engine, |_| {}), engine, common }
    }

    /// Generates the first `token_count` added tokens, then EOS. With the last norm zeroed all logits are 0, so a bias
    /// ranks the tokens, and a penalty drops each once it is generated.
    pub fn from_script(directory: &TempDir, token_count: usize) -> Self {
        edit_tensor(directory.path(), "model.norm.weight", |bytes, _| bytes.fill(0));
        let ids = (EOS_ID + 1..).take(token_count).chain([EOS_ID]);
        let bias: Value = ids.zip(0..).map(|(id, rank)| (id.to_string(), 100.0 - 0.05 * f64::from(rank))).collect();
        Self::new(directory, json!({"logit_bias": bias, "presence_penalty": 2, "temperature": 0}))
    }

    /// Posts `fields`, with a short prompt in the format of `route` unless they have their own.
    pub fn post(&self, route: &str, fields: &Value) -> HttpResponse {
        let prompt = match route {
            COMPLETIONS => json!({"prompt": "Hi"}),
            RESPONSES => json!({"input": fields.get("messages").unwrap_or(&json!("Hi"))}),
            _ => json!({"messages": [{"role": "user", "content": "Hi"}]}),
        };
        self.server.client.post(route, &merge_json(merge_json(self.common.clone(), prompt), fields.clone()))
    }
}
