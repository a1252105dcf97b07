//! Generalizes a plan to one more proxy model, while keeping it exact on those already matched.

use serde_json::{Value, json};

use super::choices::{Choice, SearchDepth};
use super::evaluator::MatchResult;
use super::greedy::GreedySearch;
use super::pins::iterate_ancestors;
use super::plan::{Edit, LIST_DEFAULT_PREFIX, Plan, set};
use super::rules::{self, build_conditional, key, to_case_label};
use super::target::{SearchTarget, deduplicate};

/// Maximum number of alternative fixes for one proxy model that are tried on the others.
const MAX_FIXES: usize = 8;
/// Evaluations allowed for a fix that spans several choices. An unsupported key uses all of them.
const EVALUATION_BUDGET: usize = 600;
/// The budget if the key changes the tensor layout, which enlarges the search space.
const LAYOUT_CHANGE_EVALUATION_BUDGET: usize = 8_000;

impl GreedySearch<'_, '_> {
    /// A plan that is exact on this proxy model and on all trials in `matched`.
    pub(super) fn generalize(&mut self, plan: &Plan, matched: &[usize]) -> Option<Plan> {
        let has_no_option = |choice: Choice| choice.list_options(self.target, plan, SearchDepth::SingleKey).is_empty();
        if Choice::list_structural().into_iter().any(has_no_option) {
            return None;
        }
        let fixes = self.find_single_choice_fixes(plan);
        if let Some(general) = self.reconcile(plan, &fixes, matched) {
            return Some(general);
        }
        let layouts: Vec<usize> =
            iterate_ancestors(self.evaluator.trials, self.trial).take(2).map(|trial| trial.layout).collect();
        let budget =
            if layouts.first() == layouts.last() { EVALUATION_BUDGET } else { LAYOUT_CHANGE_EVALUATION_BUDGET };
        let solved = self.solve(plan, budget);
        let fix = (solved.result == MatchResult::Exact).then(|| self.minimize_edit(plan, solved.plan))?;
        // Among keys of equal value, the fix may use one that another proxy model rules out.
        let changed = plan.diff(&fix);
        let mut edits = list_all_options(self.target, &fix, SearchDepth::SingleKey);
        edits.retain(|edit| edit.iter().any(|(slot, _)| changed.iter().any(|(other, _)| slot == other)));
        let alternatives = edits.iter().map(|edit| fix.with(edit));
        let mut fixes = vec![fix.clone()];
        fixes.extend(alternatives.filter(|alternative| self.is_exact(alternative)));
        self.reconcile(plan, &deduplicate(fixes), matched)
    }

    /// Single-choice edits that make this proxy model exact. Edits that read its changed keys come first.
    fn find_single_choice_fixes(&mut self, plan: &Plan) -> Vec<Plan> {
        let target = self.target;
        let reads_changed_key = |edit: &Edit| {
            let reads = |rule| rules::collect_key_paths(rule).iter().any(|path| target.is_changed_key(path));
            edit.iter().any(|(slot, rule)| reads(rule) || slot.starts_with(LIST_DEFAULT_PREFIX))
        };
        let single_key = list_all_options(target, plan, SearchDepth::SingleKey);
        let (targeted, others): (Vec<Edit>, Vec<Edit>) = single_key.into_iter().partition(reads_changed_key);
        let mut two_key = list_all_options(target, plan, SearchDepth::TwoKeys);
        two_key.retain(|edit| reads_changed_key(edit) && !targeted.contains(edit));
        let mut fixes = Vec::new();
        for edits in [targeted, others, two_key] {
            for edited in edits.iter().map(|edit| plan.with(edit)).filter(|edited| edited != plan) {
                if fixes.len() < MAX_FIXES && !self.stop.is_stopped() && self.is_exact(&edited) {
                    fixes.push(self.minimize_edit(plan, edited));
                }
            }
            if !fixes.is_empty() {
                break;
            }
        }
        deduplicate(fixes)
    }

    /// One of `fixes` if it also matches the other proxy models, or else a conditional form of one.
    fn reconcile(&mut self, plan: &Plan, fixes: &[Plan], matched: &[usize]) -> Option<Plan> {
        let mut candidates = fixes.to_vec();
        let mut add_candidates = |join: &dyn Fn(&str, &Value, &Value) -> Option<Value>| {
            for fix in fixes {
                let joined = |(slot, new): (String, Value)| {
                    // An option of a previously absent module had no effect, so it needs no condition.
                    let is_free = slot.ends_with(".parts") || !plan.has_owner(&slot) && !enables_module(&slot);
                    let rule = if is_free { new } else { join(&slot, plan.get(&slot), &new)? };
                    Some(set(&slot, rule))
                };
                let edit: Option<Edit> = plan.diff(fix).into_iter().map(joined).collect();
                candidates.extend(edit.map(|edit| plan.with(&edit)));
            }
        };
        // Different keys may each remove a block from different layers.
        add_candidates(&|slot, old, new| {
            Some(if slot.ends_with(".when") { json!({"all": [old, new]}) } else { new.clone() })
        });
        let mut together = Vec::new();
        for path in self.distinguishing_keys() {
            let (value, rule) = (self.target.get_value(&path), key(&path));
            match value {
                Value::String(_) => add_candidates(&|_, old, new| self.build_string_exception(&path, old, new)),
                Value::Array(_) | Value::Object(_) => {}
                _ if value.is_null() || value == false || value.as_f64() == Some(0.0) => {
                    add_candidates(&|_, old, new| Some(build_conditional(&rule, old, new)));
                    together.extend(self.target.is_scalar(&path).then(|| json!({"not": rule})));
                }
                _ => {
                    add_candidates(&|_, old, new| Some(build_conditional(&rule, new, old)));
                    together.push(rule);
                }
            }
        }
        if together.len() > 1 {
            add_candidates(&|_, old, new| Some(build_conditional(&json!({"all": together}), new, old)));
        }
        let trials = [&[self.trial], matched].concat();
        deduplicate(candidates).into_iter().find(|candidate| self.evaluator.matches_all(candidate, &trials))
    }

    /// The keys in which this proxy model differs from the first, the latest change first.
    fn distinguishing_keys(&self) -> Vec<String> {
        let dataset = self.target.context.problem.dataset;
        let keys = iterate_ancestors(self.evaluator.trials, self.trial).flat_map(|trial| trial.keys);
        keys.filter(|key| dataset.affects_output(rules::get_root_key(key))).cloned().collect()
    }

    /// Builds a rule that uses the key's string value, except for one value: this proxy model's, or the first's.
    fn build_string_exception(&self, path: &str, old: &Value, new: &Value) -> Option<Value> {
        let rule = key(path);
        let (string, meaning) = match (*old == rule, *new == rule) {
            (true, false) => (self.target.get_value(path), new),
            (false, true) => (self.evaluator.configs[0].get(path)?, old),
            _ => return None,
        };
        Some(json!({"match": rule, "cases": {to_case_label(string): meaning}, "else": rule}))
    }
}

fn list_all_options(target: &SearchTarget<'_>, plan: &Plan, depth: SearchDepth) -> Vec<Edit> {
    Choice::all().into_iter().flat_map(|choice| choice.list_options(target, plan, depth)).collect()
}

/// Whether setting `slot` enables a module or block.
fn enables_module(slot: &str) -> bool {
    [".name", ".pairing", ".waves.theta"].iter().any(|ending| slot.ends_with(ending))
}
