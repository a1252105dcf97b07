//! Shrinks a real model's config. Dimensions get distinct small values, and constants are preserved.

use std::collections::BTreeSet;

use serde_json::{Map, Value};

use super::config_class::{ConfigClass, Dimension};
use super::model::VOCABULARY_SIZE;

pub(super) type ConfigValues = Map<String, Value>;

const POSITIONS: u64 = 512;
/// A count up to this is a period or a choice, not a size.
const MAX_NON_SIZE_COUNT: u64 = 16;
const EXPERT_COUNT: u64 = 8;
const MAX_LAYERS: usize = 12;

/// The sizes of a proxy model.
#[derive(Clone, Copy)]
pub(super) struct ProxySizes {
    heads: u64,
    kv_heads: u64,
    head_dim: u64,
    min_layers: usize,
    window: u64,
    /// The first value for unrecognized sizes. It is below the prompt length, in case it is a window.
    /// All are multiples of 4, which some of torch's kernels need.
    other: u64,
}

/// Sizes of the proxy models used by the recipe search.
pub(super) const TRAINING_SIZES: ProxySizes =
    ProxySizes { heads: 6, kv_heads: 2, head_dim: 16, min_layers: 4, window: 14, other: 28 };
/// For implementations that need a head count divisible by four.
pub(super) const WIDE_TRAINING_SIZES: ProxySizes = ProxySizes { heads: 8, ..TRAINING_SIZES };
/// Sizes of the held-out proxy models.
pub(super) const HELD_OUT_SIZES: ProxySizes =
    ProxySizes { heads: 4, kv_heads: 1, head_dim: 32, min_layers: 7, window: 38, other: 52 };

pub(super) fn is_token_id(key: &str) -> bool {
    key.ends_with("token_id")
}

pub(crate) fn is_length_key(key: &str) -> bool {
    ["position", "seq_len", "n_ctx"].iter().any(|word| key.contains(word))
}

/// A proxy model's value of a count that concerns experts. The groups divide the experts, and hold the active ones.
fn shrink_expert_count(key: &str, value: u64) -> Option<u64> {
    let is_top_k = ["per_tok", "top_k", "topk", "moe_k"].iter().any(|word| key.contains(word));
    match (key.ends_with("_group"), is_top_k) {
        (true, true) => Some(value.min(2)),
        (true, false) => Some(value.min(4)),
        (false, true) => Some(value.min(3)),
        // However few the model has, there are enough to try other groups and choices.
        (false, false) if value > 2 && !key.contains("shared") => key.ends_with("experts").then_some(EXPERT_COUNT),
        (false, false) => None,
    }
}

/// `resolved` are configs of this class with derived values filled in, the model's own first.
pub(super) fn shrink(
    class: &ConfigClass,
    config: &ConfigValues,
    resolved: &[ConfigValues],
    sizes: ProxySizes,
) -> ConfigValues {
    let real = |size| resolved.first()?.get(class.key(size))?.as_u64();
    let heads = real(Dimension::Heads);
    let head_dim =
        real(Dimension::HeadDim).or_else(|| real(Dimension::Hidden)?.checked_div(heads?)).unwrap_or(0).max(1);
    let layers = count_layers_covering_all_types(class, resolved).max(sizes.min_layers);
    let small = |size| match size {
        Dimension::Vocabulary => VOCABULARY_SIZE as u64,
        Dimension::Hidden => sizes.heads * sizes.head_dim,
        Dimension::Layers => layers as u64,
        Dimension::Heads => sizes.heads,
        Dimension::KvHeads => sizes.kv_heads,
        Dimension::HeadDim => sizes.head_dim,
        Dimension::Positions => POSITIONS,
    };
    let scale_width = |width: u64| width.saturating_mul(sizes.head_dim) / head_dim;
    // Heads of another kind keep their order of size, and the larger stay multiples of the smaller.
    let other_heads = class.keys().filter(|key| key.contains("heads") && class.find_dimension(key).is_none());
    let other_heads: BTreeSet<u64> =
        other_heads.filter_map(|key| config.get(key).unwrap_or(class.default(key)).as_u64()).collect();
    let mut others = (sizes.other..).step_by(8);
    let mut count = |key: &str, value: u64| match class.find_dimension(key) {
        Some(size) => small(size),
        None if is_length_key(key) && value > MAX_NON_SIZE_COUNT => POSITIONS,
        None if key.contains("heads") && Some(value) == heads && other_heads.len() == 1 => sizes.heads,
        None if key.contains("heads") && value > 1 => sizes.kv_heads << other_heads.range(2..value).count().min(3),
        None if let Some(small) = shrink_expert_count(key, value) => small,
        None if key.contains("window") && !key.contains("layer") && value > MAX_NON_SIZE_COUNT => sizes.window,
        None if value <= MAX_NON_SIZE_COUNT && (!key.ends_with("dim") || key.contains("kernel")) => value,
        None if key.ends_with("dim") && Some(value) == real(Dimension::Hidden) => small(Dimension::Hidden),
        None if value <= head_dim => scale_width(value).max(1).next_multiple_of(2),
        None => others.next().unwrap_or(value),
    };

    let mut proxy_model = ConfigValues::from_iter([("model_type".to_owned(), config["model_type"].clone())]);
    for key in class.keys() {
        let default = class.default(key);
        let Some(value) = config.get(key).or(Some(default).filter(|value| !value.is_null())) else { continue };
        let value = match value {
            _ if is_token_id(key) => 1.into(),
            Value::Number(number) if default.is_f64() => number.as_f64().into(),
            Value::Number(number) => number.as_u64().map_or(value.clone(), |number| count(key, number).into()),
            Value::Array(items) if Some(items.len() as u64) == real(Dimension::Layers) => {
                cycle_to_length(items, layers)
            }
            Value::Object(table) => {
                let mut table = table.clone();
                // Such a list has a factor for each rotated pair.
                for items in table.values_mut().filter_map(Value::as_array_mut) {
                    let length = scale_width(items.len() as u64).min(sizes.head_dim) as usize;
                    *items = items.iter().cycle().take(length).cloned().collect();
                }
                for (_, length) in table.iter_mut().filter(|(entry, value)| is_length_key(entry) && value.is_u64()) {
                    *length = POSITIONS.into();
                }
                table.into()
            }
            _ => value.clone(),
        };
        proxy_model.insert(key.clone(), value);
    }
    proxy_model
}

pub(super) fn cycle_to_length(items: &[Value], length: usize) -> Value {
    items.iter().cycle().take(length).cloned().collect()
}

/// The layer count that covers every distinct entry of every per-layer list, plus one.
fn count_layers_covering_all_types(class: &ConfigClass, resolved: &[ConfigValues]) -> usize {
    let mut last_new = 0;
    for config in resolved {
        let layers = config.get(class.key(Dimension::Layers)).and_then(Value::as_u64);
        for items in config.values().filter_map(Value::as_array).filter(|items| Some(items.len() as u64) == layers) {
            let firsts = (0..items.len().min(MAX_LAYERS - 1)).filter(|&index| !items[..index].contains(&items[index]));
            last_new = last_new.max(firsts.max().unwrap_or(0));
        }
    }
    last_new + 2
}
