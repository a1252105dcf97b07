//! Runs a scheduled step on the model, and passes each output row to its request.
//!
//! A model that samples on its device runs asynchronously. While it runs a plain decode step, the next one is chained:
//! submitted with placeholders for the tokens that are still being sampled. The device executes steps and state copies
//! in order of submission, so the blocks and the slot of a sequence that ends meanwhile can be reassigned at once.

use std::time::Instant;

use metainfer_compute::{ComputeError, MAX_CHAINED_ROWS, RowSampling, Segment, pending_token};

use super::{Outcome, Requests, Worker};
use crate::Chunk;
use crate::model_runner::{DeviceSampler, ModelRunner};
use crate::output_processor::{RequestState, RowOutput};
use crate::scheduler::{ScheduledSlice, Scheduler};
use crate::speculative::DecodeSequence;

/// A step that is scheduled and not yet committed.
pub(super) struct Step {
    /// In order of `ScheduledSlice::segment_index`. Those of removed sequences are dropped.
    pub slices: Vec<ScheduledSlice>,
    /// The number of slices that it was scheduled with.
    segment_count: usize,
    /// Whether it was submitted before its predecessor was collected.
    is_chained: bool,
    /// Whether it may have draft tokens, so that its duration updates the speculation cost model.
    is_speculative: bool,
    /// When the model could start it.
    start_time: Instant,
}

impl Step {
    pub fn new(slices: Vec<ScheduledSlice>) -> Self {
        let segment_count = slices.len();
        Self { slices, segment_count, is_chained: false, is_speculative: false, start_time: Instant::now() }
    }
}

impl<M: ModelRunner> Worker<M> {
    /// Returns an outcome for each slice of `step`, and leaves any step that it chained in `self.chained_step`.
    pub(super) fn execute_step(&mut self, step: &mut Step) -> Result<Vec<Outcome>, ComputeError> {
        if !step.is_chained {
            step.is_speculative = self.add_draft_tokens(&mut step.slices);
            step.start_time = Instant::now();
            self.scheduler.copy_states(|copy| self.model.copy_state(copy.from, copy.to))?;
        }
        let mut outcomes = vec![Outcome::new(); step.slices.len()];
        let next_step = if self.model.get_device_sampler().is_some() { self.schedule_chained_step(step) } else { None };
        let Self { model, scheduler, requests, scratch, .. } = self;
        let list_segments = || step.slices.iter().map(|slice| scheduler.get_segment(slice)).collect::<Vec<_>>();
        if let Some(device) = model.get_device_sampler() {
            if !step.is_chained {
                submit_step(device, scheduler, requests, &step.slices, &list_segments())?;
            }
            if let Some(Step { slices, .. }) = &next_step {
                // Each segment of `step` has one row of logits.
                let tokens: Vec<u32> = step.slices.iter().map(|slice| pending_token(slice.segment_index)).collect();
                let segments =
                    slices.iter().zip(&tokens).map(|(slice, token)| scheduler.get_chained_segment(slice, token));
                submit_step(device, scheduler, requests, slices, &segments.collect::<Vec<_>>())?;
            }
            device.collect(&mut |row| {
                receive_row(scheduler, requests, &step.slices, &mut outcomes, row.segment, RowOutput::Sampled(row));
            })?;
        } else {
            model.run(&list_segments(), &mut |logits| {
                let segment_index = logits.segment;
                let output = RowOutput::Logits(logits, scratch);
                receive_row(scheduler, requests, &step.slices, &mut outcomes, segment_index, output);
            })?;
        }

        let end_time = Instant::now();
        if step.is_speculative && step.slices.len() == step.segment_count {
            let row_count = step.slices.iter().map(ScheduledSlice::row_count).sum();
            self.speculator.record_step_time(step.slices.len(), row_count, end_time - step.start_time);
        } else {
            self.speculator.reset_step_time();
        }
        self.chained_step = next_step.map(|next_step| Step { start_time: end_time, ..next_step });
        Ok(outcomes)
    }

    /// Adds the profitable draft tokens to `slices`. Returns whether the step may have any.
    fn add_draft_tokens(&mut self, slices: &mut [ScheduledSlice]) -> bool {
        let Some(free_row_count) = self.count_free_rows(slices) else { return false };
        let drafts =
            self.speculator.propose(&list_decode_sequences(&self.scheduler, &self.requests, slices), free_row_count);
        let needs_masks = self.model.get_device_sampler().is_some();
        for (slice, mut draft_tokens) in slices.iter_mut().zip(drafts) {
            if needs_masks
                && let Some((RequestState { grammar_matcher: Some(grammar_matcher), .. }, _)) =
                    self.requests.get_mut(&slice.id)
            {
                draft_tokens.truncate(grammar_matcher.compute_draft_masks(&draft_tokens));
            }
            self.scheduler.add_draft_tokens(slice, &draft_tokens);
        }
        true
    }

