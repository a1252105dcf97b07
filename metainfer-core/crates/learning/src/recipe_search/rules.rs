//! Builds and inspects recipe rules in their JSON form.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

pub(super) const NONE: &str = "none";
pub(super) const EACH_LAYER: &str = "[layer]";

pub(super) fn key(path: &str) -> Value {
    format!("${path}").into()
}

/// The layer's entry in a list.
pub(super) fn entry(path: &str) -> Value {
    format!("${path}{EACH_LAYER}").into()
}

/// An empty slot, as it is written inside a rule.
pub(super) fn or_none(rule: &Value) -> Value {
    if rule.is_null() { NONE.into() } else { rule.clone() }
}

/// How `match` names a value.
pub(super) fn to_case_label(value: &Value) -> String {
    or_none(value).as_str().map_or_else(|| value.to_string(), String::from)
}

/// The shortest rule that evaluates to `then` if `condition` holds, and to `otherwise` if not.
pub(super) fn build_conditional(condition: &Value, then: &Value, otherwise: &Value) -> Value {
    if let Some(cases) = condition["cases"].as_object().filter(|cases| cases.values().all(Value::is_boolean)) {
        let case =
            |(label, holds): (&String, &Value)| (label.clone(), or_none(if holds == true { then } else { otherwise }));
        return json!({"match": condition["match"], "cases": cases.iter().map(case).collect::<Map<_, _>>()});
    }
    match (then, otherwise) {
        (Value::Bool(true), Value::Bool(false)) => condition.clone(),
        (Value::Bool(false), Value::Bool(true)) => json!({"not": condition}),
        (_, Value::Null) if then == condition => then.clone(),
        (_, Value::Null) => json!({"if": condition, "then": then}),
        _ if then == condition => json!({"first": [then, otherwise]}),
        _ => json!({"if": condition, "then": or_none(then), "else": otherwise}),
    }
}

/// The config keys, or entries of tables, that `rule` reads.
pub(super) fn collect_key_paths(rule: &Value) -> BTreeSet<&str> {
    match rule {
        Value::String(word) => {
            word.strip_prefix('$').map(|path| path.trim_end_matches(EACH_LAYER)).into_iter().collect()
        }
        Value::Array(rules) => rules.iter().flat_map(collect_key_paths).collect(),
        Value::Object(table) => table.values().flat_map(collect_key_paths).collect(),
        _ => BTreeSet::new(),
    }
}

/// The config key that a path starts with.
pub(super) fn get_root_key(path: &str) -> &str {
    path.split(['.', '[']).next().unwrap_or(path)
}

/// `rule` with each part replaced for which `replacement` gives something.
pub(super) fn rewrite_rule(rule: &Value, replacement: &impl Fn(&Value) -> Option<Value>) -> Value {
    replacement(rule).unwrap_or_else(|| match rule {
        Value::Array(rules) => rules.iter().map(|rule| rewrite_rule(rule, replacement)).collect(),
        Value::Object(table) => {
            table.iter().map(|(name, rule)| (name.clone(), rewrite_rule(rule, replacement))).collect()
        }
        _ => rule.clone(),
    })
}

/// The list's key, if `rule` is a per-layer list lookup.
pub(super) fn get_list_key(rule: &Value) -> Option<&str> {
    rule.as_str()?.strip_prefix('$')?.strip_suffix(EACH_LAYER)
}
