//! Config key lookup with defaults and aliases, pin checks, and the check that every key is used, ignored or pinned.

use std::collections::BTreeSet;

use serde_json::Value as Json;

use super::rule::{LAYER_INDEX_SUFFIX, NULL_LITERAL, Rule};
use super::{Config, Recipe, RecipeError};

/// The config's value, or the class default if the key is absent. A null in the config stays null.
pub(super) fn get_config_value<'a>(recipe: &'a Recipe, config: &'a Config, path: &str) -> &'a Json {
    let default = || {
        let mut keys = path.split('.');
        let outer = recipe.config.defaults.get(keys.next()?)?;
        keys.try_fold(outer, |table, key| table.get(key)).filter(|value| *value != NULL_LITERAL)
    };
    let configured = match recipe.config.aliases.get(path) {
        Some(aliases) => {
            let is_non_empty =
                |value: &&Json| !value.is_null() && value.as_object().is_none_or(|table| !table.is_empty());
            let found = aliases.iter().filter_map(|alias| config.get_raw(alias)).find(is_non_empty);
            found.or(config.get_raw(path))
        }
        None => config.get(path),
    };
    configured.or_else(default).unwrap_or(&Json::Null)
}

pub(super) fn check_pins(recipe: &Recipe, config: &Config) -> Result<(), RecipeError> {
    for (key, pinned) in &recipe.config.pinned {
        let values = match key.strip_suffix(LAYER_INDEX_SUFFIX).map(|list| get_config_value(recipe, config, list)) {
            Some(Json::Array(entries)) => &entries[..],
            Some(Json::Null) => &[],
            Some(other) => std::slice::from_ref(other),
            None => std::slice::from_ref(get_config_value(recipe, config, key)),
        };
        if let Some(found) = values.iter().find(|found| !is_pinned_value(found, pinned)) {
            let pinned = if pinned == NULL_LITERAL { &Json::Null } else { pinned };
            let (recipe, key) = (recipe.name.clone(), key.clone());
            return Err(RecipeError::Pinned { recipe, key, found: found.to_string(), pinned: pinned.to_string() });
        }
    }
    Ok(())
}

/// JSON equality, except that 1 equals 1.0 and null equals `"none"`.
fn is_pinned_value(found: &Json, pinned: &Json) -> bool {
    match (found, pinned) {
        (Json::Null, _) => pinned == NULL_LITERAL,
        (Json::Number(found), Json::Number(pinned)) => found.as_f64() == pinned.as_f64(),
        (Json::Array(found), Json::Array(pinned)) => {
            found.len() == pinned.len()
                && found.iter().zip(pinned).all(|(found, pinned)| is_pinned_value(found, pinned))
        }
        (Json::Object(found), Json::Object(pinned)) => {
            found.len() == pinned.len()
                && found.iter().all(|(key, found)| pinned.get(key).is_some_and(|pinned| is_pinned_value(found, pinned)))
        }
        _ => found == pinned,
    }
}

/// Checks that exactly the used, pinned and ignored keys have defaults. Otherwise a misspelled key would evaluate to
/// null and silently disable a block.
pub(super) fn check_key_coverage(recipe: &Recipe) -> Result<(), String> {
    let keys = &recipe.config;
    let mut paths: BTreeSet<String> =
        keys.pinned.keys().map(|key| key.trim_end_matches(LAYER_INDEX_SUFFIX).into()).collect();
    collect_paths(&serde_json::to_value(recipe).map_err(|error| error.to_string())?, &mut paths);
    let used_keys: BTreeSet<&str> = paths.iter().filter_map(|path| path.split('.').next()).collect();

    if let Some(key) = used_keys.iter().find(|&&key| !keys.defaults.contains_key(key)) {
        return Err(format!(
            "`{key}` has no entry in [config.defaults]; write \"{NULL_LITERAL}\" if its default is null"
        ));
    }
    if let Some(path) = keys.aliases.keys().find(|&path| !paths.contains(path)) {
        return Err(format!("`{path}` is listed in `config.spellings`, but is neither used nor pinned"));
    }
    if let Some(key) = keys.ignored.iter().find(|&key| paths.contains(key)) {
        return Err(format!("`{key}` is listed in `config.harmless`, but is also used or pinned"));
    }
    match keys.defaults.keys().find(|&key| !used_keys.contains(key.as_str()) && !keys.ignored.contains(key)) {
        Some(key) => Err(format!("`{key}` has a default, but is not used, harmless or pinned")),
        None => Ok(()),
    }
}

/// Traverses the serialized recipe, so that no field is missed.
fn collect_paths(json: &Json, paths: &mut BTreeSet<String>) {
    match json {
        Json::Array(items) => items.iter().for_each(|item| collect_paths(item, paths)),
        Json::Object(table) => table.values().for_each(|item| collect_paths(item, paths)),
        _ => {
            if let Ok(Rule::Key { path, .. }) = Rule::from_json(json) {
                paths.insert(path);
            }
        }
    }
}
