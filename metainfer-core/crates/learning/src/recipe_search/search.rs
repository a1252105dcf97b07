//! The top-level search: start from the nearest known recipe, solve the first proxy model, then generalize to the rest.

use std::cell::OnceCell;
use std::collections::BTreeSet;

use fastrand::Rng;
use metainfer_util::StopFlag;
use serde_json::Value;

use super::choices::{Block, Choice, SearchDepth};
use super::evaluator::{Evaluator, MatchResult};
use super::greedy::GreedySearch;
use super::layout::{Module, ModuleLayout};
use super::plan::{ACTIVATION, Plan, get_slot, set};
use super::rules::{self, get_root_key};
use super::target::{SearchContext, SearchTarget, deduplicate};
use super::{Mismatch, SearchOutcome, SearchProblem, finalize, pins};
use crate::reference::proxy_models::{Dimension, Trial};

/// Maximum number of evaluations for the first proxy model.
const EVALUATION_BUDGET: usize = 40_000;

/// Slots inherited from the nearest recipe, each with its fallback rule.
fn list_inherited_slots() -> [(&'static str, Value); 9] {
    [
        ("norm.kind", "rms".into()),
        ("norm.epsilon", 1e-5.into()),
        (ACTIVATION, "silu".into()),
        ("experts.normalize", false.into()),
        // First, because the other rotary slots are not validated while there is no pairing.
        ("attention.rotary.pairing", Value::Null),
        ("attention.rotary.theta", 10000.0.into()),
        ("attention.rotary.scaling", Value::Null),
        ("attention.rotary.fraction", Value::Null),
        ("attention.window", Value::Null),
    ]
}

struct Search<'a, 'j> {
    context: &'a SearchContext<'a>,
    evaluator: &'a mut Evaluator<'j>,
    rng: Rng,
    stop: &'a StopFlag,
}

pub(super) fn run(
    problem: &SearchProblem<'_>,
    evaluator: &mut Evaluator<'_>,
    stop: &StopFlag,
) -> Result<SearchOutcome, Mismatch> {
    let context = build_context(problem, evaluator)?;
    let mut search = Search { context: &context, evaluator, rng: Rng::with_seed(problem.seed), stop };
    let first = search.solve_first_trial()?;
    let (plan, matched) = search.generalize_to_other_trials(first);
    let unsupported_keys = pins::find_required_pins(evaluator, &plan);
    let nearest = context.known.first().and_then(|recipe| recipe["name"].as_str()).map(String::from);
    Ok((finalize::finish(&context, &plan, &unsupported_keys)?, nearest, matched.len()))
}

fn build_context<'a>(problem: &'a SearchProblem<'a>, evaluator: &Evaluator<'_>) -> Result<SearchContext<'a>, Mismatch> {
    let (dataset, class) = (problem.dataset, &problem.dataset.class);
    let root = format!("{}.", class.root);
    let layout = ModuleLayout::infer(evaluator.trials[0].shapes, &root)?;
    let mut known: Vec<Value> = problem.known.iter().filter_map(|recipe| serde_json::to_value(recipe).ok()).collect();
    // The default of a null list is searched again for each config class.
    let listed = |rule: &Value| Some(&rule["first"][0]).filter(|first| rules::get_list_key(first).is_some()).cloned();
    known.iter_mut().for_each(|recipe| *recipe = rules::rewrite_rule(recipe, &listed));
    known.sort_by_cached_key(|recipe| {
        let text = recipe.to_string();
        let modules =
            layout.list_common_modules().filter(|module| text.contains(&format!("\"{}\"", module.name))).count();
        let foreign_keys =
            rules::collect_key_paths(recipe).into_iter().filter(|path| !dataset.was_varied(get_root_key(path))).count();
        (std::cmp::Reverse(modules), foreign_keys)
    });
    let layouts: Vec<_> = evaluator.trials.iter().map(|trial| ModuleLayout::infer(trial.shapes, &root).ok()).collect();
    let saved_head = layouts.iter().flatten().find_map(|layout| layout.outside_root.first());
    let default_head = known.iter().find_map(|recipe| get_slot(recipe, "head.output")?.as_str()).unwrap_or("lm_head");
    let head = saved_head.map_or(default_head, |module| &module.name).to_owned();
    // Activations cannot distinguish a tied head from one that is tied whenever it is missing, so the flag is inferred
    // from the tensors.
    let is_tied = |layout: &ModuleLayout| layout.outside_root.iter().all(|module| module.shape.len() != 2);
    let tied = evaluator.trials.iter().zip(&layouts).find_map(|(trial, other)| match (trial.keys, other) {
        ([key], Some(other)) if is_tied(other) != is_tied(&layout) => {
            let when_on = trial.config.get(key)?.as_bool()? == is_tied(other);
            Some(rules::build_conditional(&rules::key(key), &when_on.into(), &(!when_on).into()))
        }
        _ => None,
    });
    let keys = class.keys().filter(|key| dataset.affects_output(key) || class.find_dimension(key).is_some());
    let keys: Vec<&str> = keys.map(String::as_str).collect();
    let layer_types = |&key: &&'a str| {
        let lists = evaluator.trials.iter().zip(&layouts).filter_map(|(trial, layout)| {
            let layers = layout.as_ref()?.layers;
            trial.config.get(key)?.as_array().filter(|list| list.len() == layers)
        });
        Some((key, deduplicate(lists.flatten().cloned()))).filter(|(_, layer_types)| !layer_types.is_empty())
    };
    Ok(SearchContext { problem, layer_types: keys.iter().filter_map(layer_types).collect(), keys, known, head, tied })
}

