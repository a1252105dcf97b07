//! What a race is for: a hash of a model's config and tensor layout, the same on every machine.

use std::collections::BTreeMap;
use std::path::Path;

use metainfer_model::{Checkpoint, Config, read_config};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::RaceError;
use crate::compute_short_hash;

/// Keys that tell how a model was saved or is used, and nothing of what it computes. So do keys that start with `_`.
/// A change here, or in the hash, gives every model a new target and reopens its race.
const METADATA_KEYS: &[&str] = &[
    "architectures",
    "bos_token_id",
    "dtype",
    "eos_token_id",
    "id2label",
    "label2id",
    "task_specific_params",
    "torch_dtype",
    "transformers_version",
    "use_cache",
];

/// What the winner delivers. Each kind is a race of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "snake_case")]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum RaceKind {
    /// A recipe for the built-in engine.
    Recipe,
    /// A whole inference server.
    Server,
}

/// The goal of a race. Fine-tunes that keep a model's config and tensors share its target.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Target {
    id: String,
    kind: RaceKind,
    model_type: String,
    label: String,
}

impl Target {
    /// Reads a model directory's config and tensor headers. The `label` is for people, and plays no part in the id.
    /// It is published, so a label that is the model's local path is reduced to its last component.
    pub fn of_model(directory: impl AsRef<Path>, label: &str, kind: RaceKind) -> Result<Self, RaceError> {
        let (config, _) = read_config(directory.as_ref())?;
        let label = get_directory_name(directory.as_ref(), label).unwrap_or_else(|| label.into());
        Ok(Self::of_layout(&config, &Checkpoint::open(directory.as_ref())?.shapes(), &label, kind))
    }

    fn of_layout(config: &Config, shapes: &BTreeMap<String, Vec<usize>>, label: &str, kind: RaceKind) -> Self {
        let layout = json!([canonicalize_config(&config.values().clone().into()), shapes]);
        let id = format!("{kind}-{}", compute_short_hash(layout.to_string()));
        Self { id, kind, model_type: config.model_type().into(), label: label.into() }
    }

    /// The kind and 16 hexadecimal digits, such as `recipe-5d0c1f6a9be2c477`. It is safe as a file name.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// What the winner delivers.
    pub fn kind(&self) -> RaceKind {
        self.kind
    }

    /// The config's `model_type`.
    pub fn model_type(&self) -> &str {
        &self.model_type
    }

    /// The model's name.
    pub fn label(&self) -> &str {
        &self.label
    }
}

/// The last component of `label`, if that is an absolute path or a relative path to `directory`.
fn get_directory_name(directory: &Path, label: &str) -> Option<String> {
    let (path, real_path) = (Path::new(label), directory.canonicalize().ok()?);
    let is_local = path.is_absolute() || path.canonicalize().is_ok_and(|resolved| resolved == real_path);
    let name = path.file_name().or(real_path.file_name()).filter(|_| is_local)?;
    Some(name.to_string_lossy().into_owned())
}

/// Sorts keys and drops bookkeeping. A number becomes its bits, and a fraction is rounded to f32 first, so that neither
/// `1e4` against `10000` nor the way a library reads and prints floats can split a fleet.
fn canonicalize_config(value: &Value) -> Value {
    match value {
        Value::Object(table) => {
            let kept = table.iter().filter(|(key, _)| !key.starts_with('_') && !METADATA_KEYS.contains(&key.as_str()));
            json!(kept.map(|(key, value)| (key, canonicalize_config(value))).collect::<BTreeMap<_, _>>())
        }
        Value::Array(items) => items.iter().map(canonicalize_config).collect(),
        Value::Number(number) => {
            let rounded = |number: f64| if number.fract() == 0.0 { number } else { f64::from(number as f32) };
            json!(number.as_f64().map(|number| rounded(number).to_bits()))
        }
        other => other.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(config: &str, tensor: &str, shape: &[usize]) -> String {
        let config = Config::from_json(serde_json::from_str(config).unwrap()).unwrap();
        Target::of_layout(&config, &[(tensor.into(), shape.into())].into(), "", RaceKind::Recipe).id
    }

    const CONFIG: &str = r#"{"model_type": "m", "eps": 1e-5, "rope_theta": 10000, "inner": {"a": 1, "b": [2]}}"#;

    #[test]
    fn the_id_is_the_same_in_every_release() {
        assert_eq!(id(CONFIG, "w", &[2, 3]), "recipe-ebd850bb254cd32b");
    }

    #[test]
    fn the_way_a_config_was_saved_does_not_change_the_id() {
        let saved_again = r#"{"inner": {"b": [2.0], "a": 1, "_name_or_path": "x", "torch_dtype": "float16"},
            "_name_or_path": "/data/run 7", "transformers_version": "5.0.0", "dtype": "bfloat16", "use_cache": false,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}, "eps": 0.00001, "model_type": "m"}"#;
        assert_eq!(id(saved_again, "w", &[2, 3]), id(CONFIG, "w", &[2, 3]));
    }

    #[test]
    fn another_number_type_null_tensor_or_shape_is_another_target() {
        let ids = [
            id(CONFIG, "w", &[2, 3]),
            id(CONFIG, "w", &[3, 2]),
            id(CONFIG, "v", &[2, 3]),
            id(&CONFIG.replace("1e-5", "1e-6"), "w", &[2, 3]),
            id(&CONFIG.replace("\"m\"", "\"n\""), "w", &[2, 3]),
            id(&CONFIG.replace("\"eps\"", "\"window\": null, \"eps\""), "w", &[2, 3]),
        ];
        assert_eq!(ids.iter().collect::<std::collections::BTreeSet<_>>().len(), ids.len());
    }
}
