//! The speculation cost model: estimates the cost of draft tokens online from step times, and chooses how many to use.

/// Bounds on the cost of an extra row. At the upper bound, near-certain draft tokens are still profitable, so
/// estimation continues.
const ROW_COST_RANGE: (f64, f64) = (0.002, 0.8);
/// The maximum log-ratio by which one sample changes an estimate. It limits outliers from CPU contention and kernel
/// compilation.
const MAX_LOG_ERROR: f64 = 0.5;
const LEARNING_RATE: f64 = 0.2;
/// Limits the influence of two steps of nearly equal size, which carry little information.
const DAMPING: f64 = 0.05;
/// The minimum predicted speedup for using draft tokens, since probabilities and costs are only estimates.
const MIN_SPEEDUP: f64 = 1.05;

/// The candidate draft tokens for one sequence.
pub(super) struct Proposal {
    /// The acceptance probability of each, given that all before it are accepted.
    pub probabilities: Vec<f64>,
    /// The sequence's own rows, if a rejection means recomputing them.
    pub replay_row_count: Option<usize>,
    /// Each draft token needs a forward pass of the draft model, which all sequences share.
    pub uses_draft_model: bool,
}

pub(super) struct DraftAllocation {
    /// The number of draft tokens to use from each proposal.
    pub counts: Vec<usize>,
    /// The expected tokens per time of a one-row step.
    pub throughput: f64,
}

#[derive(Clone, Copy)]
struct StepTiming {
    sequence_count: usize,
    row_count: f64,
    seconds: f64,
}

/// Costs are relative to a one-row step.
pub(super) struct SpeculationCostModel {
    row_cost: f64,
    draft_pass_cost: f64,
    last: Option<StepTiming>,
}

impl Default for SpeculationCostModel {
    fn default() -> Self {
        Self { row_cost: 0.12, draft_pass_cost: 0.2, last: None }
    }
}

impl SpeculationCostModel {
    fn estimate_cost(&self, row_count: f64) -> f64 {
        1.0 + self.row_cost * (row_count - 1.0)
    }

    /// A step is compared only with its predecessor, which had the same context lengths and the same system load.
    pub fn observe_step(&mut self, sequence_count: usize, row_count: usize, seconds: f64) {
        let current =
            StepTiming { sequence_count, row_count: row_count as f64, seconds: seconds.max(f64::MIN_POSITIVE) };
        let Some(previous) = self.last.replace(current).filter(|previous| previous.sequence_count == sequence_count)
        else {
            return;
        };
        let (cost, previous_cost) = (self.estimate_cost(current.row_count), self.estimate_cost(previous.row_count));
        let log_error = (current.seconds.ln() - previous.seconds.ln() - (cost / previous_cost).ln())
            .clamp(-MAX_LOG_ERROR, MAX_LOG_ERROR);
        // The derivative of the predicted log-ratio with respect to the logarithm of `row_cost`.
        let gradient = 1.0 / previous_cost - 1.0 / cost;
        let change = LEARNING_RATE * log_error * gradient / (gradient * gradient + DAMPING);
        self.row_cost = (self.row_cost * change.exp()).clamp(ROW_COST_RANGE.0, ROW_COST_RANGE.1);
    }

    pub fn observe_draft_pass(&mut self, seconds: f64) {
        let Some(step) = self.last else { return };
        let log_error = (seconds * self.estimate_cost(step.row_count) / step.seconds / self.draft_pass_cost).ln();
        self.draft_pass_cost *= (LEARNING_RATE * log_error.clamp(-MAX_LOG_ERROR, MAX_LOG_ERROR)).exp();
    }

    /// The draft model's cost of prefilling one more token.
    pub fn get_draft_token_cost(&self) -> f64 {
        self.draft_pass_cost * self.row_cost
    }

    pub fn clear_last_step(&mut self) {
        self.last = None;
    }

