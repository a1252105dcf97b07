//! Turns a plan into a recipe that accounts for every config key and every tensor of the real model.

use std::collections::{BTreeMap, BTreeSet};

use metainfer_model::config::{ORIGINAL_MAX_POSITIONS_KEY, TEXT_MODEL_TYPE_KEY};
use metainfer_model::{Recipe, RecipeError, recipe};
use serde_json::{Map, Value, json};

use super::layout::split_at_layer_index;
use super::matrices::{ATTENTION, FEED_FORWARD, tables};
use super::plan::{Plan, encode_nulls, get_slot};
use super::rules::{self, EACH_LAYER, get_root_key};
use super::structure::{INNER_NORMS, NORMS, OUTER_NORMS, QK_NORMS};
use super::target::{SearchContext, deduplicate};
use super::{Mismatch, SearchProblem};

/// `pins` are the config keys or nested paths whose effect the plan does not reproduce.
pub(super) fn finish(context: &SearchContext<'_>, plan: &Plan, pins: &BTreeSet<String>) -> Result<Recipe, Mismatch> {
    let problem = context.problem;
    let is_omitted = |key: &&String| problem.config.get(key).is_none_or(Value::is_null);
    let is_layer_list = |key: &&String| context.layer_types.contains_key(key.as_str());
    if let Some(list) = pins.iter().filter(is_omitted).find(is_layer_list) {
        let cause = format!("no rule reproduces the default of `{list}` when it is omitted");
        return Err(Mismatch::new(None, "config", cause));
    }
    let mut recipe_json = hoist_common_fields(plan).to_recipe_json(problem.config.model_type());
    recipe_json["config"] = build_config_table(context, &recipe_json, pins);
    unwrap_text_model(problem, &mut recipe_json);
    // Extra tensors of fine-tunes, such as a value head, are ignored by most known recipes.
    let known = context.known.iter().filter_map(|recipe| get_slot(recipe, "tensors.ignored")?.as_array());
    let known: Vec<&Value> = known.flatten().collect();
    let is_common = |pattern: &&&Value| 2 * known.iter().filter(|other| other == pattern).count() > context.known.len();
    let class_patterns = context.class().ignored.iter().map(|pattern| json!(pattern));
    let mut ignored = deduplicate(known.iter().filter(is_common).map(|&pattern| pattern.clone()).chain(class_patterns));
    recipe_json["tensors"]["ignored"] = ignored.clone().into();

    let resolve = |recipe_json: &Value| {
        // Round-trips through TOML, which is what other machines will read.
        let recipe: Recipe =
            serde_json::from_value(recipe_json.clone()).map_err(|reason| RecipeError::Invalid(reason.to_string()))?;
        let recipe = Recipe::parse(&recipe.to_toml())?;
        recipe::resolve(std::slice::from_ref(&recipe), problem.config, problem.shapes, false).map(|_| recipe)
    };
    if let Err(RecipeError::UnaccountedTensors { tensors, .. }) = resolve(&recipe_json) {
        // Old checkpoints contain buffers that the reference no longer has. The gates verify that they are unneeded.
        let root = format!("{}.", context.class().root);
        let trials = problem.dataset.expand_trials().unwrap_or_default();
        let proxy_patterns: BTreeSet<_> =
            trials.iter().flat_map(|trial| trial.shapes.keys()).map(|name| build_tensor_pattern(name, &root)).collect();
        let patterns = tensors.iter().map(|name| build_tensor_pattern(name, &root));
        let extras = patterns.filter(|pattern| !proxy_patterns.contains(pattern));
        ignored.extend(deduplicate(extras).into_iter().map(Value::from));
        recipe_json["tensors"]["ignored"] = ignored.into();
    }
    resolve(&recipe_json).map_err(|reason| {
        Mismatch::new(None, "tensors", format!("the proxy models are matched, but not the model: {reason}"))
    })
}

/// If the real model wraps the text model that the proxy models use, makes the recipe cover both.
fn unwrap_text_model(problem: &SearchProblem<'_>, recipe_json: &mut Value) {
    let trials = problem.dataset.expand_trials().unwrap_or_default();
    let text_type = trials.first().and_then(|first| first.config.get("model_type"));
    let Some(text_type) = text_type.filter(|text_type| *text_type != problem.config.model_type()) else { return };
    recipe_json["model_types"] = json!([problem.config.model_type(), text_type]);
    let prefix = |module: &Value| {
        let ending = format!(".{}.weight", module.as_str()?);
        problem.shapes.keys().find_map(|name| name.strip_suffix(&ending)).map(|prefix| format!("{prefix}."))
    };
    let wrapped = [&recipe_json["embedding"]["tokens"], &recipe_json["head"]["output"]].into_iter().filter_map(prefix);
    recipe_json["tensors"]["prefixes"] =
        deduplicate(wrapped.chain([format!("{}.", problem.dataset.class.root)])).into();
    // Some wrappers take any text model.
    let keys = &mut recipe_json["config"];
    keys["spellings"][TEXT_MODEL_TYPE_KEY] = json!([TEXT_MODEL_TYPE_KEY]);
    keys["pinned"][TEXT_MODEL_TYPE_KEY] = text_type.clone();
    keys["defaults"][TEXT_MODEL_TYPE_KEY] = text_type.clone();
}

