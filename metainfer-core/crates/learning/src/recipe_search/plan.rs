//! A recipe under construction: a rule in each slot, where a slot is a path such as `attention.rotary.theta`.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::rules::{NONE, get_list_key, rewrite_rule};

/// Slots with this prefix are not recipe fields. Each gives a list's per-layer value when the list is null.
pub(super) const LIST_DEFAULT_PREFIX: &str = "unlisted.";
/// Every feed-forward block and expert takes the activation in this slot.
pub(super) const ACTIVATION: &str = "feed_forward.activation";

/// Optional tables, each with the slot that must be set for it to exist.
const ANCHORS: [(&str, &str); 7] = [
    ("embedding.waves.", "embedding.waves.theta"),
    ("attention.rotary.", "attention.rotary.pairing"),
    ("attention.qk_norm.", "attention.qk_norm.query.name"),
    ("linear_attention.", "linear_attention.output.name"),
    ("feed_forward.", "feed_forward.down.name"),
    ("experts.", "experts.router.name"),
    ("experts.shared.", "experts.shared.down.name"),
];
/// Tables that have module fields but are not modules.
const BLOCKS: [&str; 6] = ["norm", "attention", "linear_attention", "feed_forward", "experts.shared", "head"];

/// New rules for some slots. Null clears a slot.
pub(super) type Edit = Vec<(String, Value)>;

pub(super) fn set(slot: &str, rule: impl Into<Value>) -> (String, Value) {
    (slot.into(), rule.into())
}

#[derive(Clone, Debug, Default, PartialEq, Hash)]
pub(super) struct Plan(BTreeMap<String, Value>);

impl Plan {
    pub(super) fn get(&self, slot: &str) -> &Value {
        self.0.get(slot).unwrap_or(&Value::Null)
    }

    pub(super) fn rules(&self) -> impl Iterator<Item = &Value> {
        self.0.values()
    }

    pub(super) fn with(&self, edit: &[(String, Value)]) -> Self {
        let mut slots = self.0.clone();
        for (slot, rule) in edit {
            match rule {
                Value::Null => slots.remove(slot),
                _ => slots.insert(slot.clone(), rule.clone()),
            };
        }
        Self(slots)
    }

    /// The edit that turns this plan into `other`.
    pub(super) fn diff(&self, other: &Self) -> Edit {
        let emptied = self.0.keys().filter(|slot| !other.0.contains_key(*slot));
        let slots = other.0.keys().chain(emptied).filter(|slot| self.get(slot) != other.get(slot));
        slots.map(|slot| set(slot, other.get(slot).clone())).collect()
    }

    /// The plan as recipe JSON, without the `config` table.
    pub(super) fn to_recipe_json(&self, model_type: &str) -> Value {
        let mut recipe = json!({
            "format": metainfer_model::recipe::FORMAT,
            "name": model_type,
            "model_types": [model_type],
            "layers": {"attention": {}, "feed_forward": {}},
        });
        let mut put = |slot: &str, rule: &Value| {
            *slot.split('.').fold(&mut recipe, |table, step| &mut table[step]) = self.apply_list_defaults(rule, 2);
        };
        for (slot, rule) in &self.0 {
            let is_default = match slot.rsplit('.').next() {
                Some("bias" | "transposed" | "parallel" | "tied" | "normalize" | "sigmoid") => *rule == false,
                Some("weight") => *rule == true,
                _ => false,
            };
            if !is_default && !slot.starts_with(LIST_DEFAULT_PREFIX) && self.has_owner(slot) {
                put(slot, rule);
            }
        }
        for slot in ["experts.activation", "experts.shared.activation"].into_iter().filter(|slot| self.has_owner(slot))
        {
            put(slot, self.get(ACTIVATION));
        }
        recipe
    }

    /// One list's default may depend on another's, up to `depth` levels.
    fn apply_list_defaults(&self, rule: &Value, depth: usize) -> Value {
        rewrite_rule(rule, &|part| {
            let list_default = self.0.get(&format!("{LIST_DEFAULT_PREFIX}{}", get_list_key(part)?))?;
            Some(json!({"first": [part, self.apply_list_defaults(list_default, depth.checked_sub(1)?)]}))
        })
    }

    /// Whether the block and module that own `slot` exist. Otherwise the slot has no effect.
    pub(super) fn has_owner(&self, slot: &str) -> bool {
        let (table, field) = slot.rsplit_once('.').unwrap_or_default();
        let is_of_a_module =
            matches!(field, "bias" | "weight" | "parts" | "groups") && table != "experts" && !BLOCKS.contains(&table);
        ANCHORS.iter().all(|(table, anchor)| !slot.starts_with(table) || self.0.contains_key(*anchor))
            && (!is_of_a_module || self.0.contains_key(&format!("{table}.name")))
    }

    /// Moves `field` to `block` if all `modules` have the same value for it.
    pub(super) fn hoist_field(&self, field: &str, modules: &[String], block: &str) -> Self {
        let slots = modules.iter().map(|module| format!("{module}.{field}"));
        let slots: Vec<String> = slots.filter(|slot| self.has_owner(slot)).collect();
        match slots.first().map(|slot| self.get(slot)) {
            Some(rule) if slots.iter().all(|slot| self.get(slot) == rule) => {
                let emptied = slots.iter().map(|slot| set(slot, Value::Null));
                self.with(&emptied.chain([set(&format!("{block}.{field}"), rule.clone())]).collect::<Edit>())
            }
            _ => self.clone(),
        }
    }
}

/// The rule in `slot` of a serialized recipe. A module may be serialized as just its name.
pub(super) fn get_slot<'a>(recipe: &'a Value, slot: &str) -> Option<&'a Value> {
    let rule = slot.split('.').try_fold(recipe, |table, step| match table {
        Value::String(_) if step == "name" => Some(table),
        _ => table.get(step),
    });
    rule.filter(|rule| !rule.is_null() && *rule != NONE)
}

/// `value` with every null replaced by the recipe's `none`.
pub(super) fn encode_nulls(value: &Value) -> Value {
    match value {
        Value::Null => NONE.into(),
        Value::Array(items) => items.iter().map(encode_nulls).collect(),
        Value::Object(table) => {
            table.iter().map(|(key, value)| (key.clone(), encode_nulls(value))).collect::<Map<_, _>>().into()
        }
        _ => value.clone(),
    }
}