    /// Greedily takes the most probable draft tokens, up to `free_row_count`, and stops at the highest throughput.
    /// There is one proposal per sequence, and the step has `row_count` rows without draft tokens.
    pub fn plan(&self, proposals: &[Proposal], row_count: usize, free_row_count: usize) -> DraftAllocation {
        struct DraftCandidate {
            proposal: usize,
            /// The probability that it and all before it are accepted.
            prefix_probability: f64,
            row_count: f64,
            draft_passes: usize,
        }
        let mut candidates = Vec::new();
        for (index, proposal) in proposals.iter().enumerate() {
            let mut prefix_probability = 1.0;
            for (depth, probability) in proposal.probabilities.iter().enumerate() {
                let replay_row_count = proposal
                    .replay_row_count
                    .map_or(0.0, |row_count| prefix_probability * (1.0 - probability) * (row_count + depth) as f64);
                prefix_probability *= probability;
                let draft_passes = if proposal.uses_draft_model { depth + 1 } else { 0 };
                let row_count = 1.0 + replay_row_count;
                candidates.push(DraftCandidate { proposal: index, prefix_probability, row_count, draft_passes });
            }
        }
        candidates.sort_by(|a, b| b.prefix_probability.total_cmp(&a.prefix_probability));

        let (mut tokens, mut row_count, mut draft_passes) = (proposals.len() as f64, row_count as f64, 0);
        let (mut best_count, mut throughput) = (0, MIN_SPEEDUP * tokens / self.estimate_cost(row_count));
        for (count, candidate) in (1..=free_row_count).zip(&candidates) {
            tokens += candidate.prefix_probability;
            row_count += candidate.row_count;
            draft_passes = candidate.draft_passes.max(draft_passes);
            let candidate_throughput =
                tokens / (self.estimate_cost(row_count) + self.draft_pass_cost * draft_passes as f64);
            if candidate_throughput > throughput {
                (best_count, throughput) = (count, candidate_throughput);
            }
        }
        let mut counts = vec![0; proposals.len()];
        for candidate in &candidates[..best_count] {
            counts[candidate.proposal] += 1;
        }
        DraftAllocation { counts, throughput }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_proposal(probability: f64) -> Proposal {
        Proposal { probabilities: vec![probability; 8], replay_row_count: None, uses_draft_model: false }
    }

    fn plan_single(cost_model: &SpeculationCostModel, proposal: Proposal) -> usize {
        cost_model.plan(&[proposal], 1, 100).counts[0]
    }

    /// Step times vary by a third, drift upward with the context length, and occasionally stall.
    fn train_cost_model(row_cost: f64) -> SpeculationCostModel {
        let (mut cost_model, mut random) = (SpeculationCostModel::default(), fastrand::Rng::with_seed(1));
        for step in 0..300 {
            let row_count = random.usize(1..=8);
            let noise = if step % 50 == 7 { 100.0 } else { 0.85 + 0.3 * random.f64() };
            let seconds = (1.0 + f64::from(step) / 100.0) * (1.0 + row_cost * (row_count - 1) as f64) * noise;
            cost_model.observe_step(1, row_count, seconds);
        }
        cost_model
    }

    #[test]
    fn row_cost_is_estimated_despite_noise_drift_and_stalls() {
        for row_cost in [0.04, 0.15, 0.5] {
            let estimate = train_cost_model(row_cost).row_cost;
            assert!((estimate / row_cost).ln().abs() < 0.6, "{estimate} for {row_cost}");
        }
    }

    #[test]
    fn draft_count_falls_with_lower_acceptance_and_higher_cost() {
        let counts = |cost_model: SpeculationCostModel| {
            [0.05, 0.5, 0.99].map(|probability| plan_single(&cost_model, create_proposal(probability)))
        };
        assert_eq!(counts(SpeculationCostModel::default()), [0, 2, 8]);
        assert!(matches!(counts(train_cost_model(1.0)), [0, 0, 1..8]));
    }

    #[test]
    fn full_batch_gets_no_marginal_draft_tokens() {
        let proposals: Vec<_> = (0..16).map(|_| create_proposal(0.5)).collect();
        assert_eq!(SpeculationCostModel::default().plan(&proposals, 16, 100).counts, [0; 16]);
    }

    #[test]
    fn free_rows_go_to_the_most_probable_draft_tokens() {
        let proposals = [0.6, 0.99].map(create_proposal);
        assert_eq!(SpeculationCostModel::default().plan(&proposals, 2, 5).counts, [0, 5]);
    }

    #[test]
    fn replay_cost_reduces_the_draft_count() {
        let count_draft_tokens = |replay_row_count| {
            plan_single(&SpeculationCostModel::default(), Proposal { replay_row_count, ..create_proposal(0.6) })
        };
        assert!(count_draft_tokens(Some(4)) < count_draft_tokens(None));
    }

    #[test]
    fn draft_model_as_slow_as_the_target_is_not_used() {
        let (mut cost_model, drafted) =
            (SpeculationCostModel::default(), || Proposal { uses_draft_model: true, ..create_proposal(0.9) });
        assert!(plan_single(&cost_model, drafted()) >= 4);
        cost_model.observe_step(1, 1, 0.01);
        (0..30).for_each(|_| cost_model.observe_draft_pass(0.01));
        assert_eq!(plan_single(&cost_model, drafted()), 0);
    }
}
