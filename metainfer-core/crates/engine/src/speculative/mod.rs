//! Speculative decoding: proposes draft tokens, so that one step can yield several tokens. The target model still
//! samples every token, and a draft token is accepted only if it equals that sample, so the output is unchanged.

mod cost_model;
mod draft_model;
mod ngram;

use std::collections::HashMap;
use std::time::Duration;

use self::cost_model::{Proposal, SpeculationCostModel};
pub(crate) use self::draft_model::{DraftModelLimits, DraftModelProposer};
use self::ngram::NgramProposer;
use crate::error::catch_failure;
use crate::model_runner::ModelRunner;
use crate::scheduler::SequenceId;

/// The maximum value of the `speculate` option.
#[doc(hidden)]
pub const MAX_DRAFT_TOKENS: usize = 64;

/// The most tokens that a sequence with recurrent state runs again after a rejected draft token.
pub(crate) fn count_max_replayed_tokens(max_draft_tokens: usize) -> usize {
    2 * max_draft_tokens
}

/// A sequence in a decode-only step.
#[derive(Clone, Copy)]
pub(crate) struct DecodeSequence<'a> {
    pub id: SequenceId,
    /// The prompt and the completion so far.
    pub tokens: &'a [u32],
    /// Its rows in the step, without draft tokens.
    pub row_count: usize,
    pub max_draft_count: usize,
    /// After a rejected draft token its recurrent state is rolled back, and the next step recomputes its rows.
    pub replays_on_rejection: bool,
}

/// A moving average of the acceptance rate of one kind of draft token.
#[derive(Clone, Copy, Debug)]
struct AcceptanceRate {
    probability: f64,
    /// The effective sample count of `probability`.
    weight: f64,
}

impl AcceptanceRate {
    const INITIAL_WEIGHT: f64 = 4.0;
    const MAX_WEIGHT: f64 = 32.0;

    fn new(probability: f64) -> Self {
        Self { probability, weight: Self::INITIAL_WEIGHT }
    }

    fn record(&mut self, is_accepted: bool) {
        self.weight = (self.weight + 1.0).min(Self::MAX_WEIGHT);
        self.probability += (f64::from(is_accepted) - self.probability) / self.weight;
    }
}

/// The draft tokens for a step, by sequence.
pub(crate) struct DraftPlan {
    /// From n-gram matches.
    ngram_tokens: Vec<Vec<u32>>,
    /// How many tokens the draft model is to propose instead.
    model_token_counts: Vec<usize>,
}

pub(crate) struct Speculator<M> {
    /// Per sequence and step.
    max_draft_tokens: usize,
    cost_model: SpeculationCostModel,
    ngram_proposers: HashMap<SequenceId, NgramProposer>,
    draft: Option<DraftModelProposer<M>>,
    is_proposing: bool,
    /// Keeps the default cost estimates, so that the draft tokens do not depend on the machine's load.
    #[cfg(test)]
    pub ignores_step_times: bool,
}

impl<M: ModelRunner> Speculator<M> {
    pub fn new(max_draft_tokens: usize, draft: Option<DraftModelProposer<M>>) -> Self {
        Self {
            max_draft_tokens,
            cost_model: SpeculationCostModel::default(),
            ngram_proposers: HashMap::new(),
            draft,
            is_proposing: false,
            #[cfg(test)]
            ignores_step_times: false,
        }
    }

    pub fn is_enabled(&self) -> bool {
        self.max_draft_tokens > 0
    }

    /// Whether the latest plan has draft tokens, or work for the draft model.
    pub fn is_proposing(&self) -> bool {
        self.is_proposing
    }

