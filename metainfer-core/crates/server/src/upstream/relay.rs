//! Sends a request to an upstream, and maps its response or its failure to ours.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use serde::Serialize;
use serde::de::IgnoredAny;

use super::Upstream;
use super::decoder::Decoder;
use super::stop_strings::StopFilter;
use super::target::Target;
use crate::protocol::body::RequestBody;
use crate::protocol::error::{ApiError, CONTEXT_LENGTH_EXCEEDED, UPSTREAM_ERROR};
use crate::protocol::output::{BackendError, Batch, Output};
use crate::protocol::paths;
use crate::protocol::request::{Endpoint, InferenceRequest, VIA};
use crate::remote::probe::NotReadyError;
use crate::remote::sse::{EventReader, StreamEnd};
use crate::remote::upstream_error::{RejectedFeatures, UpstreamError};
use crate::remote::{MAX_RESPONSE_BYTES, Reply, TransportError};

pub(super) struct RelayError {
    pub error: BackendError,
    /// The parts of the request that a retry may change.
    pub rejected: RejectedFeatures,
}

impl From<ApiError> for RelayError {
    fn from(error: ApiError) -> Self {
        Self { error: BackendError::Failed(error), rejected: RejectedFeatures::default() }
    }
}

pub(super) async fn relay_request(
    upstream: &Upstream,
    target: Arc<Target>,
    request: &InferenceRequest,
    stop_filter: Option<StopFilter>,
) -> Result<Output, RelayError> {
    let relay = Relay { upstream: upstream.clone(), target, decoder: Decoder::new(request, stop_filter) };
    let reply = relay.send_request(request).await.map_err(|cause| relay.report_failure(cause))?;
    match reply.status {
        200 if request.body.is_streamed() && !reply.is_json => relay.open_stream(EventReader::new(reply)).await,
        200 => relay.read_complete(reply, request.body.is_streamed()).await,
        status => Err(relay.map_upstream_error(status, UpstreamError::from_reply(reply).await)),
    }
}

struct Relay {
    /// Keeps a child process alive while its response is read.
    upstream: Upstream,
    target: Arc<Target>,
    decoder: Decoder,
}

impl Relay {
    async fn send_request(&self, request: &InferenceRequest) -> Result<Reply, NotReadyError> {
        let model = self.target.get_model_name(false).await?;
        let reply = self.post_request(request, model.as_deref()).await?;
        if reply.status == 404 {
            // The server may have been restarted with another model.
            let current_model = self.target.get_model_name(true).await?;
            if current_model != model {
                return Ok(self.post_request(request, current_model.as_deref()).await?);
            }
        }
        Ok(reply)
    }

    async fn post_request(&self, request: &InferenceRequest, model: Option<&str>) -> Result<Reply, TransportError> {
        let path = match request.endpoint {
            Endpoint::Chat => paths::CHAT,
            Endpoint::Completions => paths::COMPLETIONS,
        };
        let headers = [("x-request-id", &*request.id), (VIA, &request.via.join(" "))];
        let mut bytes = Vec::with_capacity(request.body_bytes + 128);
        serde_json::to_writer(&mut bytes, &UpstreamBody { model, body: &request.body }).expect("the body is an object");
        self.target.remote.post(path, bytes.into(), &headers, self.target.spec.model.read_timeout).await
    }

    async fn read_complete(mut self, reply: Reply, expects_stream: bool) -> Result<Output, RelayError> {
        let body = reply.whole(MAX_RESPONSE_BYTES).await.map_err(|cause| self.report_failure(cause))?;
        let text = String::from_utf8_lossy(&body);
        if !text.trim_start().starts_with('{') || serde_json::from_str::<IgnoredAny>(&text).is_err() {
            return Err(self.report_failure(TransportError::ExpectedObject).into());
        }
        if let Some(error) = UpstreamError::find_in_document(&text) {
            return Err(self.map_upstream_error(error.status.unwrap_or(500), error));
        }
        if expects_stream {
            return Err(self.report_failure(TransportError::ExpectedStream).into());
        }
        self.target.mark_up();
        self.decoder.push_document(&text);
        match self.decoder.take_batch() {
            Batch { end: Some(Err(error)), .. } => {
                Err(RelayError { error: BackendError::Rejected(error), rejected: RejectedFeatures::default() })
            }
            Batch { payload, .. } => Ok(Output::Complete(payload)),
        }
    }

