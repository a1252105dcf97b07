//! Encodes chat chunks as a Responses or Anthropic response. Streaming and non-streaming responses are built from the
//! same content blocks, so they cannot disagree.

use metainfer_util::{exact_number, sse};
use serde_json::Value;

use super::Encoder;
use super::blocks::{BlockEvent, ResponseState};
use super::error::ApiError;
use super::output::{Batch, Payload};

/// Builds one format's JSON from a [`ResponseState`].
pub(super) trait FormatWriter: Send + Sync {
    fn build_response(&self, state: &ResponseState) -> Value;
    fn build_events(&mut self, state: &ResponseState, event: BlockEvent) -> Vec<Value>;
    fn build_error_events(&mut self, state: &ResponseState, error: &ApiError) -> Vec<Value>;
    /// Events that carry no output. Clients such as Codex do not count comments as activity.
    fn build_heartbeat_events(&mut self, state: &mut ResponseState) -> Vec<Value>;
}

pub(crate) struct Translator {
    state: ResponseState,
    writer: Box<dyn FormatWriter>,
}

impl Translator {
    pub(super) fn create_encoder(request: &Value, writer: impl FormatWriter + 'static) -> Encoder {
        let state = ResponseState::new(request["model"].as_str().unwrap_or_default());
        Encoder::Translated(Box::new(Self { state, writer: Box::new(writer) }))
    }

    pub fn encode_complete(mut self, payload: Payload) -> Result<String, ApiError> {
        self.push_payload(payload)?;
        self.state.finish()?;
        Ok(exact_number::unmark(self.writer.build_response(&self.state).to_string()))
    }

    pub fn encode_batch(&mut self, Batch { payload, end }: Batch) -> (String, bool) {
        let end = match self.push_payload(payload) {
            Ok(()) => end.map(|end| end.and_then(|()| self.state.finish())),
            Err(error) => Some(Err(error)),
        };
        let block_events = self.state.take_events().into_iter();
        let mut events: Vec<_> = block_events.flat_map(|event| self.writer.build_events(&self.state, event)).collect();
        let is_last = end.is_some();
        if let Some(Err(error)) = end {
            // Within a stream, clients distinguish only a full context from other failures.
            let error = match error.is_context_length_exceeded() {
                true => ApiError::new(400, error.code, error.message),
                false => ApiError::upstream(error.message),
            };
            events.extend(self.writer.build_error_events(&self.state, &error));
        }
        (format_events(&events), is_last)
    }

    pub fn encode_heartbeat(&mut self) -> String {
        format_events(&self.writer.build_heartbeat_events(&mut self.state))
    }

    fn push_payload(&mut self, payload: Payload) -> Result<(), ApiError> {
        match payload {
            Payload::Chunks(chunks) => chunks.into_iter().try_for_each(|chunk| self.state.push_chunk(chunk)),
            Payload::Relayed { .. } => Err(ApiError::internal("an upstream's output was not decoded for translation")),
        }
    }
}

fn format_events(events: &[Value]) -> String {
    events.iter().map(|event| sse::format_named_event(event["type"].as_str().unwrap_or_default(), event)).collect()
}
