//! The timer for heartbeats in an idle stream, which keep proxies and clients from timing out during prefill or a load.

use std::pin::Pin;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt, stream};
use tokio::time::{Instant, Sleep, sleep};

use crate::protocol::error::ApiError;
use crate::protocol::output::{Batch, Output};

/// A heartbeat is due after each `period` without output.
pub(crate) struct Heartbeat {
    timer: Pin<Box<Sleep>>,
    period: Duration,
}

impl Heartbeat {
    pub fn new(period: Duration) -> Self {
        Self { timer: Box::pin(sleep(period)), period }
    }

    /// The result of `future`, or `None` if a heartbeat is due first.
    pub async fn run_until_due<T>(&mut self, future: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            result = future => Some(result),
            () = &mut self.timer => None,
        }
    }

    /// If the first heartbeat is due before `pending_output` completes, the stream opens and an error becomes an event.
    pub async fn open_stream_when_due(
        &mut self,
        pending_output: impl Future<Output = Result<Output, ApiError>> + Send + 'static,
    ) -> Result<Output, ApiError> {
        let mut pending_output = Box::pin(pending_output);
        let into_batches = |result| {
            let error = match result {
                Ok(Output::Stream(batches)) => return batches,
                Ok(Output::Complete(_)) => ApiError::upstream("the model did not return a stream"),
                Err(error) => error,
            };
            stream::iter([Batch::from_error(error)]).boxed()
        };
        let result = self.run_until_due(&mut pending_output).await;
        result.unwrap_or_else(|| Ok(Output::Stream(pending_output.map(into_batches).flatten_stream().boxed())))
    }

    /// Called after each write to the stream.
    pub fn reset(&mut self) {
        self.timer.as_mut().reset(Instant::now() + self.period);
    }
}
