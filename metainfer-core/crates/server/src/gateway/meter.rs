//! Records the outcome, latency and token counts of one model's attempt at one request.

use std::task::{Poll, ready};
use std::time::Instant;

use futures_util::stream::{self, BoxStream, StreamExt};

use super::models::Lease;
use crate::protocol::output::{BackendError, Batch, Output, Usage};

enum Outcome {
    Succeeded,
    Rejected,
    Failed,
    Cancelled,
}

/// Holds the model's lease, and writes the metrics when it is dropped.
pub(super) struct Meter {
    pub lease: Lease,
    arrival_time: Instant,
    outcome: Outcome,
    has_token: bool,
    usage: Option<Usage>,
}

impl Meter {
    pub fn new(lease: Lease, arrival_time: Instant) -> Self {
        Self { lease, arrival_time, outcome: Outcome::Cancelled, has_token: false, usage: None }
    }

    pub fn observe_result(mut self, result: Result<Output, BackendError>) -> Result<Output, BackendError> {
        match result {
            Ok(Output::Stream(batches)) => return Ok(Output::Stream(self.observe_stream(batches))),
            Ok(Output::Complete(ref payload)) => (self.outcome, self.usage) = (Outcome::Succeeded, payload.get_usage()),
            Err(BackendError::Rejected(ref error)) if error.status < 500 => self.outcome = Outcome::Rejected,
            Err(_) => self.outcome = Outcome::Failed,
        }
        result
    }

    /// The meter is dropped before the last batch is returned, so a client that has read it sees updated metrics.
    fn observe_stream(self, mut batches: BoxStream<'static, Batch>) -> BoxStream<'static, Batch> {
        let mut slot = Some(self);
        stream::poll_fn(move |context| {
            let batch = ready!(batches.poll_next_unpin(context));
            if let (Some(meter), Some(batch)) = (&mut slot, &batch) {
                meter.observe_batch(batch);
                slot.take_if(|_| batch.end.is_some());
            }
            Poll::Ready(batch)
        })
        .boxed()
    }

    fn observe_batch(&mut self, Batch { payload, end }: &Batch) {
        if !self.has_token && payload.has_token() {
            self.has_token = true;
            self.lease.metrics().record_ttft(&self.lease.name, self.arrival_time.elapsed());
        }
        self.usage = payload.get_usage().or(self.usage);
        if let Some(end) = end {
            self.outcome = if end.is_ok() { Outcome::Succeeded } else { Outcome::Failed };
        }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        let outcome_label = match self.outcome {
            Outcome::Succeeded => "ok",
            Outcome::Rejected => "refused",
            Outcome::Failed => "failed",
            Outcome::Cancelled => "cancelled",
        };
        let (metrics, name) = (self.lease.metrics(), self.lease.name.as_str());
        metrics.record_response(name, outcome_label, self.arrival_time.elapsed());
        if let Some(usage) = &self.usage {
            metrics.record_usage(name, usage.prompt_tokens, usage.completion_tokens);
        }
    }
}