    /// `None` if a step of `slices` cannot have draft tokens.
    fn count_free_rows(&self, slices: &[ScheduledSlice]) -> Option<usize> {
        self.scheduler.count_free_rows(slices).filter(|_| self.speculator.is_enabled())
    }

    /// The decode step after `step`, unless something about it depends on the tokens that `step` samples.
    fn schedule_chained_step(&mut self, step: &Step) -> Option<Step> {
        let can_chain = |slice: &ScheduledSlice| {
            let (request_state, _) = &self.requests[&slice.id];
            request_state.grammar_matcher.is_none() && request_state.count_max_lookahead_tokens() > 0
        };
        if step.segment_count > MAX_CHAINED_ROWS || !step.slices.iter().all(can_chain) {
            return None;
        }
        let free_row_count = self.count_free_rows(&step.slices);
        if let Some(free_row_count) = free_row_count {
            // A chained step was submitted before its input tokens were known, so the speculator has not seen them.
            if step.is_chained {
                let sequences = list_decode_sequences(&self.scheduler, &self.requests, &step.slices);
                self.speculator.plan_drafts(&sequences, free_row_count);
            }
            if self.speculator.is_proposing() {
                return None;
            }
        }
        let slices = self.scheduler.schedule_chained(&step.slices)?;
        Some(Step { is_chained: true, is_speculative: free_row_count.is_some(), ..Step::new(slices) })
    }
}

fn list_decode_sequences<'a>(
    scheduler: &'a Scheduler,
    requests: &Requests,
    slices: &[ScheduledSlice],
) -> Vec<DecodeSequence<'a>> {
    let sequences = slices.iter().map(|slice| DecodeSequence {
        id: slice.id,
        tokens: scheduler.get_tokens(slice),
        row_count: slice.row_count(),
        max_draft_count: scheduler.count_draft_capacity(slice).min(requests[&slice.id].0.count_max_lookahead_tokens()),
        replays_on_rejection: scheduler.states().is_enabled(),
    });
    sequences.collect()
}

fn submit_step(
    device: &mut dyn DeviceSampler,
    scheduler: &Scheduler,
    requests: &Requests,
    slices: &[ScheduledSlice],
    segments: &[Segment<'_>],
) -> Result<(), ComputeError> {
    let mut rows: Vec<RowSampling<'_>> = Vec::with_capacity(segments.len());
    for (slice, segment) in slices.iter().zip(segments) {
        let ((request_state, _), tokens) = (&requests[&slice.id], scheduler.get_tokens(slice));
        let end = segment.start_position + segment.tokens.len();
        rows.extend((end - segment.logit_count..end).map(|position| request_state.get_row_sampling(position, tokens)));
    }
    device.submit(segments, &rows)
}

/// Discards the row if its sequence was removed, or if it follows a rejected draft token.
fn receive_row(
    scheduler: &Scheduler,
    requests: &mut Requests,
    slices: &[ScheduledSlice],
    outcomes: &mut [Outcome],
    segment_index: usize,
    output: RowOutput<'_, '_>,
) {
    let Ok(index) = slices.binary_search_by_key(&segment_index, |slice| slice.segment_index) else { return };
    let (slice, outcome) = (&slices[index], &mut outcomes[index]);
    if needs_next_row(outcome, scheduler.get_draft_tokens(slice))
        && let Some((request_state, _)) = requests.get_mut(&slice.id)
    {
        request_state.usage.cached_tokens = slice.cached_token_count;
        outcome.extend(request_state.process_row(output, scheduler.get_tokens(slice)).transpose());
    }
}

/// A draft token's row is used only if that token was just sampled, so the request sees the rows of plain decoding.
fn needs_next_row(outcome: &Outcome, draft_tokens: &[u32]) -> bool {
    match outcome.last() {
        None => true,
        Some(Ok(Chunk { tokens, finish: None, .. })) => {
            tokens.last().map(|token| &token.id) == draft_tokens.get(outcome.len() - 1)
        }
        Some(_) => false,
    }
}