/// Moves fields shared by all norms, or by all matrices of a block, to the parent table.
fn hoist_common_fields(plan: &Plan) -> Plan {
    let norms = [&OUTER_NORMS[..], &NORMS, &QK_NORMS, &INNER_NORMS, &["linear_attention.norm"]].concat();
    let norms: Vec<String> = norms.into_iter().map(String::from).collect();
    let plan = plan.hoist_field("bias", &norms, "norm").hoist_field("weight", &norms, "norm");
    let blocks = [("attention", &ATTENTION[..]), ("feed_forward", &FEED_FORWARD), ("experts.shared", &FEED_FORWARD)];
    blocks.into_iter().fold(plan, |plan, (block, fields)| plan.hoist_field("bias", &tables(block, fields), block))
}

/// A wildcard pattern that matches `name` in any layer, with or without `root`.
fn build_tensor_pattern(name: &str, root: &str) -> String {
    let name = name.strip_prefix(root).unwrap_or(name);
    split_at_layer_index(name).map_or_else(|| format!("*{name}"), |(prefix, _, rest)| format!("*{prefix}*.{rest}"))
}

/// The recipe's `config` table.
fn build_config_table(context: &SearchContext<'_>, recipe_json: &Value, unsupported_keys: &BTreeSet<String>) -> Value {
    let (problem, dataset, class) = (context.problem, context.problem.dataset, context.class());
    let paths = rules::collect_key_paths(recipe_json);
    let used: BTreeSet<&str> = paths.iter().copied().map(get_root_key).collect();
    let entries = find_untested_entries(problem);
    let mut pins: BTreeSet<&str> = unsupported_keys.iter().chain(&entries).map(String::as_str).collect();
    let is_untested_key = |key: &&str| !used.contains(key) && dataset.is_untested(key) && !class.is_legacy_alias(key);
    pins.extend(class.keys().map(String::as_str).filter(is_untested_key));
    let get_configured = |path: &str| match class.spellings.get(path) {
        Some(aliases) => {
            aliases.iter().find_map(|alias| problem.config.get_raw(alias).filter(|value| !value.is_null()))
        }
        None => problem.config.get(path),
    };
    let value = |path: &str| match path.strip_suffix(EACH_LAYER) {
        Some(list) => {
            context.layer_types.get(list).and_then(|layer_types| layer_types.first()).map_or(Value::Null, encode_nulls)
        }
        None => encode_nulls(get_configured(path).unwrap_or_else(|| class.default(path))),
    };
    let pinned: BTreeMap<&str, Value> = pins.iter().map(|&path| (path, value(path))).collect();
    let mut spellings = class.spellings.clone();
    spellings.retain(|path, _| paths.contains(path.as_str()) || pins.contains(path.as_str()));

    let is_read = |key: &str| used.contains(key) || pins.iter().any(|path| get_root_key(path) == key);
    let (read, others): (Vec<&String>, Vec<&String>) = class.keys().partition(|key| is_read(key));
    // RoPE scaling reads this key, although no rule references it.
    let is_declared = class.defaults.contains_key(ORIGINAL_MAX_POSITIONS_KEY);
    let trained = others.iter().filter(|key| is_declared && **key == ORIGINAL_MAX_POSITIONS_KEY);
    let defaults: Map<_, _> =
        read.iter().chain(trained).map(|&key| (key.clone(), encode_nulls(class.default(key)))).collect();
    let ignored: Vec<_> = dataset.list_required_keys().filter(|key| !is_read(key)).collect();
    json!({"harmless": ignored, "pinned": pinned, "spellings": spellings, "defaults": defaults})
}

/// Nested config paths that no proxy model varied.
fn find_untested_entries(problem: &SearchProblem<'_>) -> Vec<String> {
    let (dataset, mut entries) = (problem.dataset, Vec::new());
    for (key, table) in dataset.class.defaults.iter().filter_map(|(key, default)| Some((key, default.as_object()?))) {
        if !key.starts_with("rope") {
            entries.extend(table.keys().map(|entry| format!("{key}.{entry}")).filter(|path| !dataset.was_varied(path)));
        } else if table.values().any(Value::is_object) && dataset.class.spellings.is_empty() {
            // An old recording does not say how a flat table maps to layer types, so a flat table is rejected.
            let only_when_flat = format!("{key}.rope_type");
            entries.push(if problem.config.get(&only_when_flat).is_some() { key.clone() } else { only_when_flat });
        }
    }
    entries
}

/// The keys that a finished recipe reads, and those that it pins.
pub(super) fn list_used_and_pinned_keys(recipe: &Recipe) -> (Vec<String>, Vec<String>) {
    let recipe_json = serde_json::to_value(recipe).unwrap_or_default();
    let used = rules::collect_key_paths(&recipe_json).into_iter().map(String::from).collect();
    (used, recipe.config.pinned.keys().cloned().collect())
}
