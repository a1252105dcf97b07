//! Proposes draft tokens with a small model that has its own KV cache. It prefills a sequence lazily, when draft tokens
//! are requested, so it costs nothing while it is unprofitable.

use std::collections::HashMap;
use std::time::Instant;

use metainfer_compute::{ComputeError, KvCacheShape, RowSampling, Segment};

use super::cost_model::SpeculationCostModel;
use super::{AcceptanceRate, DecodeSequence};
use crate::kv_cache::block_manager::{BlockManager, BlockTable};
use crate::model_runner::ModelRunner;
use crate::sampler::argmax;
use crate::scheduler::SequenceId;

const INITIAL_ACCEPTANCE_RATE: f64 = 0.7;
/// When it catches up, its predictions for at most this many of the latest tokens update the acceptance rate.
const MAX_SCORED_TOKENS: usize = 8;
/// Steps without draft tokens before the draft model is probed again. The interval doubles with each probe.
const INITIAL_PROBE_INTERVAL: usize = 16;
/// The fraction of a step's time that prefill may add. A request that finishes first gains nothing from it.
const MAX_PREFILL_OVERHEAD: f64 = 0.25;
/// A shorter prefill chunk would be dominated by reading the weights.
const MIN_PREFILL_CHUNK: usize = 32;
/// The fraction of a request's time that prefill for a probe may add.
const MAX_PROBE_OVERHEAD: f64 = 0.03;

#[derive(Clone, Copy, Debug)]
pub(crate) struct DraftModelLimits {
    /// With recurrent state it has two slots for each of `max_sequences`.
    pub cache: KvCacheShape,
    pub max_cached_blocks: usize,
    /// The maximum number of sequences that it drafts for at once.
    pub max_sequences: usize,
    pub max_seq: usize,
    pub max_batched_tokens: usize,
    pub prefix_reuse: bool,
    /// The two models may pad their vocabularies differently. Ids below this are in both.
    pub vocabulary: usize,
}

/// The draft model's state for one sequence.
struct DraftSequence {
    /// Its slot of recurrent state. Draft tokens run on a copy in `slot + 1`.
    slot: u32,
    block_table: BlockTable,
    /// Tokens of the sequence that are in the draft model's KV cache.
    computed_count: usize,
    /// Its prediction for the token after those.
    predicted_token: Option<u32>,
    /// The position of the first token that the target model generated.
    completion_start: usize,
    acceptance_rate: AcceptanceRate,
    idle_step_count: usize,
    probe_interval: usize,
}

/// The tokens of one sequence in a forward pass of the draft model.
struct DraftSegment {
    sequence_index: usize,
    tokens: Vec<u32>,
    start: usize,
    logit_count: usize,
    slot: u32,
}

pub(crate) struct DraftModelProposer<M> {
    model: M,
    limits: DraftModelLimits,
    block_manager: BlockManager,
    free_slots: Vec<u32>,
    /// `None` for a sequence that did not fit the KV cache.
    drafts: HashMap<SequenceId, Option<DraftSequence>>,
    /// Over all sequences. It initializes the rate of a new one.
    acceptance_rate: AcceptanceRate,
}

impl<M: ModelRunner> DraftModelProposer<M> {
    pub fn new(model: M, limits: DraftModelLimits) -> Self {
        let free_slots = (0..limits.max_sequences as u32).rev().map(|draft| 2 * draft).collect();
        let block_manager = BlockManager::new(limits.cache, limits.max_cached_blocks);
        let acceptance_rate = AcceptanceRate::new(INITIAL_ACCEPTANCE_RATE);
        Self { model, limits, block_manager, free_slots, drafts: HashMap::new(), acceptance_rate }
    }

    /// The acceptance rate of its draft tokens for `sequence`, or `None` if it cannot draft for it.
    pub(super) fn get_acceptance_rate(&mut self, sequence: &DecodeSequence<'_>) -> Option<f64> {
        if sequence.tokens.len() + sequence.max_draft_count > self.limits.max_seq {
            self.disable_sequence(sequence.id);
        } else if sequence.max_draft_count > 0 && !self.drafts.contains_key(&sequence.id) {
            let draft = DraftSequence {
                slot: self.free_slots.pop()?,
                block_table: BlockTable::default(),
                computed_count: 0,
                predicted_token: None,
                completion_start: sequence.tokens.len(),
                acceptance_rate: AcceptanceRate::new(self.acceptance_rate.probability),
                idle_step_count: 0,
                probe_interval: INITIAL_PROBE_INTERVAL,
            };
            self.drafts.insert(sequence.id, Some(draft));
        }
        Some(self.drafts.get(&sequence.id)?.as_ref()?.acceptance_rate.probability)
    }

