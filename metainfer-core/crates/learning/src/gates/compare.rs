//! Compares a candidate's log-probabilities with the reference's under teacher forcing, and accumulates the errors.

use super::report::{CheckFailure, CheckResult, WRONG_TOKEN_COUNT};
use super::tolerance::Tolerance;
use crate::reference::cases::{Case, Step, TOP_LOGPROBS};
use crate::reference::client::Client;
use crate::reference::target::ModelUnderTest;

const PROMPT_EXCERPT_TOKENS: usize = 12;

pub(super) struct LogprobChecker<'a> {
    pub(super) client: &'a Client,
    pub(super) tolerance: Tolerance,
    /// Used to decode tokens. `None` for a proxy model.
    pub(super) target: Option<&'a ModelUnderTest>,
    /// The candidate has no log-probabilities for a token that is part of a character.
    pub(super) merges_characters: bool,
}

/// Log-probability errors accumulated over decode steps.
#[derive(Clone, Debug, Default)]
pub(super) struct ErrorStats {
    steps: usize,
    ties: usize,
    logprob_count: usize,
    total_error: f32,
    /// Sum of the candidate's excess negative log-likelihood on the reference's tokens.
    total_loss: f32,
    worst_error: f32,
    /// Human-readable location of `worst_error`.
    worst_location: String,
}

impl ErrorStats {
    pub(super) fn merge(&mut self, other: Self) {
        self.steps += other.steps;
        self.ties += other.ties;
        self.logprob_count += other.logprob_count;
        self.total_error += other.total_error;
        self.total_loss += other.total_loss;
        if other.worst_error > self.worst_error {
            (self.worst_error, self.worst_location) = (other.worst_error, other.worst_location);
        }
    }

    pub(super) fn check_tolerance(self, tolerance: Tolerance, min_steps: usize) -> CheckResult {
        let Self { steps, ties, worst_error, worst_location, .. } = self;
        if steps < min_steps {
            let summary = format!("only {steps} steps could be compared, and {min_steps} are needed");
            return Err(CheckFailure::from_summary(summary));
        }
        let comparison = format!("{steps} steps, {ties} near ties");
        let budget = match tolerance {
            Tolerance::Exact(limit) => {
                return Ok(format!("{comparison}, worst error {worst_error:.6} (limit {limit})"));
            }
            Tolerance::ErrorBudget(budget) => budget,
        };
        let (mean, perplexity) = (self.total_error / self.logprob_count as f32, (self.total_loss / steps as f32).exp());
        let metrics = format!(
            "mean error {mean:.4} (limit {}), perplexity {perplexity:.3} times the reference's (limit {})",
            budget.mean_error, budget.perplexity
        );
        if mean <= budget.mean_error && perplexity.max(perplexity.recip()) <= budget.perplexity {
            Ok(format!("{comparison}, {metrics}"))
        } else {
            Err(CheckFailure::new(format!("over budget: {metrics}"), format!("worst at {worst_location}")))
        }
    }
}

