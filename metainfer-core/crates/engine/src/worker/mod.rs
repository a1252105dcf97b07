//! The worker thread: the continuous batching loop. Each step schedules, proposes draft tokens, runs the model and
//! commits.

mod execution;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex};

use metainfer_util::StopFlag;
use metainfer_util::sync::lock_ignoring_poison;

use self::execution::Step;
use crate::error::{catch_failure, format_panic};
use crate::generation::OutputSender;
use crate::input_processor::Job;
use crate::model_runner::ModelRunner;
use crate::output_processor::RequestState;
use crate::sampler::Scratch;
use crate::scheduler::{ScheduledSlice, Scheduler, SequenceId};
use crate::speculative::Speculator;
use crate::{Chunk, EngineStats, GenerationError};

/// The average number of queued requests that are checked for cancellation per step.
const CANCELLATION_CHECKS_PER_STEP: usize = 256;

/// Jobs that reach the scheduler together.
pub(crate) type Submission = Vec<(Job, OutputSender)>;

type Requests = HashMap<SequenceId, (RequestState, OutputSender)>;

/// One sequence's result of a step: a chunk for each new token, so none during prefill. Only the last can be an error
/// or have a finish reason.
type Outcome = Vec<Result<Chunk, GenerationError>>;

pub(crate) struct Worker<M> {
    model: M,
    scheduler: Scheduler,
    speculator: Speculator<M>,
    requests: Requests,
    /// A step that the device runs already, and that the next call of `step` collects.
    chained_step: Option<Step>,
    steps_since_scan: usize,
    drafted_tokens: u64,
    accepted_tokens: u64,
    scratch: Scratch,
    block_bytes: usize,
    state_bytes: usize,
    pub stats: Arc<Mutex<EngineStats>>,
    /// Once it is set, the worker exits after the next submission or step.
    pub shutdown_flag: StopFlag,
}

impl<M: ModelRunner> Worker<M> {
    pub fn new(
        model: M,
        scheduler: Scheduler,
        speculator: Speculator<M>,
        block_bytes: usize,
        state_bytes: usize,
    ) -> Self {
        let worker = Self {
            model,
            scheduler,
            speculator,
            requests: HashMap::new(),
            chained_step: None,
            steps_since_scan: 0,
            drafted_tokens: 0,
            accepted_tokens: 0,
            scratch: Scratch::default(),
            block_bytes,
            state_bytes,
            stats: Arc::default(),
            shutdown_flag: StopFlag::default(),
        };
        worker.publish_stats();
        worker
    }

    /// Runs until shutdown, or until no request remains and every sender is dropped.
    pub fn serve(mut self, submissions: Receiver<Submission>) {
        while !self.shutdown_flag.is_stopped() {
            if self.requests.is_empty() && self.chained_step.is_none() {
                let Ok(submission) = submissions.recv() else { return };
                self.accept(submission);
            }
            for submission in submissions.try_iter() {
                self.accept(submission);
            }
            self.step();
        }
        self.discard_pending_steps();
        *lock_ignoring_poison(&self.stats) = EngineStats::default();
    }

    fn accept(&mut self, submission: Submission) {
        for (job, sender) in submission {
            self.requests.insert(self.scheduler.add(job.spec), (job.request_state, sender));
        }
    }

    fn step(&mut self) {
        self.drop_cancelled();
        let mut step = if let Some(mut step) = self.chained_step.take() {
            self.scheduler.retain_running(&mut step.slices);
            step
        } else {
            Step::new(self.scheduler.schedule())
        };
        self.publish_stats();
        if step.slices.is_empty() {
            return self.discard_pending_steps();
        }
        // A failed step affects only its own requests, which end here. The blocks that it wrote were not added to the
        // prefix cache, nor were its states snapshotted. A step chained to it has no other requests.
        let outcomes = catch_failure(|| self.execute_step(&mut step)).unwrap_or_else(|message| {
            tracing::error!(requests = step.slices.len(), "a step failed: {message}");
            self.discard_pending_steps();
            vec![vec![Err(GenerationError::Step(message))]; step.slices.len()]
        });
        self.commit(&step.slices, outcomes);
    }

    fn discard_pending_steps(&mut self) {
        let Some(device) = self.model.get_device_sampler() else { return };
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| device.discard_pending())) {
            tracing::error!("cannot discard the pending steps: {}", format_panic(&*panic));
        }
    }

    /// A long queue is not scanned in every step, since the total time would be quadratic in its length.
    fn drop_cancelled(&mut self) {
        self.steps_since_scan += 1;
        let cancelled: Vec<SequenceId> = if self.steps_since_scan * CANCELLATION_CHECKS_PER_STEP >= self.requests.len()
        {
            self.steps_since_scan = 0;
            self.requests.iter().filter(|(_, (_, sender))| sender.is_cancelled()).map(|(&id, _)| id).collect()
        } else {
            self.scheduler.running_ids().filter(|id| self.requests[id].1.is_cancelled()).collect()
        };
        for id in cancelled {
            self.remove(id);
        }
    }

    fn remove(&mut self, id: SequenceId) -> Option<OutputSender> {
        self.scheduler.remove(id);
        self.speculator.remove_sequence(id);
        self.requests.remove(&id).map(|(_, sender)| sender)
    }

    fn commit(&mut self, slices: &[ScheduledSlice], outcomes: Vec<Outcome>) {
        for (slice, outcome) in slices.iter().zip(&outcomes).filter(|(_, outcome)| outcome.iter().all(Result::is_ok)) {
            let next: Vec<u32> =
                outcome.iter().flatten().flat_map(|chunk| &chunk.tokens).map(|token| token.id).collect();
            self.scheduler.commit(slice, &next);
            self.drafted_tokens += slice.draft_token_count as u64;
            self.accepted_tokens += next.len().saturating_sub(1) as u64;
        }
        let mut final_events = Vec::new();
        for (slice, outcome) in slices.iter().zip(outcomes) {
            for event in outcome {
                match event {
                    Ok(chunk) if chunk.finish.is_none() => self.requests[&slice.id].1.send(Ok(chunk)),
                    final_event => final_events.extend(self.remove(slice.id).map(|sender| (sender, final_event))),
                }
            }
        }
        // Publish first, so that a caller that has received the final event finds the request gone from the stats.
        self.publish_stats();
        for (sender, final_event) in final_events {
            sender.send(final_event);
        }
    }

    fn publish_stats(&self) {
        let (block_manager, states) = (self.scheduler.block_manager(), self.scheduler.states());
        *lock_ignoring_poison(&self.stats) = EngineStats {
            running: self.scheduler.running_count(),
            queued: self.requests.len() - self.scheduler.running_count(),
            pages_in_use: block_manager.used_count(),
            pages_cached: block_manager.cached_count(),
            pages_total: block_manager.shape().page_count,
            states_in_use: states.used_count(),
            states_saved: states.snapshot_count(),
            states_total: block_manager.shape().state_slot_count,
            peak_cache_bytes: block_manager.allocated_count() * self.block_bytes
                + states.allocated_count() * self.state_bytes,
            preemptions: self.scheduler.preemption_count(),
            guessed_tokens: self.drafted_tokens,
            accepted_tokens: self.accepted_tokens,
        };
    }
}
