//! Runs a recipe on a proxy model, and finds where its activations diverge from the reference's.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use metainfer_model::{Config, Recipe, recipe};
use serde::Deserialize;
use serde_json::Value;

use super::Mismatch;
use super::plan::{Plan, encode_nulls};
use super::runner::{MatchGoal, Runner};
use crate::reference::proxy_models::{ActivationProbe, PROMPT_LENGTH, TraceDataset, Trial};

/// Minimum decrease in distance at one probe that counts as an improvement, so that rounding has no effect.
const MIN_IMPROVEMENT: f32 = 0.05;

/// The result of evaluating a recipe on a proxy model.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum MatchResult {
    /// The recipe cannot run this proxy model, for the given reason.
    Rejected(String),
    /// The first activation that differs from the reference.
    DivergesAt {
        probe: usize,
        distance: f32,
    },
    Exact,
}

impl MatchResult {
    pub(super) fn is_better_than(&self, other: &Self) -> bool {
        let ((probe, distance), (other_probe, other_distance)) = (self.rank(), other.rank());
        probe > other_probe || probe == other_probe && distance < other_distance - MIN_IMPROVEMENT
    }

    /// The number of probes reached, and the distance at the last.
    pub(super) fn rank(&self) -> (usize, f32) {
        match *self {
            Self::Rejected(_) => (0, 0.0),
            Self::DivergesAt { probe, distance } => (probe + 1, distance),
            Self::Exact => (usize::MAX, 0.0),
        }
    }
}

pub(super) struct Evaluator<'a> {
    pub(super) trials: &'a [Trial<'a>],
    /// One for each trial.
    pub(super) configs: &'a [Config],
    /// Recipes run so far.
    pub(super) evaluation_count: usize,
    dataset: &'a TraceDataset,
    compares_hidden_states: bool,
    defaults: serde_json::Map<String, Value>,
    runner: Runner,
    /// Keyed by the hash of plan and trial. The search revisits the same plans often.
    cache: HashMap<u64, MatchResult>,
}

impl<'a> Evaluator<'a> {
    /// Compares only the logits unless `compares_hidden_states` is set.
    pub(super) fn new(
        dataset: &'a TraceDataset,
        trials: &'a [Trial<'a>],
        configs: &'a [Config],
        compares_hidden_states: bool,
    ) -> Self {
        let relevant =
            dataset.class.defaults.iter().filter(|(key, value)| !value.is_null() && dataset.affects_output(key));
        let defaults = relevant.map(|(key, value)| (key.clone(), encode_nulls(value))).collect();
        let (runner, cache) = (Runner::new(dataset.seed), HashMap::new());
        Self { trials, configs, evaluation_count: 0, dataset, compares_hidden_states, defaults, runner, cache }
    }

    fn get_probes(&self, trial: usize) -> &'a [ActivationProbe] {
        let probes = self.trials[trial].probes;
        if self.compares_hidden_states { probes } else { &probes[probes.len() - 1..] }
    }

    /// The plan as a recipe with no pins.
    pub(super) fn recipe(&self, plan: &Plan) -> Result<Recipe, String> {
        let mut recipe = Recipe::deserialize(plan.to_recipe_json(self.configs[0].model_type()))
            .map_err(|reason| reason.to_string())?;
        recipe.config.defaults = self.defaults.clone();
        recipe.config.aliases = self.dataset.class.spellings.clone();
        Ok(recipe)
    }

    pub(super) fn evaluate_plan(&mut self, plan: &Plan, trial: usize) -> MatchResult {
        let key = BuildHasherDefault::<DefaultHasher>::new().hash_one((plan, trial));
        if let Some(result) = self.cache.get(&key) {
            return result.clone();
        }
        let result = self.recipe(plan).map_or_else(MatchResult::Rejected, |recipe| self.run(&recipe, trial));
        self.cache.entry(key).or_insert(result).clone()
    }

    /// Whether the plan is exact on all of `trials`.
    pub(super) fn matches_all(&mut self, plan: &Plan, trials: &[usize]) -> bool {
        self.recipe(plan).is_ok_and(|recipe| trials.iter().all(|&trial| self.run(&recipe, trial) == MatchResult::Exact))
    }

    /// Pins are ignored, because a proxy model's sizes differ from the real model's.
    pub(super) fn run(&mut self, recipe: &Recipe, trial: usize) -> MatchResult {
        self.evaluation_count += 1;
        self.compare(recipe, trial).unwrap_or_else(|reason| MatchResult::Rejected(reason.to_string()))
    }

    fn compare(&mut self, recipe: &Recipe, trial: usize) -> Result<MatchResult, Box<dyn std::error::Error>> {
        let (proxy_model, probes) = (&self.trials[trial], self.get_probes(trial));
        let resolved = recipe::resolve(std::slice::from_ref(recipe), &self.configs[trial], proxy_model.shapes, true)?;
        let length = resolved.max_positions.unwrap_or(usize::MAX).min(PROMPT_LENGTH);
        // Only a recipe with an explicit length cap is evaluated on a truncated prompt.
        if length < PROMPT_LENGTH && recipe.sizes.max_sequence_length.is_none() {
            return Err("the trace prompt exceeds the recipe's maximum sequence length".into());
        }
        self.runner.evaluate(resolved.architecture, MatchGoal { trial, proxy_model, probes, length })
    }

    /// Describes where an inexact `result` diverges.
    pub(super) fn describe_mismatch(&self, trial: usize, result: MatchResult) -> Mismatch {
        let probes = self.get_probes(trial);
        let (probe, head) = match result {
            MatchResult::DivergesAt { probe, .. } => (&probes[probe], probes[probes.len() - 1].stage),
            MatchResult::Rejected(reason) => return Mismatch::new(None, "tensors", reason),
            MatchResult::Exact => {
                return Mismatch::new(None, "config", "the proxy model is matched, but not together with the others");
            }
        };
        let layer = probe.stage.checked_sub(1).filter(|_| probe.stage < head);
        let cause = match probe.name.as_str() {
            "logits" if !self.compares_hidden_states => {
                "no recipe gives the reference's logits, and its hidden states are not shown"
            }
            "embedding" | "output" | "logits" => "all before it matches, but no choice of blocks gives this result",
            _ => "all before it matches, but no choice of blocks gives what this module reads",
        };
        Mismatch::new(layer, &probe.name, cause)
    }
}
