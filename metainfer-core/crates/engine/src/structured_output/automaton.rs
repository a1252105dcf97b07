//! Analyses of regular expressions under a budget, with derivre, the engine of llguidance's lexer.

use std::collections::HashSet;

use llguidance::derivre::raw::{DerivCache, ExprSet, RelevanceCache};
use llguidance::derivre::{AlphabetInfo, ExprRef, RegexAst, RegexBuilder};
use regex_syntax::hir::{Hir, HirKind};

use super::Budget;

const MAX_STATES: usize = 4096;
/// Well below the fuel of one decoding step, which repeats this search from other states.
const MAX_EMPTINESS_FUEL: u64 = 200_000;
const MAX_EXPLORATION_FUEL: u64 = 4_000_000;
const MAX_PERIOD: u64 = 10_000;
/// Parsing is not counted in derivre's fuel.
const FUEL_PER_BYTE: u64 = 4;

pub(super) struct Automaton {
    expressions: ExprSet,
    derivatives: DerivCache,
    start: ExprRef,
}

impl Automaton {
    pub fn new(regex: &RegexAst, budget: &mut Budget) -> Result<Self, String> {
        budget.charge_regex_fuel(count_bytes(regex) as u64 * FUEL_PER_BYTE)?;
        let mut builder = RegexBuilder::new();
        let start = builder.mk(regex).map_err(|error| error.to_string())?;
        budget.charge_regex_fuel(builder.exprset().cost())?;
        Ok(Self { expressions: builder.into_exprset(), derivatives: DerivCache::new(), start })
    }

    pub fn is_match(&mut self, text: &str, budget: &mut Budget) -> Result<bool, String> {
        let mut state = self.start;
        for byte in text.bytes() {
            let initial_cost = self.expressions.cost();
            state = self.derivatives.derivative(&mut self.expressions, state, byte);
            budget.charge_regex_fuel(1 + self.expressions.cost() - initial_cost)?;
            if state == ExprRef::NO_MATCH {
                break;
            }
        }
        Ok(self.expressions.is_nullable(state))
    }

    /// Whether no text matches.
    pub fn is_empty(&mut self, budget: &mut Budget) -> Result<bool, String> {
        let initial_cost = self.expressions.cost();
        let result = RelevanceCache::new().is_non_empty_limited(&mut self.expressions, self.start, MAX_EMPTINESS_FUEL);
        budget.charge_regex_fuel(self.expressions.cost() - initial_cost)?;
        result.map(|has_match| !has_match).map_err(|_| "the search for a matching text exceeds its limit".to_owned())
    }

    /// The lexer builds states during generation, so exponentially many would exhaust its limits part-way.
    pub fn check_state_count(self, budget: &mut Budget) -> Result<(), String> {
        let (alphabet, mut expressions, mut pending) = AlphabetInfo::from_exprset(self.expressions, &[self.start]);
        let (mut derivatives, mut visited) = (DerivCache::new(), HashSet::new());
        let mut byte_classes = HashSet::new();
        let representatives: Vec<_> = (0..=u8::MAX).filter(|&byte| byte_classes.insert(alphabet.map(byte))).collect();
        while let Some(state) = pending.pop() {
            for &byte in &representatives {
                let initial_cost = expressions.cost();
                let successor = derivatives.derivative(&mut expressions, state, byte);
                budget.charge_regex_fuel(expressions.cost() - initial_cost)?;
                pending.extend(visited.insert(successor).then_some(successor));
                if visited.len() > MAX_STATES || expressions.cost() > MAX_EXPLORATION_FUEL {
                    return Err(format!("the regex is too ambiguous for an automaton of {MAX_STATES} states"));
                }
            }
        }
        Ok(())
    }
}

/// Counters inside repetitions drift apart, so an intersection of them has the product of their states. The search for
/// a match would not visit those before generation does, as in `(?=(a{1009})*$)(a{1013})+$|b`.
/// Returns the most states that such counters have in `regex`.
pub(super) fn check_period(regex: &RegexAst) -> Result<u64, String> {
    if let RegexAst::Regex(source) = regex {
        return Ok(regex_syntax::parse(source).map_or(1, |hir| multiply_nested_counts(&hir, false)));
    }
    let periods = regex.get_args().iter().map(check_period).collect::<Result<Vec<_>, _>>()?;
    let max_period = periods.iter().copied().fold(1, u64::max);
    if !matches!(regex, RegexAst::And(_)) {
        return Ok(max_period);
    }
    let product = periods.into_iter().fold(1, u64::saturating_mul);
    if product > max_period.max(MAX_PERIOD) {
        return Err(format!("its nested repetitions together need more than {MAX_PERIOD} states"));
    }
    Ok(product)
}

fn multiply_nested_counts(hir: &Hir, is_nested: bool) -> u64 {
    let HirKind::Repetition(repetition) = hir.kind() else {
        return hir.kind().subs().iter().map(|part| multiply_nested_counts(part, is_nested)).fold(1, u64::max);
    };
    let count = if is_nested { repetition.max.unwrap_or(repetition.min).max(1) } else { 1 };
    multiply_nested_counts(&repetition.sub, is_nested || repetition.max != Some(1)).saturating_mul(count.into())
}

/// The approximate memory of `regex`.
pub(super) fn count_bytes(regex: &RegexAst) -> usize {
    match regex {
        RegexAst::Regex(text) | RegexAst::Literal(text) => text.len(),
        _ => size_of::<RegexAst>() + regex.get_args().iter().map(count_bytes).sum::<usize>(),
    }
}
