//! Conditions that select a subset of layers: by list, period or threshold.

use serde_json::{Map, Value, json};

use super::assignment::build_edits;
use super::layout::Module;
use super::plan::{Edit, LIST_DEFAULT_PREFIX, Plan};
use super::rules::{self, build_conditional, entry, key, to_case_label};
use super::target::{SearchTarget, deduplicate};

/// The longest layer period that model implementations hard-code.
const MAX_PERIOD: usize = 8;

/// A condition, and the layers of this proxy model in which it holds.
type LayerSelection = (Value, Vec<usize>);

impl SearchTarget<'_> {
    /// The config keys that list a type for each layer, with their values.
    pub(super) fn find_layer_lists(&self) -> Vec<(&str, &[Value])> {
        let lists =
            self.context.layer_types.keys().filter_map(|&path| Some((path, &self.get_value(path).as_array()?[..])));
        lists.filter(|(_, layer_types)| layer_types.len() == self.layout.layers).collect()
    }

    /// Conditions that read a changed key come first, and those that read no key last.
    fn list_selections(&self) -> Vec<LayerSelection> {
        let layers = self.layout.layers;
        let selection =
            |rule: Value, holds: &dyn Fn(usize) -> bool| (rule, (0..layers).filter(|&layer| holds(layer)).collect());
        let mut selections: Vec<LayerSelection> = Vec::new();
        for (path, list) in self.find_layer_lists() {
            let layer_types = deduplicate(list);
            for selected in &layer_types {
                let cases: Map<_, _> =
                    layer_types.iter().map(|kind| (to_case_label(kind), json!(kind == selected))).collect();
                selections
                    .push(selection(json!({"match": entry(path), "cases": cases}), &|layer| list[layer] == **selected));
            }
        }
        let mut add_with_negation = |rule: Value, holds: &dyn Fn(usize) -> bool| {
            selections
                .extend([selection(rule.clone(), holds), selection(json!({"not": rule}), &|layer| !holds(layer))]);
        };
        for (path, value) in self.list_entries() {
            if let Some(indexes) = value.as_array().filter(|_| !self.context.layer_types.contains_key(path.as_str())) {
                add_with_negation(json!({"layers_in": key(&path)}), &|layer| indexes.contains(&layer.into()));
            }
        }
        let counts = self.list_other_integer_keys().into_iter().filter(|(_, count)| *count <= layers);
        let counts: Vec<(Value, usize)> = counts.map(|(path, count)| (key(&path), count)).collect();
        for (rule, bound) in &counts {
            add_with_negation(json!({"layers_from": rule}), &|layer| layer >= *bound);
            add_with_negation(json!({"layers_to": rule}), &|layer| layer <= *bound);
        }
        let fixed_periods = (2..=layers.min(MAX_PERIOD)).map(|period| (period.into(), period));
        for (rule, period) in counts.into_iter().chain(fixed_periods) {
            add_with_negation(json!({"layers_every": rule}), &|layer| layer % period == period - 1);
            add_with_negation(json!({"layers_every": rule, "at": 0}), &|layer| layer % period == 0);
        }
        add_with_negation(json!({"layers_from": 1}), &|layer| layer >= 1);
        selections.sort_by_cached_key(|(rule, _)| {
            !rules::collect_key_paths(rule).iter().any(|path| self.is_changed_key(path))
        });
        selections
    }

    /// The conditions that hold in some layers of this proxy model, and not in all.
    pub(super) fn partial_conditions(&self) -> Vec<Value> {
        let is_partial = |(_, layers): &LayerSelection| (1..self.layout.layers).contains(&layers.len());
        self.list_selections().into_iter().filter(is_partial).map(|(rule, _)| rule).collect()
    }

    /// The conditions under which `block` is in just the layers that have `module`.
    pub(super) fn layer_condition_options(&self, plan: &Plan, block: &str, module: Option<&Module>) -> Vec<Edit> {
        let (slot, layers) = (format!("{block}.when"), module.map_or(&[][..], |module| &module.layers));
        if layers.is_empty() && plan.get(&slot).is_null() {
            return vec![Edit::new()];
        }
        let selections = self.list_selections();
        let uniform = [(json!(true), self.layout.layers), (json!(false), 0)];
        let mut rules: Vec<Value> =
            uniform.into_iter().filter(|entry| entry.1 == layers.len()).map(|entry| entry.0).collect();
        rules.extend(selections.iter().filter(|(_, picked)| picked == layers).map(|(rule, _)| rule.clone()));
        if rules.is_empty() {
            let wider: Vec<&LayerSelection> =
                selections.iter().filter(|selection| layers.iter().all(|layer| selection.1.contains(layer))).collect();
            for (index, (first, these)) in wider.iter().enumerate() {
                let meets = |(_, those): &&&LayerSelection| {
                    those.iter().filter(|layer| these.contains(layer)).count() == layers.len()
                };
                rules.extend(wider[index..].iter().filter(meets).map(|(second, _)| json!({"all": [first, second]})));
            }
        }
        build_edits(&slot, rules)
    }

    /// Options for the per-layer default of a list that this proxy model omits.
    pub(super) fn list_default_options(&self) -> Vec<Edit> {
        let mut edits = Vec::new();
        for (path, layer_types) in self.context.layer_types.iter().filter(|(path, _)| self.get_value(path).is_null()) {
            let mut rules = layer_types.clone();
            for condition in self.partial_conditions() {
                for (index, kind) in layer_types.iter().enumerate() {
                    rules.extend(layer_types[..index].iter().map(|other| build_conditional(&condition, kind, other)));
                }
            }
            edits.extend(build_edits(&format!("{LIST_DEFAULT_PREFIX}{path}"), rules));
        }
        edits
    }
}
