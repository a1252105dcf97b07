//! Recipe search: infers a recipe from a [`TraceDataset`] of proxy models, with no architecture-specific code.
//!
//! Tensor shapes constrain which module fills which slot. A greedy search then fixes the first diverging activation on
//! the first proxy model. Each further one changes one config key: the plan is generalized, or the key is pinned.

mod assignment;
mod choices;
mod evaluator;
mod experts;
mod finalize;
mod generalize;
mod greedy;
mod layer_conditions;
mod layout;
mod linear_attention;
mod matrices;
mod pins;
mod plan;
mod rules;
mod runner;
mod search;
mod structure;
mod target;
#[cfg(test)]
mod tests;

use evaluator::{Evaluator, MatchResult};
use layout::ModuleLayout;
use metainfer_model::{Config, Recipe, recipe};
use metainfer_util::StopFlag;

use crate::reference::proxy_models::{Shapes, TraceDataset, Trial};

/// A model to learn, and all that the search may use.
pub(crate) struct SearchProblem<'a> {
    pub(crate) config: &'a Config,
    pub(crate) shapes: &'a Shapes,
    pub(crate) dataset: &'a TraceDataset,
    pub(crate) known: &'a [Recipe],
    /// Whether it may see the proxy models' hidden states, and not only their logits.
    pub(crate) open_source: bool,
    /// Seeds the search order.
    pub(crate) seed: u64,
}

#[derive(Clone, Debug)]
pub(crate) struct LearnedRecipe {
    pub(crate) recipe: Recipe,
    /// The known recipe that it started from.
    pub(crate) nearest: Option<String>,
    /// Number of recipe evaluations.
    pub(crate) evaluation_count: usize,
    /// The proxy models on which the recipe is exact.
    pub(crate) matched_count: usize,
    pub(crate) used: Vec<String>,
    pub(crate) pinned: Vec<String>,
}

#[derive(Debug, PartialEq, derive_more::Display)]
pub(crate) enum SearchError {
    #[display("the search was stopped")]
    Stopped,
    /// With the number of recipe evaluations.
    #[display("{_0}")]
    Unmatched(Mismatch, usize),
}

/// The first location that could not be matched.
#[derive(Debug, PartialEq, derive_more::Display)]
#[display("{}`{block}`: {cause}", layer.map(|layer| format!("layer {layer}, ")).unwrap_or_default())]
pub(crate) struct Mismatch {
    pub(crate) layer: Option<usize>,
    pub(crate) block: String,
    pub(crate) cause: String,
}

impl Mismatch {
    fn new(layer: Option<usize>, block: &str, cause: impl Into<String>) -> Self {
        Self { layer, block: block.into(), cause: cause.into() }
    }
}

/// The recipe, the name of the known recipe that it started from, and the number of matched proxy models.
type SearchOutcome = (Recipe, Option<String>, usize);

/// Searches for a recipe. Without `open_source`, a known recipe that matches every proxy model is returned unchanged.
pub(crate) fn search(problem: &SearchProblem<'_>, stop: &StopFlag) -> Result<LearnedRecipe, SearchError> {
    let outcome = run_with_evaluator(problem, |evaluator| {
        match (!problem.open_source).then(|| find_matching_known_recipe(problem, evaluator)) {
            Some(Ok(found)) => Ok(found),
            _ => search::run(problem, evaluator, stop),
        }
    });
    // A stopped search would wrongly pin the keys that it had not reached.
    if stop.is_stopped() { Err(SearchError::Stopped) } else { outcome }
}

/// The first known recipe that covers the model and matches every proxy model, without searching.
pub(crate) fn rebuild(problem: &SearchProblem<'_>) -> Result<LearnedRecipe, SearchError> {
    run_with_evaluator(problem, |evaluator| find_matching_known_recipe(problem, evaluator))
}

fn run_with_evaluator(
    problem: &SearchProblem<'_>,
    find: impl FnOnce(&mut Evaluator<'_>) -> Result<SearchOutcome, Mismatch>,
) -> Result<LearnedRecipe, SearchError> {
    let (trials, configs) = load_trials(problem.dataset)
        .map_err(|cause| SearchError::Unmatched(describe_missing_proxy_models(problem, cause), 0))?;
    let mut evaluator = Evaluator::new(problem.dataset, &trials, &configs, problem.open_source);
    let (recipe, nearest, matched_count) =
        find(&mut evaluator).map_err(|mismatch| SearchError::Unmatched(mismatch, evaluator.evaluation_count))?;
    let (used, pinned) = finalize::list_used_and_pinned_keys(&recipe);
    Ok(LearnedRecipe { recipe, nearest, evaluation_count: evaluator.evaluation_count, matched_count, used, pinned })
}

/// The real model's tensors may still identify the unsupported block.
fn describe_missing_proxy_models(problem: &SearchProblem<'_>, cause: String) -> Mismatch {
    match ModuleLayout::infer(problem.shapes, &format!("{}.", problem.dataset.class.root)) {
        Err(found) if found.layer.is_some() => Mismatch { cause: format!("{}, and {cause}", found.cause), ..found },
        _ => Mismatch::new(None, "twins", cause),
    }
}

fn load_trials(dataset: &TraceDataset) -> Result<(Vec<Trial<'_>>, Vec<Config>), String> {
    if let Some(reason) = &dataset.failure {
        return Err(format!("transformers cannot run a small proxy model of this model: {reason}"));
    }
    let trials =
        dataset.expand_trials().filter(|trials| !trials.is_empty()).ok_or("the recorded proxy models are damaged")?;
    let configs =
        trials.iter().map(|trial| Config::from_json(trial.config.clone().into())).collect::<Result<_, _>>()?;
    Ok((trials, configs))
}

fn find_matching_known_recipe(
    problem: &SearchProblem<'_>,
    evaluator: &mut Evaluator<'_>,
) -> Result<SearchOutcome, Mismatch> {
    let covers =
        |known: &&Recipe| recipe::resolve(std::slice::from_ref(known), problem.config, problem.shapes, false).is_ok();
    let mut first_mismatch = None;
    for known in problem.known.iter().filter(covers) {
        match count_matched_trials(known, evaluator) {
            Ok(matched_count) => return Ok((known.clone(), Some(known.name().into()), matched_count)),
            Err(mismatch) => first_mismatch = first_mismatch.or(Some(mismatch)),
        }
    }
    Err(first_mismatch.unwrap_or_else(|| Mismatch::new(None, "recipe", "no recipe in the notes covers the model")))
}

/// Fails if the recipe is inexact on a proxy model that its pins allow. It may reject any but the first.
fn count_matched_trials(recipe: &Recipe, evaluator: &mut Evaluator<'_>) -> Result<usize, Mismatch> {
    let (pins, mut exact) = (recipe.config.pinned.keys().cloned().collect(), 0);
    for index in 0..evaluator.trials.len() {
        match (!pins::is_excluded(&pins, evaluator.trials, index)).then(|| evaluator.run(recipe, index)) {
            Some(MatchResult::Exact) => exact += 1,
            Some(MatchResult::Rejected(_)) if index > 0 => {}
            Some(result) => return Err(evaluator.describe_mismatch(index, result)),
            None => {}
        }
    }
    Ok(exact)
}
