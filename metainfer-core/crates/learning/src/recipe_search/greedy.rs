//! Greedy search for a plan that is exact on one proxy model: fixes the first divergence, one choice at a time.

use fastrand::Rng;
use itertools::iproduct;
use metainfer_util::StopFlag;

use super::choices::{Choice, SearchDepth};
use super::evaluator::{Evaluator, MatchResult};
use super::plan::{Edit, Plan};
use super::target::SearchTarget;

/// Number of next-best options per choice to restart from when no single change improves the match.
const MAX_RESTARTS_PER_CHOICE: usize = 3;

#[derive(Clone)]
pub(super) struct Attempt {
    pub(super) plan: Plan,
    pub(super) result: MatchResult,
}

pub(super) struct GreedySearch<'a, 'j> {
    pub(super) evaluator: &'a mut Evaluator<'j>,
    pub(super) target: &'a SearchTarget<'a>,
    pub(super) trial: usize,
    pub(super) rng: &'a mut Rng,
    pub(super) stop: &'a StopFlag,
    /// The evaluation count at which the search stops.
    pub(super) evaluation_limit: usize,
}

impl GreedySearch<'_, '_> {
    /// The best attempt reachable from `plan` within `budget` evaluations.
    pub(super) fn solve(&mut self, plan: &Plan, budget: usize) -> Attempt {
        self.evaluation_limit = self.evaluator.evaluation_count + budget;
        let mut best = self.evaluate(plan.clone());
        if matches!(best.result, MatchResult::Rejected(_)) {
            best = self.assign_all_tensors(plan);
        }
        let mut choices = Choice::all();
        let mut depth = SearchDepth::SingleKey;
        while !self.should_stop(&best) && !matches!(best.result, MatchResult::Rejected(_)) {
            self.rng.shuffle(&mut choices);
            best = self.descend(best, &choices, depth);
            (best, depth) = match (self.escape_local_minimum(&best, &choices, depth), depth) {
                (Some(better), _) => (better, SearchDepth::SingleKey),
                (None, SearchDepth::SingleKey) => (best, SearchDepth::TwoKeys),
                (None, SearchDepth::TwoKeys) => break,
            };
        }
        best
    }

    /// Reverts every slot that `solved` did not need to change.
    pub(super) fn minimize_edit(&mut self, start: &Plan, mut solved: Plan) -> Plan {
        let mut undo = solved.diff(start);
        loop {
            let before = undo.len();
            undo.retain(|slot| {
                let undone = solved.with(std::slice::from_ref(slot));
                let is_needed = !self.is_exact(&undone);
                if !is_needed {
                    solved = undone;
                }
                is_needed
            });
            if undo.len() == before {
                return solved;
            }
        }
    }

    pub(super) fn is_exact(&mut self, plan: &Plan) -> bool {
        self.evaluator.evaluate_plan(plan, self.trial) == MatchResult::Exact
    }

    fn evaluate(&mut self, plan: Plan) -> Attempt {
        Attempt { result: self.evaluator.evaluate_plan(&plan, self.trial), plan }
    }

    fn should_stop(&self, best: &Attempt) -> bool {
        best.result == MatchResult::Exact
            || self.evaluator.evaluation_count >= self.evaluation_limit
            || self.stop.is_stopped()
    }

    /// Assigns every tensor to a slot.
    fn assign_all_tensors(&mut self, plan: &Plan) -> Attempt {
        let apply_first_option = |plan: Plan, choice: Choice| {
            let edit = choice.list_options(self.target, &plan, SearchDepth::SingleKey).into_iter().next();
            plan.with(&edit.unwrap_or_default())
        };
        let placed = self.evaluate(Choice::list_structural().into_iter().fold(plan.clone(), apply_first_option));
        // Shapes exclude some options only together with the head counts, and a key may hold an unsupported value.
        self.descend(placed, &Choice::all(), SearchDepth::SingleKey)
    }

    /// The plan with each option of `choice` that changes it.
    fn list_alternatives(&self, plan: &Plan, choice: Choice, depth: SearchDepth) -> Vec<Plan> {
        let edited = |edit: Edit| Some(plan.with(&edit)).filter(|edited| edited != plan);
        choice.list_options(self.target, plan, depth).into_iter().filter_map(edited).collect()
    }

    /// Takes the best option of each choice in turn, until none is better.
    fn descend(&mut self, mut best: Attempt, choices: &[Choice], depth: SearchDepth) -> Attempt {
        let (mut stale_count, mut fusions_checked_at) = (0, None);
        for &choice in choices.iter().cycle() {
            // A wrongly split fused matrix outputs noise, which would mislead every other choice.
            while choices.len() > 1
                && choices.contains(&Choice::Fusions)
                && fusions_checked_at != Some(best.result.rank().0)
            {
                fusions_checked_at = Some(best.result.rank().0);
                best = self.descend(best, &[Choice::Fusions], depth);
                stale_count = 0;
            }
            stale_count += 1;
            for plan in self.list_alternatives(&best.plan, choice, depth) {
                if self.should_stop(&best) {
                    return best;
                }
                let attempt = self.evaluate(plan);
                if attempt.result.is_better_than(&best.result) {
                    (best, stale_count) = (attempt, 1);
                }
            }
            if stale_count == choices.len() {
                break;
            }
        }
        best
    }

    /// Two wrong choices can compensate for each other, so this takes a worse option of one and re-optimizes the rest.
    fn escape_local_minimum(&mut self, best: &Attempt, choices: &[Choice], depth: SearchDepth) -> Option<Attempt> {
        let (probe, distance) = best.result.rank();
        let mut starts: Vec<(Choice, Vec<Attempt>)> = Vec::new();
        for &choice in choices {
            let mut neighbors = Vec::new();
            for plan in self.list_alternatives(&best.plan, choice, depth) {
                if self.should_stop(best) {
                    return None;
                }
                neighbors.push(self.evaluate(plan));
            }
            neighbors.retain(|attempt| attempt.result.rank().0 == probe && attempt.result.rank().1 != distance);
            // The simplest option is always kept.
            if let Some((_, rest)) = neighbors.split_first_mut() {
                rest.sort_by(|a, b| a.result.rank().1.total_cmp(&b.result.rank().1));
                neighbors.dedup_by_key(|attempt| attempt.result.rank());
                neighbors.truncate(1 + MAX_RESTARTS_PER_CHOICE);
                starts.push((choice, neighbors));
            }
        }
        let involved: Vec<Choice> = starts.iter().map(|(choice, _)| *choice).collect();
        // One choice can also mask another: with parallel branches, the attention scale does not affect the next block.
        let subsets = [&involved[..], choices];
        for (adjusting, round, (choice, neighbors)) in iproduct!(subsets, 0..=MAX_RESTARTS_PER_CHOICE, &starts) {
            let Some(start) = neighbors.get(round) else { continue };
            let others: Vec<Choice> = adjusting.iter().copied().filter(|other| other != choice).collect();
            let found = self.descend(start.clone(), &others, SearchDepth::SingleKey);
            if found.result.is_better_than(&best.result) {
                return Some(found);
            }
        }
        None
    }
}
