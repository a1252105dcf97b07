//! Serializes chunks as chat or completions JSON, and as server-sent events.

use std::time::SystemTime;

use metainfer_util::sse;
use serde_json::{Value, json};

use super::{REASONING_FIELDS, unix_seconds};
use crate::protocol::body::RequestBody;
use crate::protocol::output::{
    Batch, Choice, Chunk, Content, FinishReason, Message, Payload, StopReason, ToolCall, Usage,
};
use crate::protocol::request::Endpoint;

pub(crate) struct Encoder {
    endpoint: Endpoint,
    is_streamed: bool,
    includes_usage: bool,
    /// The response's `id` and `created`, set at the first chunk. A relayed response has the upstream's.
    identity: Option<(String, u64)>,
}

impl Encoder {
    pub fn new(endpoint: Endpoint, body: &RequestBody) -> Self {
        Self { endpoint, is_streamed: body.is_streamed(), includes_usage: body.includes_usage(), identity: None }
    }

    /// An error is the last event, with no `[DONE]` after it, so that no client takes truncated output for complete.
    pub fn encode_batch(&mut self, Batch { payload, end }: Batch) -> (String, bool) {
        let mut events = self.encode_payload(payload);
        match &end {
            Some(Ok(())) => events.push_str(sse::DONE_EVENT),
            Some(Err(error)) => sse::append_event(&mut events, error.body()),
            None => {}
        }
        (events, end.is_some())
    }

    pub fn encode_payload(&mut self, payload: Payload) -> String {
        let format = if self.is_streamed { sse::format_event } else { |document: Value| document.to_string() };
        match payload {
            Payload::Chunks(mut chunks) => {
                // The engine ends every stream with a chunk that has only the usage, since that is metered.
                chunks.retain(|chunk| self.includes_usage || !chunk.choices.is_empty());
                chunks.into_iter().map(|chunk| format(self.build_document(chunk))).collect()
            }
            Payload::Relayed { text, .. } => text,
        }
    }

    fn build_document(&mut self, Chunk { model, choices, usage }: Chunk) -> Value {
        let (id_prefix, object) = match self.endpoint {
            Endpoint::Chat if self.is_streamed => ("chatcmpl", "chat.completion.chunk"),
            Endpoint::Chat => ("chatcmpl", "chat.completion"),
            Endpoint::Completions => ("cmpl", "text_completion"),
        };
        let create_identity = || (format!("{id_prefix}-{:032x}", fastrand::u128(..)), unix_seconds(SystemTime::now()));
        let (id, created) = self.identity.get_or_insert_with(create_identity);
        let mut document = json!({"id": id, "object": object, "created": created, "model": model.as_deref()});
        document["choices"] = choices.into_iter().map(build_choice).collect();
        // With `include_usage`, OpenAI writes `usage` as null in every chunk but the last.
        if usage.is_some() || self.includes_usage {
            document["usage"] = usage.map(build_usage).into();
        }
        document
    }
}

fn build_choice(Choice { index, content, logprobs, finish_reason, stop_reason }: Choice) -> Value {
    let (key, content) = match content {
        Content::Text(text) => ("text", text.into()),
        Content::Role => ("delta", json!({"role": "assistant", "content": ""})),
        Content::Delta(delta) => ("delta", build_message(delta, true)),
        Content::Message(message) => ("message", build_message(message, false)),
    };
    let finish_reason = finish_reason.map(|reason| match reason {
        FinishReason::Stop => "stop",
        FinishReason::Length => "length",
        FinishReason::ToolCalls => "tool_calls",
        FinishReason::ContentFilter => "content_filter",
        FinishReason::Abort => "abort",
    });
    let mut choice = json!({"index": index});
    (choice[key], choice["logprobs"], choice["finish_reason"]) = (content, logprobs.into(), finish_reason.into());
    match stop_reason {
        Some(StopReason::String(stop)) => choice["stop_reason"] = stop.into(),
        Some(StopReason::TokenId(id)) => choice["stop_reason"] = id.into(),
        None => {}
    }
    choice
}

fn build_message(Message { reasoning, text, tool_calls }: Message, is_delta: bool) -> Value {
    let mut message = match is_delta {
        true => json!({}),
        false => json!({"role": "assistant", "content": tool_calls.is_empty().then_some(""), "refusal": null}),
    };
    for field in REASONING_FIELDS.into_iter().filter(|_| !reasoning.is_empty()) {
        message[field] = reasoning.as_str().into();
    }
    if !text.is_empty() {
        message["content"] = text.into();
    }
    let build_tool_call = |ToolCall { index, id, name, arguments }| {
        let mut call = json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
        if is_delta {
            call["index"] = index.into();
        }
        call
    };
    if !tool_calls.is_empty() {
        message["tool_calls"] = tool_calls.into_iter().map(build_tool_call).collect();
    }
    message
}

fn build_usage(Usage { prompt_tokens, completion_tokens, cached_tokens, .. }: Usage) -> Value {
    json!({
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    })
}
