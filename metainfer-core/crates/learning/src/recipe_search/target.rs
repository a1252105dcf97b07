//! One proxy model as a search target: its module layout, and the rules suggested by its config and the known recipes.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};

use metainfer_model::Config;
use serde_json::{Value, json};

use super::SearchProblem;
use super::layout::ModuleLayout;
use super::plan::get_slot;
use super::rules::{self, get_root_key, key};
use crate::reference::proxy_models::{ConfigClass, Dimension};

/// State shared by all proxy models of one search.
pub(super) struct SearchContext<'a> {
    pub(super) problem: &'a SearchProblem<'a>,
    /// The known recipes as they are written, nearest first.
    pub(super) known: Vec<Value>,
    /// Module name of an untied LM head.
    pub(super) head: String,
    /// The rule that ties the LM head to the embedding.
    pub(super) tied: Option<Value>,
    /// The config keys that affect the reference's output, or give a dimension.
    pub(super) keys: Vec<&'a str>,
    /// The per-layer list keys, each with every layer type that occurs in some proxy model.
    pub(super) layer_types: BTreeMap<&'a str, Vec<Value>>,
}

pub(super) struct SearchTarget<'a> {
    pub(super) context: &'a SearchContext<'a>,
    pub(super) config: &'a Config,
    pub(super) layout: ModuleLayout,
    /// The keys that differ from the parent trial, and so most likely cause any divergence.
    pub(super) changed_keys: &'a [String],
    /// Cached paths of [`Self::list_entries`].
    pub(super) paths: OnceCell<Vec<String>>,
}

impl SearchContext<'_> {
    pub(super) fn class(&self) -> &ConfigClass {
        &self.problem.dataset.class
    }

    /// What known recipes have in `slot`, where this class has the keys for it.
    pub(super) fn list_known_rules(&self, slot: &str) -> Vec<Value> {
        let is_own = |path: &&str| {
            self.keys.contains(&get_root_key(path)) && (!path.contains('.') || self.problem.dataset.was_varied(path))
        };
        let fits = |rule: &&Value| rules::collect_key_paths(rule).iter().all(is_own);
        deduplicate(self.known.iter().filter_map(|recipe| get_slot(recipe, slot)).filter(fits).cloned())
    }

    /// `rules`, starting with those that known recipes have in `slot`.
    pub(super) fn sort_known_first(&self, slot: &str, mut rules: Vec<Value>) -> Vec<Value> {
        let known_rules = self.list_known_rules(slot);
        rules.sort_by_key(|rule| !known_rules.contains(rule));
        rules
    }

    /// How much `name` resembles the nearest of the names that known recipes have in `slot`, from 0 to 1.
    pub(super) fn compute_name_similarity(&self, slot: &str, name: &str) -> f64 {
        let names = self.known.iter().filter_map(|recipe| get_slot(recipe, slot)?.as_str());
        names.map(|known| compute_bigram_similarity(known, name)).fold(0.0, f64::max)
    }
}

/// Jaccard similarity of the two names' bigrams.
fn compute_bigram_similarity(first: &str, second: &str) -> f64 {
    let [first, second] = [first, second].map(|name| name.as_bytes().windows(2).collect::<BTreeSet<_>>());
    first.intersection(&second).count() as f64 / first.union(&second).count().max(1) as f64
}

pub(super) fn deduplicate<T: PartialEq>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut kept = Vec::new();
    for item in items {
        if !kept.contains(&item) {
            kept.push(item);
        }
    }
    kept
}

impl SearchTarget<'_> {
    pub(super) fn is_changed_key(&self, path: &str) -> bool {
        self.changed_keys.iter().any(|changed_key| changed_key == path)
    }

    /// Whether the key can serve as a condition, which a list of layers cannot.
    pub(super) fn is_scalar(&self, path: &str) -> bool {
        !self.context.layer_types.contains_key(path)
    }

    /// The value at `path`, as a recipe would read it.
    pub(super) fn get_value(&self, path: &str) -> &Value {
        self.config.get(path).or(self.config.get_raw(path)).unwrap_or_else(|| self.context.class().default(path))
    }

    pub(super) fn get_dimension(&self, size: Dimension) -> Option<usize> {
        self.get_value(self.context.class().key(size)).as_u64().map(|count| count as usize)
    }

    /// Every relevant key and nested path, with its value. Changed keys come first.
    pub(super) fn list_entries(&self) -> Vec<(String, &Value)> {
        let paths = self.paths.get_or_init(|| {
            let mut pending: Vec<String> = self.context.keys.iter().map(|&key| key.to_owned()).collect();
            let mut paths = Vec::new();
            while let Some(path) = pending.pop() {
                let tables = [self.get_value(&path), self.context.class().default(&path)].into_iter();
                let entries = deduplicate(tables.filter_map(Value::as_object).flat_map(|table| table.keys()));
                pending.extend(entries.iter().map(|entry| format!("{path}.{entry}")));
                paths.push(path);
            }
            paths.reverse();
            paths.sort_by_key(|path| !self.is_changed_key(path));
            paths
        });
        paths.iter().map(|path| (path.clone(), self.get_value(path))).collect()
    }

    /// The keys whose value is a positive integer.
    pub(super) fn list_integer_keys(&self) -> Vec<(String, usize)> {
        let counts = self.list_entries().into_iter().filter_map(|(path, value)| Some((path, value.as_u64()? as usize)));
        counts.filter(|(path, count)| *count > 0 && !path.contains('.')).collect()
    }

    /// The positive integer keys that are not standard dimensions.
    pub(super) fn list_other_integer_keys(&self) -> Vec<(String, usize)> {
        let counts = self.list_integer_keys().into_iter();
        counts.filter(|(path, _)| self.context.class().find_dimension(path).is_none()).collect()
    }

    /// The numeric keys that are not standard dimensions.
    pub(super) fn list_constants(&self) -> Vec<(String, f64)> {
        let numbers = self.list_entries().into_iter().filter_map(|(path, value)| Some((path, value.as_f64()?)));
        numbers.filter(|(path, _)| self.context.class().find_dimension(path).is_none()).collect()
    }

    /// The rules that evaluate to `expected`, most likely first. `size` is the dimension that it usually represents.
    pub(super) fn find_rules_for_size(&self, expected: usize, size: Option<Dimension>) -> Vec<Value> {
        let mut counts = self.list_integer_keys();
        let class = self.context.class();
        counts.sort_by_key(|(path, _)| (!self.changed_keys.contains(path), class.find_dimension(path) != size));
        let mut rules: Vec<Value> =
            counts.iter().filter(|(_, count)| *count == expected).map(|(path, _)| key(path)).collect();
        if let Some(hidden) = self.get_dimension(Dimension::Hidden).filter(|_| size.is_none()) {
            let hidden_key = key(class.key(Dimension::Hidden));
            for (path, factor) in self.list_constants() {
                if (hidden as f64 * factor) as usize == expected {
                    rules.push(json!({"product": [key(&path), hidden_key]}));
                }
            }
            if expected.is_multiple_of(hidden) && expected > hidden {
                rules.push(json!({"product": [expected / hidden, hidden_key]}));
            }
            let others = self.list_other_integer_keys();
            for (index, (first, count)) in others.iter().enumerate() {
                let seconds = others[index + 1..].iter().filter(|(_, other)| count * other == expected);
                rules.extend(seconds.map(|(second, _)| json!({"product": [key(first), key(second)]})));
            }
        }
        rules
    }
}
