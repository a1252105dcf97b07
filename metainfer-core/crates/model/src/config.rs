//! Normalizes `config.json` across transformers versions. Defaults depend on the architecture, so recipes supply them.

use std::path::Path;

use serde_json::{Map, Value};

use super::unsupported_formats::describe_unsupported_format;
use super::{ModelError, files};

pub const CONFIG_FILE: &str = "config.json";
/// The key under which [`Config::get_raw`] returns `text_config.model_type`.
pub const TEXT_MODEL_TYPE_KEY: &str = "text_model_type";
/// The context length before RoPE scaling. A key of the scaling table, and a top-level key in some config classes.
pub const ORIGINAL_MAX_POSITIONS_KEY: &str = "original_max_position_embeddings";

/// A model's configuration, laid out as transformers 5 does it.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    values: Map<String, Value>,
    /// The values before the RoPE keys were merged, because some config classes interpret those keys differently.
    raw_values: Map<String, Value>,
}

impl Config {
    /// Normalizes the content of a `config.json`.
    ///
    /// - The keys of `text_config` move to the top, where `model_type` and `architectures` keep their outer values.
    /// - `torch_dtype` becomes `dtype`.
    /// - `rope_scaling`, `rope_theta` and `partial_rotary_factor` merge into `rope_parameters`, which then has a
    ///   `rope_type`. It is absent if the file has no RoPE keys.
    pub fn from_json(json: Value) -> Result<Self, String> {
        let Value::Object(mut values) = json else {
            return Err("it must hold a JSON object".into());
        };
        let text_type = values.get("text_config").and_then(|text| text.get("model_type")).cloned();
        flatten_text_config(&mut values);
        if !values.get("model_type").is_some_and(Value::is_string) {
            return Err("it has no `model_type`, so the architecture is unknown".into());
        }
        if let Some(dtype) = remove_non_null(&mut values, "torch_dtype") {
            set_default(&mut values, "dtype", Some(&dtype));
        }
        let mut raw_values = values.clone();
        raw_values.extend(text_type.map(|text_type| (TEXT_MODEL_TYPE_KEY.into(), text_type)));
        merge_rope_parameters(&mut values)?;
        Ok(Self { values, raw_values })
    }

    pub fn model_type(&self) -> &str {
        self.values.get("model_type").and_then(Value::as_str).unwrap_or_default()
    }

    pub fn values(&self) -> &Map<String, Value> {
        &self.values
    }

    /// The `quantization_config`, if the model was saved quantized.
    pub(crate) fn quantization(&self) -> Option<&Map<String, Value>> {
        self.values.get("quantization_config")?.as_object().filter(|keys| !keys.is_empty())
    }

    /// The value at a key such as `rope_parameters.factor`. Absent is `None`, and null is `Some(Null)`.
    pub fn get(&self, dotted_key: &str) -> Option<&Value> {
        get_by_dotted_key(&self.values, dotted_key)
    }

    /// Like [`Self::get`], but with the RoPE keys at their original locations.
    pub fn get_raw(&self, dotted_key: &str) -> Option<&Value> {
        get_by_dotted_key(&self.raw_values, dotted_key)
    }

    pub fn raw_values(&self) -> &Map<String, Value> {
        &self.raw_values
    }
}

fn get_by_dotted_key<'a>(values: &'a Map<String, Value>, dotted_key: &str) -> Option<&'a Value> {
    let mut keys = dotted_key.split('.');
    let first = values.get(keys.next()?)?;
    keys.try_fold(first, |value, key| value.get(key))
}

/// Returns the normalized config and the raw JSON object.
pub fn read_config(directory: &Path) -> Result<(Config, Map<String, Value>), ModelError> {
    let path = directory.join(CONFIG_FILE);
    let Some(raw_config) = files::read_json_object(&path)? else { return Err(explain_missing_config(directory)?) };
    let config = Config::from_json(raw_config.clone().into()).map_err(|reason| ModelError::invalid(&path, reason))?;
    Ok((config, raw_config))
}

fn explain_missing_config(directory: &Path) -> Result<ModelError, ModelError> {
    let names = files::list_file_names(directory)?;
    // Users often pass a training run's directory, or a model's entry in the hub cache.
    let snapshots = files::list_file_names(&directory.join("snapshots")).unwrap_or_default();
    let children = names.iter().map(|name| directory.join(name));
    let nested = children
        .chain(snapshots.iter().map(|name| directory.join("snapshots").join(name)))
        .rfind(|path| path.join(CONFIG_FILE).is_file());
    let reason = match (nested, describe_unsupported_format(&names)) {
        (Some(nested), _) => format!("it has no {CONFIG_FILE}; did you mean {}?", nested.display()),
        (None, Some(other)) => format!("it has no {CONFIG_FILE}, and {other}"),
        (None, None) => format!("it has no {CONFIG_FILE}, so it is not a model directory"),
    };
    Ok(ModelError::invalid(directory, reason))
}

/// Removes `key` and returns its value unless that is null.
fn remove_non_null(values: &mut Map<String, Value>, key: &str) -> Option<Value> {
    values.shift_remove(key).filter(|value| !value.is_null())
}

/// Sets `key` where it is absent or null.
fn set_default(values: &mut Map<String, Value>, key: &str, value: Option<&Value>) {
    if let Some(value) = value
        && values.get(key).is_none_or(Value::is_null)
    {
        values.insert(key.into(), value.clone());
    }
}

fn flatten_text_config(values: &mut Map<String, Value>) {
    let Some(Value::Object(text)) = remove_non_null(values, "text_config") else { return };
    for (key, value) in text {
        // The outer type decides how tensors are named.
        if value.is_null() || key == "model_type" || key == "architectures" {
            set_default(values, &key, Some(&value));
        } else {
            values.insert(key, value);
        }
    }
}

