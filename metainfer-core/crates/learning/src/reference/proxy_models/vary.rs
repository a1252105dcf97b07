//! Alternative values to try for each key of a proxy model's config.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::config_class::{ConfigClass, Dimension};
use super::shrink::{ConfigValues, cycle_to_length, is_length_key, is_token_id};

/// Shorter than the prompt, so that length-dependent behaviour is exercised. Its last position is a sampled one.
const SHORT_LENGTH: u64 = 19;

/// An edit of a config.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct ConfigChange {
    /// The config keys or nested paths that it changes.
    pub(crate) keys: Vec<String>,
    #[serde(skip_serializing_if = "ConfigValues::is_empty")]
    set: ConfigValues,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    unset: Vec<String>,
}

impl ConfigChange {
    /// The change from an empty config to `config`.
    pub(super) fn to(config: &ConfigValues) -> Self {
        Self { set: config.clone(), ..Self::default() }
    }

    fn with_value(key: &str, value: Value) -> Self {
        Self { keys: vec![key.into()], set: ConfigValues::from_iter([(key.into(), value)]), unset: Vec::new() }
    }

    /// All of `changes` at once.
    pub(super) fn merge(changes: &[&Self]) -> Self {
        let mut all = Self::default();
        for change in changes.iter().copied().cloned() {
            all.keys.retain(|key| !change.keys.contains(key));
            all.keys.extend(change.keys);
            all.set.extend(change.set);
            all.unset.extend(change.unset);
        }
        all
    }

    pub(super) fn sets_integer(&self) -> bool {
        self.set.values().any(Value::is_u64)
    }

    /// Whether it sets a non-numeric value, which may activate other keys.
    pub(super) fn sets_non_numeric(&self) -> bool {
        !self.set.values().all(Value::is_number)
    }

    /// The key that it flips or makes null, if it does no more.
    pub(super) fn get_toggled_key(&self) -> Option<&str> {
        let [key] = &self.keys[..] else { return None };
        self.set.get(key).filter(|value| value.is_boolean() || value.is_null()).map(|_| key.as_str())
    }

    pub(super) fn overlaps(&self, other: &Self) -> bool {
        self.set.keys().any(|key| other.set.contains_key(key) || other.unset.contains(key))
    }

    pub(super) fn apply_to(&self, config: &ConfigValues) -> ConfigValues {
        let mut changed = config.clone();
        changed.retain(|key, _| !self.unset.contains(key));
        changed.extend(self.set.clone());
        changed
    }
}

/// Changes to try in order until one affects the output.
pub(super) type Attempts = Vec<ConfigChange>;

/// The first proxy model, and what else is needed to choose values for it.
pub(super) struct BaseConfig<'a> {
    pub(super) class: &'a ConfigClass,
    pub(super) config: &'a ConfigValues,
    /// The config with derived values filled in.
    pub(super) resolved: &'a ConfigValues,
    pub(super) activations: &'a [String],
}