    /// The profitable draft tokens for each of `sequences`, at most `free_row_count` in total.
    pub fn propose(&mut self, sequences: &[DecodeSequence<'_>], free_row_count: usize) -> Vec<Vec<u32>> {
        let DraftPlan { ngram_tokens: mut draft_tokens, model_token_counts } =
            self.plan_drafts(sequences, free_row_count);
        let Some(draft) = &mut self.draft else { return draft_tokens };
        match catch_failure(|| draft.propose(sequences, &model_token_counts, &mut self.cost_model)) {
            Ok(drafted) => {
                for (index, drafted) in drafted.into_iter().enumerate().filter(|(_, tokens)| !tokens.is_empty()) {
                    draft_tokens[index] = drafted;
                }
            }
            Err(message) => {
                tracing::error!("disabling the draft model, which failed: {message}");
                self.draft = None;
            }
        }
        draft_tokens
    }

    /// Decides what [`Self::propose`] would return, without running the draft model.
    pub fn plan_drafts(&mut self, sequences: &[DecodeSequence<'_>], free_row_count: usize) -> DraftPlan {
        // Without `max_rows`, consecutive rejections would lengthen a replay without bound.
        let max_rows = count_max_replayed_tokens(self.max_draft_tokens) + 1;
        let limit_draft_count = |sequence: &DecodeSequence<'_>| {
            sequence.max_draft_count.min(self.max_draft_tokens).min(max_rows.saturating_sub(sequence.row_count))
        };
        let sequences: Vec<_> = sequences
            .iter()
            .map(|sequence| DecodeSequence { max_draft_count: limit_draft_count(sequence), ..*sequence })
            .collect();
        let row_count = sequences.iter().map(|sequence| sequence.row_count).sum();

        let (mut draft_tokens, mut proposals) = (Vec::new(), Vec::new());
        for sequence in &sequences {
            let proposer = self.ngram_proposers.entry(sequence.id).or_default();
            let (tokens, probabilities) = if sequence.max_draft_count > 0 {
                proposer.propose(sequence.tokens, sequence.max_draft_count)
            } else {
                <_>::default()
            };
            draft_tokens.push(tokens);
            proposals.push(Proposal {
                probabilities,
                replay_row_count: sequence.replays_on_rejection.then_some(sequence.row_count),
                uses_draft_model: false,
            });
        }
        let ngram_only = self.cost_model.plan(&proposals, row_count, free_row_count);
        let Some(draft) = &mut self.draft else {
            self.is_proposing = ngram_only.counts.iter().any(|&count| count > 0);
            let ngram_tokens = truncate_drafts(draft_tokens, &ngram_only.counts);
            return DraftPlan { ngram_tokens, model_token_counts: Vec::new() };
        };

        for (sequence, proposal) in sequences.iter().zip(&mut proposals) {
            let Some(rate) = draft.get_acceptance_rate(sequence) else { continue };
            if proposal.probabilities.first().is_none_or(|&ngram_probability| rate > ngram_probability) {
                (proposal.probabilities, proposal.uses_draft_model) = (vec![rate; sequence.max_draft_count], true);
            }
        }
        let mixed = self.cost_model.plan(&proposals, row_count, free_row_count);
        let is_mixed = mixed.throughput > ngram_only.throughput;
        let counts = if is_mixed { mixed.counts } else { ngram_only.counts };
        let mut model_token_counts = vec![0; sequences.len()];
        let mut free_row_count = free_row_count - counts.iter().sum::<usize>();
        for (index, sequence) in sequences.iter().enumerate() {
            if is_mixed && proposals[index].uses_draft_model && counts[index] > 0 {
                model_token_counts[index] = counts[index];
            } else if counts[index] == 0
                && sequence.max_draft_count > 0
                && free_row_count > 0
                && draft.should_probe(sequence.id, &self.cost_model)
            {
                model_token_counts[index] = 1;
                free_row_count -= 1;
            }
        }
        self.is_proposing = counts.iter().chain(&model_token_counts).any(|&count| count > 0);
        DraftPlan { ngram_tokens: truncate_drafts(draft_tokens, &counts), model_token_counts }
    }

    /// Updates the cost model with the `duration` of a decode-only step.
    pub fn record_step_time(&mut self, sequence_count: usize, row_count: usize, duration: Duration) {
        #[cfg(test)]
        if self.ignores_step_times {
            return;
        }
        self.cost_model.observe_step(sequence_count, row_count, duration.as_secs_f64());
    }

    /// Called after any other kind of step, since times cannot be compared across it.
    pub fn reset_step_time(&mut self) {
        self.cost_model.clear_last_step();
    }

    pub fn remove_sequence(&mut self, id: SequenceId) {
        self.ngram_proposers.remove(&id);
        if let Some(draft) = &mut self.draft {
            draft.remove_sequence(id);
        }
    }
}

fn truncate_drafts(mut draft_tokens: Vec<Vec<u32>>, counts: &[usize]) -> Vec<Vec<u32>> {
    draft_tokens.iter_mut().zip(counts).for_each(|(draft_tokens, &count)| draft_tokens.truncate(count));
    draft_tokens
}