    /// Waits for the first event, since until then a failure can still have an HTTP status or go to a fallback model.
    async fn open_stream(mut self, mut reader: EventReader) -> Result<Output, RelayError> {
        let mut has_events = false;
        let end = reader.read_events(|data| {
            has_events = true;
            self.decoder.push_document(data);
        });
        let end = match end.await {
            Some(StreamEnd::Transport(cause)) if !has_events => return Err(self.report_failure(cause).into()),
            Some(StreamEnd::Error(error)) if !has_events => {
                return Err(self.map_upstream_error(error.status.unwrap_or(500), error));
            }
            end => end,
        };
        self.target.mark_up();
        let (first_batch, state) = self.finish_batch(end, reader);
        let batches = stream::unfold(state, |state| async {
            let (mut relay, mut reader) = state?;
            let end = reader.read_events(|data| relay.decoder.push_document(data)).await;
            Some(relay.finish_batch(end, reader))
        });
        Ok(Output::Stream(stream::iter([first_batch]).chain(batches).boxed()))
    }

    /// Also returns the state for the next read, unless the stream has ended. Dropping `reader` closes the connection,
    /// which cancels the upstream's generation.
    fn finish_batch(mut self, end: Option<StreamEnd>, reader: EventReader) -> (Batch, Option<(Self, EventReader)>) {
        let mut batch = self.decoder.take_batch();
        let result = match end {
            None => {
                let state = batch.end.is_none().then_some((self, reader));
                return (batch, state);
            }
            Some(StreamEnd::Done) => {
                reader.finish();
                Ok(())
            }
            Some(StreamEnd::Transport(cause)) => Err(self.report_failure(cause)),
            Some(StreamEnd::Error(error)) => {
                let message = self.target.remote.redact_key(&error.message);
                Err(ApiError::upstream(self.target.format_error(format_args!("failed: {message}"))))
            }
        };
        let result = result.inspect_err(|error| tracing::warn!("a stream was truncated: {}", error.message));
        batch.end.get_or_insert(result);
        (batch, None)
    }

    /// An error caused by the request is passed on as a rejection. Any other allows a fallback model.
    fn map_upstream_error(&self, status: u16, error: UpstreamError) -> RelayError {
        let UpstreamError { message, code, param, rejected, .. } = error;
        let message = self.target.remote.redact_key(&message);
        let summary =
            self.target.format_error(format!("responds with HTTP {status}: {message}").trim_end_matches([':', ' ']));
        match status {
            // Passed on, this status would tell the client that its own key is wrong.
            401 | 403 => self.report_failure(self.target.remote.create_unauthorized_error(status)).into(),
            429 => ApiError::new(429, "queue_full", summary).into(),
            400 | 413 | 422 => {
                let is_too_long = code.as_deref() == Some(CONTEXT_LENGTH_EXCEEDED);
                let own_code = if is_too_long { CONTEXT_LENGTH_EXCEEDED } else { "invalid_value" };
                let message = if message.is_empty() { summary } else { message };
                let error = ApiError { status, code: own_code, message, param, upstream_code: code };
                let rejected = if status == 413 { RejectedFeatures::default() } else { rejected };
                RelayError { error: BackendError::Rejected(error), rejected }
            }
            _ => {
                self.upstream.resolver.probe_now.notify_one();
                if status == 503 {
                    return ApiError::unavailable(summary).into();
                }
                // llama.cpp responds with 500 when a chat template raises an exception.
                let rejected = RejectedFeatures { stop_strings: false, ..rejected };
                RelayError { error: BackendError::Failed(ApiError::upstream(summary)), rejected }
            }
        }
    }

    /// Marks the upstream as down and requests a health probe.
    fn report_failure(&self, cause: impl Into<NotReadyError>) -> ApiError {
        let cause = cause.into();
        let (status, code) = match &cause {
            NotReadyError::Transport(TransportError::Unreachable { .. }) => (502, "upstream_unreachable"),
            NotReadyError::Transport(TransportError::ReadTimeout(_)) => (504, "upstream_timeout"),
            NotReadyError::Unauthorized { .. } => (502, "upstream_key_refused"),
            NotReadyError::UnknownModel { .. } => (502, "upstream_model_not_found"),
            NotReadyError::Unhealthy { .. } | NotReadyError::ErrorStatus { .. } => (503, "unavailable"),
            NotReadyError::Transport(_) | NotReadyError::UnknownApi => (502, UPSTREAM_ERROR),
        };
        let message = self.target.mark_down(cause);
        self.upstream.resolver.probe_now.notify_one();
        ApiError::new(status, code, message)
    }
}

#[derive(Serialize)]
struct UpstreamBody<'a> {
    /// The upstream's name for the model.
    #[serde(skip_serializing_if = "Option::is_none")]
    model: Option<&'a str>,
    #[serde(flatten)]
    body: &'a RequestBody,
}
