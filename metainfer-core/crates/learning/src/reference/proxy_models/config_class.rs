//! Metadata about the model's transformers config class.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use strum::VariantArray;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ConfigClass {
    /// Declared keys and their defaults.
    pub(crate) defaults: Map<String, Value>,
    /// Maps standard transformers attribute names to this class's keys.
    pub(crate) aliases: BTreeMap<String, String>,
    /// Key aliases, in recipe form. Proxy models use only the current name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) spellings: BTreeMap<String, Vec<String>>,
    /// Legacy keys that the class translates when it loads a config.
    #[serde(rename = "old_spellings")]
    pub(crate) legacy_keys: Vec<String>,
    /// Keys that the model's code looks for, although the class does not declare them.
    #[serde(rename = "also_read")]
    pub(crate) undeclared_keys: Vec<String>,
    /// The module that holds everything but the head.
    pub(crate) root: String,
    /// Tensors of old checkpoints that the model class ignores.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) ignored: Vec<String>,
}

/// A dimension that has a standard name across transformers architectures.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr, VariantArray)]
pub(crate) enum Dimension {
    #[strum(to_string = "vocab_size")]
    Vocabulary,
    #[strum(to_string = "hidden_size")]
    Hidden,
    #[strum(to_string = "num_hidden_layers")]
    Layers,
    #[strum(to_string = "num_attention_heads")]
    Heads,
    #[strum(to_string = "num_key_value_heads")]
    KvHeads,
    #[strum(to_string = "head_dim")]
    HeadDim,
    #[strum(to_string = "max_position_embeddings")]
    Positions,
}

impl ConfigClass {
    /// This class's key for a size.
    pub(crate) fn key(&self, size: Dimension) -> &str {
        let standard_key: &str = size.into();
        self.aliases.get(standard_key).map_or(standard_key, String::as_str)
    }

    pub(crate) fn find_dimension(&self, key: &str) -> Option<Dimension> {
        Dimension::VARIANTS.iter().copied().find(|&size| self.key(size) == key)
    }

    /// Every key that may matter.
    pub(crate) fn keys(&self) -> impl Iterator<Item = &String> {
        self.defaults.keys().chain(&self.legacy_keys).chain(&self.undeclared_keys)
    }

    /// Whether `key` is a known alias of another key.
    pub(crate) fn is_legacy_alias(&self, key: &str) -> bool {
        !self.defaults.contains_key(key) && self.spellings.values().flatten().any(|alias| alias == key)
    }

    /// The default of a key, or of an entry such as `rope_parameters.rope_theta`.
    pub(crate) fn default(&self, path: &str) -> &Value {
        let (key, entries) = path.split_once('.').map_or((path, None), |(key, entries)| (key, Some(entries)));
        let outer = self.defaults.get(key).unwrap_or(&Value::Null);
        entries.into_iter().flat_map(|entries| entries.split('.')).fold(outer, |table, entry| &table[entry])
    }
}