impl BaseConfig<'_> {
    /// The variations that might reveal an effect of `key`. An arbitrary value, such as a free string, has none.
    pub(super) fn list_variations(&self, key: &str) -> Vec<Attempts> {
        if self.class.is_legacy_alias(key) {
            return Vec::new();
        }
        let explicit = self.config.get(key).filter(|value| !value.is_null());
        let value = explicit.or(self.resolved.get(key)).unwrap_or(&Value::Null);
        let mut variations = match value {
            Value::Object(table) => self.list_table_variations(key, table, &[]),
            _ => vec![
                self.list_alternative_values(key, value).into_iter().map(|value| self.with_value(key, value)).collect(),
            ],
        };
        if is_length_key(key) && value.is_u64() && self.class.find_dimension(key).is_none() {
            variations.push(vec![ConfigChange::with_value(key, SHORT_LENGTH.into())]);
        }
        // Some classes interpret this name as the tanh approximation.
        if value.as_str().is_some_and(|text| text != "gelu" && self.activations.iter().any(|known| known == text)) {
            variations.push(vec![ConfigChange::with_value(key, "gelu".into())]);
        }
        if explicit.is_some_and(|value| !value.is_boolean() && !value.is_string()) && !is_token_id(key) {
            let absent = ConfigChange { keys: vec![key.into()], unset: vec![key.into()], ..ConfigChange::default() };
            let is_declared = self.class.defaults.contains_key(key);
            variations.push(vec![if is_declared { ConfigChange::with_value(key, Value::Null) } else { absent }]);
        }
        variations
    }

    pub(super) fn has_value(&self, key: &str) -> bool {
        self.config.get(key).is_some_and(|value| !value.is_null())
    }

    fn get_layer_count(&self) -> usize {
        self.resolved.get(self.class.key(Dimension::Layers)).and_then(Value::as_u64).unwrap_or(0) as usize
    }

    fn with_value(&self, key: &str, value: Value) -> ConfigChange {
        let mut change = ConfigChange::with_value(key, value.clone());
        if let (Some(Dimension::Layers), Some(layers)) = (self.class.find_dimension(key), value.as_u64()) {
            for (key, list) in self.config {
                if let Some(items) = list.as_array().filter(|items| items.len() == self.get_layer_count()) {
                    change.set.insert(key.clone(), cycle_to_length(items, layers as usize));
                }
            }
        }
        change
    }

    fn list_alternative_values(&self, key: &str, value: &Value) -> Vec<Value> {
        match value {
            _ if is_token_id(key) => vec![json!(7)],
            Value::Null => vec![json!(10), json!(0.37), json!(true), json!(false)],
            Value::Bool(on) => vec![json!(!on)],
            Value::Number(number) => match number.as_u64() {
                Some(count) if is_length_key(key) && count > 0 => vec![json!(count * 2)],
                Some(count) => {
                    // A window or layer index has an effect only if it is small.
                    let is_width = key.contains("intermediate") || key.ends_with("dim");
                    let small = (self.class.find_dimension(key).is_none() && !is_width).then_some(2);
                    let others = [count * 2, count / 2, count + 1].into_iter().chain(small);
                    others.filter(|&other| other > 0 && other != count).map(Value::from).collect()
                }
                None => list_alternative_numbers(number.as_f64().unwrap_or(0.0)),
            },
            Value::String(text) if self.activations.contains(text) => {
                vec![json!(if text == "relu" { "silu" } else { "relu" })]
            }
            Value::Array(items) if items.len() == self.get_layer_count() && items.len() > 1 => {
                let other = items.iter().find(|item| **item != items[0]).cloned();
                let other = other.or_else(|| get_alternative_layer_type(&items[0]));
                // An aperiodic pattern, which no rule on the layer index can match.
                let pick = |other: Value| {
                    let differs = |layer: usize| (layer + 1).is_power_of_two();
                    (0..items.len()).map(|layer| if differs(layer) { &other } else { &items[0] }.clone()).collect()
                };
                other.map(pick).into_iter().collect()
            }
            // The indexes of some layers.
            Value::Array(items) if items.iter().all(Value::is_u64) => vec![json!([1]), json!([0, 2])],
            _ => Vec::new(),
        }
    }

    /// Most tables hold RoPE parameters, or one such table per layer type. `parent_path` locates `table` under `key`.
    fn list_table_variations(&self, key: &str, table: &ConfigValues, parent_path: &[&str]) -> Vec<Attempts> {
        let change = |entry: &str, entries: Value| {
            let explicit = self.config.get(key).filter(|explicit| explicit.is_object());
            let mut updated = explicit.or(self.resolved.get(key)).cloned().unwrap_or_default();
            let inner = parent_path.iter().try_fold(&mut updated, |table, step| table.get_mut(step));
            if let (Some(Value::Object(inner)), Value::Object(entries)) = (inner, entries) {
                inner.extend(entries);
            }
            let path = [&[key], parent_path, &[entry]].concat().join(".");
            ConfigChange { keys: vec![path], ..ConfigChange::with_value(key, updated) }
        };
        let numbers = |entry: &str, values: Vec<Value>| -> Attempts {
            values.into_iter().map(|value| change(entry, json!({entry: value}))).collect()
        };
        let mut variations = Vec::new();
        for (entry, value) in table {
            let alternatives = match value {
                Value::Object(inner) => {
                    variations.extend(self.list_table_variations(key, inner, &[parent_path, &[entry]].concat()));
                    continue;
                }
                _ if !key.starts_with("rope") => self.list_alternative_values(entry, value),
                Value::Number(_) if is_length_key(entry) => vec![SHORT_LENGTH.into()],
                Value::Number(number) => list_alternative_numbers(number.as_f64().unwrap_or(0.0)),
                _ => continue,
            };
            variations.push(numbers(entry, alternatives));
        }
        if let Some(current) = table.get("rope_type") {
            if !table.contains_key("partial_rotary_factor") {
                variations.push(numbers("partial_rotary_factor", vec![json!(0.5)]));
            }
            for kind in ["linear", "yarn"].into_iter().filter(|kind| current != kind) {
                let entries = json!({"rope_type": kind, "factor": 4.0, "original_max_position_embeddings": 128});
                variations.push(vec![change("rope_type", entries)]);
            }
        }
        variations
    }
}

/// Halving a soft cap or an epsilon may have no measurable effect.
fn list_alternative_numbers(number: f64) -> Vec<Value> {
    let others = if number.abs() < 0.01 { vec![0.023] } else { vec![number / 2.0, 1.7, 0.37] };
    others.into_iter().map(Value::from).collect()
}

/// A second kind of layer, for a list that has only one.
fn get_alternative_layer_type(kind: &Value) -> Option<Value> {
    match kind {
        Value::String(text) if text == "full_attention" => Some(json!("sliding_attention")),
        Value::String(_) => Some(json!("full_attention")),
        Value::Bool(on) => Some(json!(!on)),
        Value::Number(number) => Some(json!(u8::from(number.as_u64() == Some(0)))),
        _ => None,
    }
}
