//! Selects config keys to pin, so that every proxy model on which a plan is inexact is excluded.

use std::collections::BTreeSet;

use serde_json::Value;

use super::evaluator::{Evaluator, MatchResult};
use super::plan::Plan;
use super::rules::{self, EACH_LAYER, get_root_key};
use crate::reference::proxy_models::Trial;

/// The trial at `index` and its ancestors, up to the first trial.
pub(super) fn iterate_ancestors<'t, 'a>(trials: &'t [Trial<'a>], index: usize) -> impl Iterator<Item = &'t Trial<'a>> {
    std::iter::successors(trials.get(index), |trial| trials.get(trial.parent?))
}

/// Whether the trial differs from the first in a pinned key. A per-entry pin allows a null list.
pub(super) fn is_excluded(pins: &BTreeSet<String>, trials: &[Trial<'_>], index: usize) -> bool {
    let is_listed = |key: &str| trials[index].config.get(key).is_some_and(Value::is_array);
    let mut keys = iterate_ancestors(trials, index).flat_map(|trial| trial.keys);
    keys.any(|key| pins.contains(key) || is_listed(key) && pins.contains(&format!("{key}{EACH_LAYER}")))
}

pub(super) fn find_required_pins(evaluator: &mut Evaluator<'_>, plan: &Plan) -> BTreeSet<String> {
    let used: BTreeSet<&str> = plan.rules().flat_map(rules::collect_key_paths).map(get_root_key).collect();
    let (trials, configs) = (evaluator.trials, evaluator.configs);
    let mut pins = BTreeSet::new();
    for (index, trial) in trials.iter().enumerate().skip(1) {
        if is_excluded(&pins, trials, index) {
            continue;
        }
        let changed_keys = trial.keys.iter().filter(|key| trial.changes_output || used.contains(get_root_key(key)));
        let is_switch = |key: &&String| configs[index].get(key).is_some_and(Value::is_boolean);
        // A list of one kind of layer is pinned entry by entry, so that it may have any length.
        let is_uniform_list = |key: &&String| {
            let first = trials[0].config.get(*key).and_then(Value::as_array).filter(|list| list.len() > 1);
            first.is_some_and(|list| list.iter().all(|kind| *kind == list[0]))
                && configs[index].get(key).is_some_and(Value::is_array)
        };
        match evaluator.evaluate_plan(plan, index) {
            MatchResult::Exact => {}
            // A rejection is already safe. Pinning a size would exclude others, but a pinned flag has a clearer error.
            MatchResult::Rejected(_) if trial.parent == Some(0) => pins.extend(changed_keys.filter(is_switch).cloned()),
            MatchResult::Rejected(_) => {}
            // Keys that have an effect only in combination are all excluded by pinning one of them.
            MatchResult::DivergesAt { .. } => {
                match (changed_keys.clone().find(is_uniform_list), changed_keys.clone().find(is_switch)) {
                    (Some(list), _) if trial.changes_output => pins.extend([format!("{list}{EACH_LAYER}")]),
                    (_, Some(switch)) if trial.changes_output => pins.extend([switch.clone()]),
                    _ if changed_keys.clone().next().is_some() => pins.extend(changed_keys.cloned()),
                    _ => pins.extend(trial.keys.iter().cloned()),
                }
            }
        }
    }
    pins
}