impl LogprobChecker<'_> {
    /// Compares every step of `case`. After a near tie, resumes with a new request from the reference's tokens.
    pub(super) fn check_case(&self, case_index: usize, case: &Case) -> Result<ErrorStats, CheckFailure> {
        self.check_steps(case_index, case).map_err(|failure| failure.with_context(format_args!("on {}", case.kind)))
    }

    fn check_steps(&self, case_index: usize, case: &Case) -> Result<ErrorStats, CheckFailure> {
        let (mut stats, mut next) = (ErrorStats::default(), 0);
        while next < case.steps.len() {
            let expected_count = case.steps[next..].iter().take_while(|step| self.can_report(step[0].0)).count();
            if expected_count == 0 {
                next += 1;
                continue;
            }
            let actual = self.client.generate_greedy(&case.build_context(next), expected_count)?.steps;
            if actual.len() != expected_count && !(self.merges_characters && actual.len() < expected_count) {
                let location = self.describe_location(case_index, case, next);
                let detail = format!("{location}: got {} tokens, expected {expected_count}", actual.len());
                return Err(CheckFailure::new(WRONG_TOKEN_COUNT, detail));
            }
            if actual.len() < expected_count && expected_count > 1 {
                // The candidate diverged on a partial character, and the response does not show at which step.
                stats.merge(self.check_steps_one_by_one(case_index, case, next)?);
                return Ok(stats);
            }
            next += usize::from(actual.is_empty());
            for step in &actual {
                let comparison =
                    self.compare_step(&case.steps[next], step, || self.describe_location(case_index, case, next))?;
                let has_diverged = comparison.ties > 0;
                stats.merge(comparison);
                next += 1;
                if has_diverged {
                    break;
                }
            }
        }
        Ok(stats)
    }

    fn check_steps_one_by_one(&self, case_index: usize, case: &Case, first: usize) -> Result<ErrorStats, CheckFailure> {
        let mut stats = ErrorStats::default();
        for (index, expected) in case.steps.iter().enumerate().skip(first) {
            if self.can_report(expected[0].0)
                && let Some(actual) = self.client.generate_greedy(&case.build_context(index), 1)?.steps.first()
            {
                stats.merge(self.compare_step(expected, actual, || self.describe_location(case_index, case, index))?);
            }
        }
        Ok(stats)
    }

    /// A server that merges characters also treats `ignore_eos` as a ban on end tokens, and it identifies some special
    /// tokens as end tokens by name.
    fn can_report(&self, token: u32) -> bool {
        let Some(target) = self.target.filter(|_| self.merges_characters) else { return true };
        let is_text = |text: &str| text.is_empty() || !target.tokenizer.stream(&[token]).push(token).is_empty();
        !target.end_tokens.contains(&token) && str::from_utf8(&target.tokenizer.token_bytes(token)).is_ok_and(is_text)
    }

    fn compare_step(
        &self,
        expected: &Step,
        actual: &Step,
        describe_location: impl Fn() -> String,
    ) -> Result<ErrorStats, CheckFailure> {
        let ((best, best_logprob), (chosen, chosen_logprob)) = (expected[0], actual[0]);
        let fail = |summary: &str, detail: String| {
            Err(CheckFailure::new(summary, format!("{}: {detail}", describe_location())))
        };
        if actual.len() < expected.len().min(TOP_LOGPROBS) {
            let detail = format!("got {} top logprobs, expected {TOP_LOGPROBS}", actual.len());
            return fail("alternatives are missing", detail);
        }
        let total: f32 = actual.iter().map(|(_, logprob)| logprob.exp()).sum();
        if total > 1.05 {
            let detail = format!("the probabilities of {actual:?} sum to {total}");
            return fail("the probabilities add up to more than 1", detail);
        }
        let is_outscored = |&(token, logprob): &(u32, f32)| logprob > chosen_logprob + 1e-4 && self.can_report(token);
        if actual.iter().any(is_outscored) {
            let detail = format!("the chosen token is the first of {actual:?}");
            return fail("the chosen token is not the likeliest", detail);
        }
        if best_logprob - get_logprob_upper_bound(expected, chosen) > self.tolerance.get_tie_margin() {
            let (best, chosen) = (self.describe_token(best), self.describe_token(chosen));
            let detail = format!("expected {best} at {best_logprob:.4}, got {chosen} at {chosen_logprob:.4}");
            return fail("a token differs", detail);
        }

        let mut stats = ErrorStats { steps: 1, ties: usize::from(chosen != best), ..ErrorStats::default() };
        stats.total_loss = best_logprob - get_logprob_upper_bound(actual, best);
        let only_in_actual = actual.iter().filter(|(token, _)| find_logprob(expected, *token).is_none());
        let mut worst = best;
        for &(token, _) in expected.iter().chain(only_in_actual) {
            let error = compute_error(expected, actual, token);
            stats.logprob_count += 1;
            stats.total_error += error;
            if error > stats.worst_error {
                (stats.worst_error, worst) = (error, token);
            }
        }
        let format_logprob = |step| match find_logprob(step, worst) {
            Some(logprob) => format!("{logprob:.5}"),
            None => format!("at most {:.5}", get_logprob_upper_bound(step, worst)),
        };
        let token = self.describe_token(worst);
        let detail = format!("{token} should have {}, and has {}", format_logprob(expected), format_logprob(actual));
        if let Tolerance::Exact(limit) = self.tolerance
            && stats.worst_error > limit
        {
            return fail("log-probabilities differ", format!("{detail}; the limit is {limit}"));
        }
        stats.worst_location = format!("{}: {detail}", describe_location());
        Ok(stats)
    }

    fn describe_location(&self, case_index: usize, case: &Case, step: usize) -> String {
        let end = &case.prompt[case.prompt.len().saturating_sub(PROMPT_EXCERPT_TOKENS)..];
        let text = self.target.and_then(|target| target.tokenizer.decode(end).ok());
        let end = text.map_or_else(|| format!("{end:?}"), |text| format!("{text:?}"));
        format!("case {} ({} tokens, ending {end}), completion token {}", case_index + 1, case.prompt.len(), step + 1)
    }

    fn describe_token(&self, token: u32) -> String {
        let Some(target) = self.target else { return format!("token {token}") };
        format!("token {token} {:?}", String::from_utf8_lossy(&target.tokenizer.token_bytes(token)))
    }
}

fn find_logprob(step: &Step, token: u32) -> Option<f32> {
    step.iter().find(|&&(id, _)| id == token).map(|&(_, logprob)| logprob)
}

/// An unlisted token is at most as likely as the last listed one.
fn get_logprob_upper_bound(step: &Step, token: u32) -> f32 {
    find_logprob(step, token).unwrap_or_else(|| step.iter().map(|&(_, logprob)| logprob).fold(0.0, f32::min))
}

/// Lower bound on the log-probability error of a `token` that at least one of the steps lists.
fn compute_error(expected: &Step, actual: &Step, token: u32) -> f32 {
    let excess = get_logprob_upper_bound(actual, token) - get_logprob_upper_bound(expected, token);
    match (find_logprob(expected, token), find_logprob(actual, token)) {
        (Some(_), Some(_)) => excess.abs(),
        (Some(_), None) => (-excess).max(0.0),
        (None, _) => excess.max(0.0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unlisted_token_error_is_bounded_by_last_listed_logprob() {
        let (expected, actual) = (vec![(1, -1.0), (2, -2.0), (3, -3.0)], vec![(1, -1.25), (4, -2.5), (3, -2.75)]);
        assert_eq!([1, 2, 3, 4].map(|token| compute_error(&expected, &actual, token)), [0.25, 0.75, 0.25, 0.5]);
        let last_token_swapped = vec![(1, -1.0), (2, -2.0), (9, -3.0)];
        assert_eq!([3, 9].map(|token| compute_error(&expected, &last_token_swapped, token)), [0.0, 0.0]);
    }
}
