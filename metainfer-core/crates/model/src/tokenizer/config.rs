//! Reads the files that extend `tokenizer.json` with added tokens, special token roles and chat templates.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Map, Value};
use tokenizers::AddedToken;

use crate::names::{ADDED_TOKENS_FILE, SPECIAL_TOKENS_FILE, TOKENIZER_CONFIG_FILE};
use crate::{ModelError, files};

/// `tokenizer_config.json`, merged with the legacy `special_tokens_map.json` and `added_tokens.json`.
#[derive(Debug)]
pub(crate) struct TokenizerConfig {
    values: Map<String, Value>,
    pub added_tokens: BTreeMap<u32, AddedToken>,
}

impl TokenizerConfig {
    pub fn read(directory: &Path) -> Result<Self, ModelError> {
        let read = |name: &str| files::read_json_object(&directory.join(name)).map(Option::unwrap_or_default);
        let create_entry_error = |name: &str, key: &str| {
            ModelError::invalid(&directory.join(name), format!("added token `{key}` is malformed"))
        };
        let mut config = Self { values: read(TOKENIZER_CONFIG_FILE)?, added_tokens: BTreeMap::new() };
        // As in transformers, the legacy files apply only if `added_tokens_decoder` is absent.
        if let Some(Value::Object(table)) = config.values.remove("added_tokens_decoder") {
            for (id, entry) in &table {
                let parsed = id.parse().ok().zip(parse_added_token(entry));
                config.added_tokens.extend([parsed.ok_or_else(|| create_entry_error(TOKENIZER_CONFIG_FILE, id))?]);
            }
        } else {
            config.values.extend(read(SPECIAL_TOKENS_FILE)?);
            for (text, id) in read(ADDED_TOKENS_FILE)? {
                let id = id.as_u64().and_then(|id| id.try_into().ok());
                let id = id.ok_or_else(|| create_entry_error(ADDED_TOKENS_FILE, &text))?;
                let is_special = config.list_special_tokens().any(|special| special == text);
                config.added_tokens.insert(id, AddedToken::from(text, is_special));
            }
        }
        Ok(config)
    }

    /// Pairs such as `("bos_token", "<s>")`, which chat templates see as variables.
    pub fn list_named_tokens(&self) -> impl Iterator<Item = (&str, &str)> {
        let extra = self.values.get("extra_special_tokens").and_then(Value::as_object).into_iter().flatten();
        let named = self.values.iter().filter(|(name, _)| name.ends_with("_token")).chain(extra);
        named.filter_map(|(name, token)| Some((name.as_str(), get_token_text(token)?)))
    }

    pub fn list_special_tokens(&self) -> impl Iterator<Item = &str> {
        let list_keys = ["additional_special_tokens", "extra_special_tokens"];
        let listed = list_keys.into_iter().flat_map(|key| self.list_token_texts(key));
        self.list_named_tokens().map(|(_, text)| text).chain(listed).chain(self.list_eos_tokens())
    }

    pub fn list_eos_tokens(&self) -> impl Iterator<Item = &str> {
        self.list_token_texts("eos_token")
    }

    pub fn chat_template(&self) -> &Value {
        self.values.get("chat_template").unwrap_or(&Value::Null)
    }

    /// The tokens under a key that holds one or a list.
    fn list_token_texts(&self, key: &str) -> impl Iterator<Item = &str> {
        let value = self.values.get(key).unwrap_or(&Value::Null);
        value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter().filter_map(get_token_text)
    }
}

/// A token is saved as its text, or as an object with its text under `content`.
fn get_token_text(token: &Value) -> Option<&str> {
    token.as_str().or_else(|| token.get("content")?.as_str())
}

fn parse_added_token(entry: &Value) -> Option<AddedToken> {
    let flag = |name: &str| entry.get(name).and_then(Value::as_bool);
    let is_special = flag("special") == Some(true);
    let token = AddedToken::from(get_token_text(entry)?, is_special)
        .normalized(flag("normalized").unwrap_or(!is_special))
        .single_word(flag("single_word") == Some(true))
        .lstrip(flag("lstrip") == Some(true))
        .rstrip(flag("rstrip") == Some(true));
    Some(token)
}
