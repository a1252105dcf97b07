//! Proxy models, called twins in reports: tiny random-weight models of an architecture, and their reference traces.
//!
//! A real model may be too large to run at f32, and one checkpoint cannot distinguish two keys of equal value. So a
//! [`TraceDataset`] shrinks the config, then varies each key in turn and records the effect.

mod config_class;
mod model;
mod record;
mod shrink;
#[cfg(test)]
mod tests;
mod trace;
mod vary;

pub(crate) use config_class::{ConfigClass, Dimension};
use metainfer_model::Recipe;
pub(crate) use model::{ProxyModel, Shapes, VOCABULARY_SIZE, generate_weights};
pub(crate) use record::record;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
pub(crate) use shrink::is_length_key;
pub(crate) use trace::{ActivationDigest, ActivationProbe, PROMPT_LENGTH, build_prompt};
use vary::ConfigChange;

/// It is stored inside a recording, whose format number covers it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct TraceDataset {
    pub(crate) class: ConfigClass,
    /// Seeds the weights of every proxy model.
    pub(crate) seed: u64,
    /// The distinct sets of tensors.
    layouts: Vec<Shapes>,
    /// The first is the shrunken config, and each later one changes an earlier one.
    trials: Vec<StoredTrial>,
    /// The error, if the reference could not run the first proxy model.
    pub(crate) failure: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct StoredTrial {
    parent: Option<usize>,
    change: ConfigChange,
    layout: usize,
    /// Omitted if the change had no effect.
    #[serde(rename = "taps", default, skip_serializing_if = "Option::is_none")]
    probes: Option<Vec<ActivationProbe>>,
}

/// One proxy model and its derivation from a parent.
pub(crate) struct Trial<'a> {
    pub(crate) parent: Option<usize>,
    /// The keys on which it differs from its parent.
    pub(crate) keys: &'a [String],
    /// Whether that made a difference to the reference.
    pub(crate) changes_output: bool,
    pub(crate) config: Map<String, Value>,
    /// Trials with the same layout index have the same weights.
    pub(crate) layout: usize,
    pub(crate) shapes: &'a Shapes,
    pub(crate) probes: &'a [ActivationProbe],
}

impl TraceDataset {
    /// Parents precede their children. `None` if the dataset is inconsistent.
    pub(crate) fn expand_trials(&self) -> Option<Vec<Trial<'_>>> {
        let mut trials: Vec<Trial<'_>> = Vec::new();
        for entry in &self.trials {
            let parent = entry.parent.map_or(Some(None), |parent| trials.get(parent).map(Some))?;
            let probes = entry.probes.as_deref().or(parent.map(|parent| parent.probes));
            trials.push(Trial {
                parent: entry.parent,
                keys: &entry.change.keys,
                changes_output: entry.probes.is_some(),
                config: entry.change.apply_to(parent.map_or(&Map::new(), |parent| &parent.config)),
                layout: entry.layout,
                shapes: self.layouts.get(entry.layout)?,
                probes: probes.filter(|probes| !probes.is_empty())?,
            });
        }
        Some(trials)
    }

    /// Whether any proxy model ran with `key`, or a nested path of it, changed.
    pub(crate) fn was_varied(&self, key: &str) -> bool {
        self.trials.iter().any(|entry| entry.changes_key(key))
    }

    /// Whether changing `key`, or an entry of it, made a difference to the reference.
    pub(crate) fn affects_output(&self, key: &str) -> bool {
        self.trials.iter().any(|entry| entry.probes.is_some() && entry.changes_key(key))
    }

    /// Whether the reference reads `key`, and no proxy model has shown that it makes no difference.
    pub(crate) fn may_affect_output(&self, key: &str) -> bool {
        self.affects_output(key) || self.class.keys().any(|own| own == key) && self.is_untested(key)
    }

    /// A legacy key applies only if the current one is missing, which no proxy model tests.
    pub(crate) fn is_untested(&self, key: &str) -> bool {
        self.class.legacy_keys.iter().any(|old| old == key) || !self.was_varied(key)
    }

    /// The keys that a recipe must account for: those that are declared or affect the output.
    pub(crate) fn list_required_keys(&self) -> impl Iterator<Item = &String> {
        self.class.keys().filter(|key| self.class.defaults.contains_key(*key) || self.affects_output(key))
    }

    /// The required keys that `recipe` does not mention.
    pub(crate) fn find_unaccounted_keys(&self, recipe: &Recipe) -> Vec<String> {
        let is_mentioned = |key| recipe.config.defaults.contains_key(key) || recipe.config.ignored.contains(key);
        self.list_required_keys().filter(|&key| !is_mentioned(key)).cloned().collect()
    }
}

impl StoredTrial {
    fn changes_key(&self, key: &str) -> bool {
        let rests = self.change.keys.iter().filter_map(|path| path.strip_prefix(key));
        rests.into_iter().any(|rest| rest.is_empty() || rest.starts_with('.'))
    }
}