fn merge_rope_parameters(values: &mut Map<String, Value>) -> Result<(), String> {
    let mut table = |key: &str| match remove_non_null(values, key) {
        None => Ok(Map::new()),
        Some(Value::Object(table)) => Ok(table),
        Some(other) => Err(format!("`{key}` must be an object or null, not {other}")),
    };
    let (scaling, parameters) = (table("rope_scaling")?, table("rope_parameters")?);
    let mut theta = remove_non_null(values, "rope_theta");
    let mut partial = remove_non_null(values, "partial_rotary_factor");
    let mut rotary = if scaling.is_empty() {
        parameters
    } else {
        // Model cards tell users to add `rope_scaling` by hand, even to a file that has `rope_parameters`. The trained
        // `rope_theta` must be preserved.
        theta = theta.or_else(|| parameters.get("rope_theta").cloned());
        partial = partial.or_else(|| parameters.get("partial_rotary_factor").cloned());
        scaling
    };
    if rotary.is_empty() && theta.is_none() && partial.is_none() {
        return Ok(());
    }

    let apply_defaults = |table: &mut Map<String, Value>, original_max_positions: Option<&Value>| {
        let kind = remove_non_null(table, "type").unwrap_or_else(|| "default".into());
        set_default(table, "rope_type", Some(&kind));
        // Early LongRoPE checkpoints used these type names.
        if table.contains_key("short_factor") && matches!(table["rope_type"].as_str(), Some("su" | "yarn")) {
            table.insert("rope_type".into(), "longrope".into());
        }
        set_default(table, "rope_theta", theta.as_ref());
        set_default(table, "partial_rotary_factor", partial.as_ref());
        if matches!(table.get("rope_type").and_then(Value::as_str), Some("llama3" | "yarn" | "longrope")) {
            match original_max_positions {
                Some(length) => drop(table.insert(ORIGINAL_MAX_POSITIONS_KEY.into(), length.clone())),
                None => set_default(table, ORIGINAL_MAX_POSITIONS_KEY, values.get("max_position_embeddings")),
            }
        }
    };
    let is_per_layer_type =
        rotary.values().any(Value::is_object) && rotary.values().all(|value| value.is_object() || value.is_null());
    if is_per_layer_type {
        rotary.values_mut().filter_map(Value::as_object_mut).for_each(|table| apply_defaults(table, None));
    } else {
        apply_defaults(&mut rotary, values.get(ORIGINAL_MAX_POSITIONS_KEY).filter(|value| !value.is_null()));
    }
    values.insert("rope_parameters".into(), rotary.into());
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn parse_config(json: Value) -> Config {
        Config::from_json(json).unwrap()
    }

    #[test]
    fn transformers_4_and_5_configs_normalize_identically() {
        let old = json!({"model_type": "m", "torch_dtype": "bfloat16", "max_position_embeddings": 64,
            "rope_theta": 5e5, "partial_rotary_factor": 0.5, "rope_scaling": {"type": "yarn", "factor": 4.0}});
        let new = json!({"model_type": "m", "dtype": "bfloat16", "max_position_embeddings": 64,
            "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 5e5, "partial_rotary_factor": 0.5,
                "original_max_position_embeddings": 64}});
        assert_eq!(parse_config(old).values(), new.as_object().unwrap());
        assert_eq!(parse_config(new.clone()).values(), new.as_object().unwrap());
    }

    #[test]
    fn distinguishes_absent_from_null_and_adds_no_defaults() {
        let config = parse_config(json!({"model_type": "m", "sliding_window": null, "rope_scaling": null}));
        assert_eq!(config.get("sliding_window"), Some(&Value::Null));
        assert_eq!(config.get("head_dim"), None);
        assert_eq!(config.get("rope_parameters"), None);
    }

    #[test]
    fn added_rope_scaling_keeps_saved_theta() {
        let config = parse_config(json!({"model_type": "m", "rope_scaling": {"rope_type": "linear", "factor": 2},
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}));
        let expected = json!({"rope_type": "linear", "factor": 2, "rope_theta": 1e6});
        assert_eq!(config.get("rope_parameters"), Some(&expected));
    }

    #[test]
    fn fills_rope_parameters_per_layer_type() {
        let config = parse_config(json!({"model_type": "m", "rope_theta": 7,
            "rope_parameters": {"full_attention": {"rope_theta": 9}, "sliding_attention": {}}}));
        assert_eq!(config.get("rope_parameters.full_attention.rope_theta"), Some(&json!(9)));
        assert_eq!(config.get("rope_parameters.sliding_attention.rope_theta"), Some(&json!(7)));
        assert_eq!(config.get("rope_parameters.rope_type"), None);
    }

    #[test]
    fn flattens_text_config_and_keeps_outer_model_type() {
        let config =
            parse_config(json!({"model_type": "both", "dtype": "float16", "vision_config": {"hidden_size": 1},
            "text_config": {"model_type": "text", "hidden_size": 8, "dtype": null, "window": null, "rope_theta": 3}}));
        assert_eq!(config.model_type(), "both");
        assert_eq!(config.get("hidden_size"), Some(&json!(8)));
        assert_eq!(config.get("dtype"), Some(&json!("float16")));
        assert_eq!(config.get("window"), Some(&Value::Null));
        assert_eq!(config.get("rope_parameters.rope_theta"), Some(&json!(3)));
    }

    #[test]
    fn malformed_config_error_names_the_key() {
        let error = |json| Config::from_json(json).unwrap_err();
        assert!(error(json!({"hidden_size": 8})).contains("model_type"));
        assert!(error(json!({"model_type": "m", "rope_scaling": 2})).contains("rope_scaling"));
        assert!(error(json!([])).contains("object"));
    }
}