    /// Counts a step without draft tokens. Only a probe can detect that the acceptance rate or the costs have changed.
    pub(super) fn should_probe(&mut self, id: SequenceId, cost_model: &SpeculationCostModel) -> bool {
        let Some(Some(draft)) = self.drafts.get_mut(&id) else { return false };
        draft.idle_step_count += 1;
        let prefill_cost =
            draft.completion_start.saturating_sub(draft.computed_count) as f64 * cost_model.get_draft_token_cost();
        draft.idle_step_count > draft.probe_interval
            && draft.idle_step_count as f64 * MAX_PROBE_OVERHEAD >= prefill_cost
    }

    pub(super) fn remove_sequence(&mut self, id: SequenceId) {
        if let Some(Some(mut draft)) = self.drafts.remove(&id) {
            self.block_manager.release(&mut draft.block_table);
            self.free_slots.push(draft.slot);
        }
    }

    fn disable_sequence(&mut self, id: SequenceId) {
        self.remove_sequence(id);
        self.drafts.insert(id, None);
    }

    /// Proposes up to `draft_counts` tokens for each of `sequences`, and none for one that is not fully prefilled.
    pub(super) fn propose(
        &mut self,
        sequences: &[DecodeSequence<'_>],
        draft_counts: &[usize],
        cost_model: &mut SpeculationCostModel,
    ) -> Result<Vec<Vec<u32>>, ComputeError> {
        let mut draft_tokens = vec![Vec::new(); sequences.len()];
        let mut inputs = self.schedule_prefill(sequences, draft_counts, cost_model);
        for (input, predictions) in inputs.iter().zip(self.run(sequences, &inputs, cost_model)?) {
            let first_token = self.commit_prefill(&sequences[input.sequence_index], input, &predictions);
            draft_tokens[input.sequence_index].extend(first_token);
        }
        for depth in 1.. {
            inputs.retain(|input| {
                draft_tokens[input.sequence_index].len() == depth && depth < draft_counts[input.sequence_index]
            });
            if inputs.is_empty() {
                break;
            }
            for input in &mut inputs {
                if depth == 1 {
                    self.model.copy_state(input.slot, input.slot + 1)?;
                    input.slot += 1;
                }
                input.start += input.tokens.len();
                (input.tokens, input.logit_count) = (vec![draft_tokens[input.sequence_index][depth - 1]], 1);
            }
            for (input, predictions) in inputs.iter().zip(self.run(sequences, &inputs, cost_model)?) {
                draft_tokens[input.sequence_index].extend(predictions.into_iter().flatten());
            }
        }
        Ok(draft_tokens)
    }

    /// Schedules one step's budget of uncomputed tokens, and allocates blocks for them and for the draft tokens.
    fn schedule_prefill(
        &mut self,
        sequences: &[DecodeSequence<'_>],
        draft_counts: &[usize],
        cost_model: &SpeculationCostModel,
    ) -> Vec<DraftSegment> {
        let (mut inputs, mut budget, uses_prefix_cache) =
            (Vec::new(), self.limits.max_batched_tokens, self.uses_prefix_cache());
        let mut prefill_budget =
            MIN_PREFILL_CHUNK.max((MAX_PREFILL_OVERHEAD / cost_model.get_draft_token_cost()) as usize);
        let max_token_id = self.limits.vocabulary as u32 - 1;
        for (index, DecodeSequence { id, tokens, .. }) in
            sequences.iter().enumerate().filter(|&(index, _)| draft_counts[index] > 0)
        {
            let Some(Some(draft)) = self.drafts.get_mut(id) else { continue };
            if draft.computed_count == 0 && uses_prefix_cache {
                draft.computed_count =
                    self.block_manager.match_prefix(&mut draft.block_table, &tokens[..tokens.len() - 1]);
            }
            let start = draft.computed_count;
            let remaining_prompt_count = draft.completion_start.saturating_sub(start);
            let chunk_size = if remaining_prompt_count > prefill_budget { budget.min(prefill_budget) } else { budget };
            let end = tokens.len().min(start + chunk_size);
            if !self.block_manager.allocate_blocks(&mut draft.block_table, tokens.len() + draft_counts[index] - 1) {
                self.disable_sequence(*id);
            } else if end > start {
                budget -= end - start;
                prefill_budget -= remaining_prompt_count.min(end - start);
                let logit_count = end.saturating_sub(start.max(draft.completion_start - 1)).min(MAX_SCORED_TOKENS);
                let tokens = tokens[start..end].iter().map(|&token| token.min(max_token_id)).collect();
                inputs.push(DraftSegment { sequence_index: index, tokens, start, logit_count, slot: draft.slot });
            }
        }
        inputs
    }

    /// Cached blocks are useless without a snapshot of the recurrent state, and the draft model takes none.
    fn uses_prefix_cache(&self) -> bool {
        self.limits.prefix_reuse && self.limits.cache.state_slot_count == 0
    }

    /// Records that `input` has run and gave `predictions`. Returns the first draft token if the prefill is complete.
    fn commit_prefill(
        &mut self,
        sequence: &DecodeSequence<'_>,
        input: &DraftSegment,
        predictions: &[Option<u32>],
    ) -> Option<u32> {
        let uses_prefix_cache = self.uses_prefix_cache();
        let draft = self.drafts.get_mut(&sequence.id)?.as_mut()?;
        draft.computed_count = input.start + input.tokens.len();
        if uses_prefix_cache {
            self.block_manager.cache_full_blocks(&mut draft.block_table, &sequence.tokens[..draft.computed_count]);
        }
        let previous_prediction = std::mem::replace(&mut draft.predicted_token, predictions.last().copied().flatten());
        // The last prediction is for a token that is not computed yet, and is scored next time.
        let scored =
            predictions.iter().rev().skip(1).copied().zip(sequence.tokens[..draft.computed_count].iter().rev());
        for (prediction, &token) in
            previous_prediction.map(|id| (Some(id), &sequence.tokens[input.start])).into_iter().chain(scored)
        {
            draft.acceptance_rate.record(prediction == Some(token));
            self.acceptance_rate.record(prediction == Some(token));
        }
        if draft.computed_count < sequence.tokens.len() {
            return None;
        }
        if std::mem::take(&mut draft.idle_step_count) > draft.probe_interval {
            draft.probe_interval *= 2;
        }
        draft.predicted_token
    }

    /// For each of `inputs`, the greedy prediction after each of its last `logit_count` tokens.
    fn run(
        &mut self,
        sequences: &[DecodeSequence<'_>],
        inputs: &[DraftSegment],
        cost_model: &mut SpeculationCostModel,
    ) -> Result<Vec<Vec<Option<u32>>>, ComputeError> {
        let mut predictions = vec![Vec::new(); inputs.len()];
        if inputs.is_empty() {
            return Ok(predictions);
        }
        let get_block_ids = |input: &DraftSegment| {
            self.drafts[&sequences[input.sequence_index].id].as_ref().map_or(&[][..], |draft| draft.block_table.ids())
        };
        let segments = inputs.iter().map(|input| Segment {
            tokens: &input.tokens,
            start_position: input.start,
            block_table: get_block_ids(input),
            logit_count: input.logit_count,
            state_slot: input.slot,
            prompt_length: 0,
        });
        let segments: Vec<_> = segments.collect();
        let (vocabulary, start_time) = (self.limits.vocabulary, Instant::now());
        if let Some(device) = self.model.get_device_sampler() {
            device.submit(&segments, &vec![RowSampling::GREEDY; inputs.iter().map(|input| input.logit_count).sum()])?;
            device.collect(&mut |row| {
                predictions[row.segment].push(row.token.filter(|&id| (id as usize) < vocabulary))
            })?;
        } else {
            self.model
                .run(&segments, &mut |logits| predictions[logits.segment].push(argmax(&logits.values[..vocabulary])))?;
        }
        // A prefill happens once, so its time is not representative of a draft pass.
        if inputs.iter().all(|input| input.tokens.len() <= MAX_SCORED_TOKENS) {
            cost_model.observe_draft_pass(start_time.elapsed().as_secs_f64());
        }
        Ok(predictions)
    }
}