impl<'a, 'j: 'a> Search<'a, 'j> {
    fn build_target(&self, trial: usize) -> Result<SearchTarget<'a>, Mismatch> {
        let (config, trial) = (&self.evaluator.configs[trial], &self.evaluator.trials[trial]);
        let layout = ModuleLayout::infer(trial.shapes, &format!("{}.", self.context.class().root))?;
        Ok(SearchTarget { context: self.context, config, layout, changed_keys: trial.keys, paths: OnceCell::new() })
    }

    fn create_greedy_search<'s>(&'s mut self, target: &'s SearchTarget<'s>, trial: usize) -> GreedySearch<'s, 'j> {
        let Self { evaluator, rng, stop, .. } = self;
        GreedySearch { evaluator, target, trial, rng, stop, evaluation_limit: 0 }
    }

    fn solve_first_trial(&mut self) -> Result<Plan, Mismatch> {
        let target = self.build_target(0)?;
        let mut start = Plan::default().with(&list_inherited_slots().map(|(slot, rule)| set(slot, rule)));
        for choice in Choice::list_structural() {
            let options = choice.list_options(&target, &start, SearchDepth::SingleKey);
            start = start.with(options.first().ok_or_else(|| describe_unassigned_modules(&target, choice))?);
        }
        for (slot, _) in list_inherited_slots() {
            let rule = self.context.list_known_rules(slot).into_iter().next();
            let with_rule = rule.map(|rule| start.with(&[set(slot, rule)]));
            start = with_rule
                .filter(|plan| !matches!(self.evaluator.evaluate_plan(plan, 0), MatchResult::Rejected(_)))
                .unwrap_or(start);
        }
        let mut greedy = self.create_greedy_search(&target, 0);
        let solved = greedy.solve(&start, EVALUATION_BUDGET);
        tracing::debug!(result = ?solved.result, evaluation_count = greedy.evaluator.evaluation_count, "searched the first proxy model");
        match solved.result {
            MatchResult::Exact => Ok(greedy.minimize_edit(&start, solved.plan)),
            result => Err(self.evaluator.describe_mismatch(0, result)),
        }
    }

    /// Returns the generalized plan and the trials that it matches.
    fn generalize_to_other_trials(&mut self, mut plan: Plan) -> (Plan, Vec<usize>) {
        let trials = self.evaluator.trials;
        // Trials in which a single key changes the output go first, since only they show its effect.
        let mut order: Vec<usize> = (1..trials.len()).collect();
        order.sort_by_key(|&trial| {
            (trials[trial].parent, !(trials[trial].changes_output && trials[trial].keys.len() == 1))
        });
        let (mut matched, mut failed_keys) = (vec![0], BTreeSet::new());
        for trial in order {
            if self.stop.is_stopped() || trials[trial].parent.is_none_or(|parent| !matched.contains(&parent)) {
                continue;
            }
            let result = self.evaluator.evaluate_plan(&plan, trial);
            if result != MatchResult::Exact {
                // A change that failed by itself is not retried in combination, or with another string value.
                let Trial { parent, keys, .. } = trials[trial];
                let is_string = keys.iter().all(|key| trials[trial].config.get(key).is_some_and(Value::is_string));
                let has_failed = (parent != Some(0) || is_string) && failed_keys.contains(keys);
                let target = self.build_target(trial).ok().filter(|_| !has_failed);
                let general =
                    target.and_then(|target| self.create_greedy_search(&target, trial).generalize(&plan, &matched));
                let (followed, evaluation_count) = (general.is_some(), self.evaluator.evaluation_count);
                tracing::debug!(trial, ?parent, ?keys, ?result, followed, evaluation_count, "generalized the plan");
                let Some(general) = general else {
                    failed_keys.insert(keys);
                    continue;
                };
                plan = general;
            }
            matched.push(trial);
        }
        (plan, matched)
    }
}

/// Why a proxy model's tensors fit no option of `choice`.
fn describe_unassigned_modules(target: &SearchTarget<'_>, choice: Choice) -> Mismatch {
    let layout = &target.layout;
    let modules: &[Module] = match (choice, &layout.moe) {
        (Choice::Matrices(Block::Attention), _) => &layout.attention,
        (Choice::Matrices(Block::LinearAttention) | Choice::LinearLayers, _) => &layout.linear,
        (Choice::Matrices(Block::SharedExpert), Some(moe)) => &moe.shared,
        (Choice::Matrices(Block::Experts) | Choice::ExpertLayers, Some(moe)) => &moe.experts,
        (Choice::Matrices(_), _) => &layout.dense,
        (Choice::BranchNorms, _) => &layout.norms,
        _ => &layout.outer,
    };
    let listed: Vec<String> =
        modules.iter().take(12).map(|module| format!("`{}` {:?}", module.name, module.shape)).collect();
    let hidden = target.get_dimension(Dimension::Hidden).unwrap_or(0);
    let (count, listed) = (modules.len(), listed.join(", "));
    let cause = format!(
        "no arrangement of the decoder's blocks takes these {count} modules of a proxy model with hidden size {hidden}: {listed}"
    );
    let layer = modules.first().and_then(|module| module.layers.first().copied());
    Mismatch::new(layer, modules.first().map_or("layers", Module::get_block), cause)
}
