//! Builds a Messages response, or its stream events, from content blocks.

use serde_json::{Value, json};

use crate::protocol::blocks::{Block, BlockEvent, BlockKind, ResponseState};
use crate::protocol::error::ApiError;
use crate::protocol::generate_id;
use crate::protocol::output::{FinishReason, Usage};
use crate::protocol::translator::FormatWriter;

/// Clients must send a thinking block back with a signature. Nothing here checks one.
const SIGNATURE: &str = "unsigned";

pub(super) struct MessageWriter {
    id: String,
    stop_sequences: Vec<String>,
}

impl MessageWriter {
    pub(super) fn new(stop_sequences: Vec<String>) -> Self {
        Self { id: generate_id("msg"), stop_sequences }
    }

    fn build_message(&self, state: &ResponseState, content: Vec<Value>, stop_fields: &Value, usage: Usage) -> Value {
        json!({
            "id": self.id, "type": "message", "role": "assistant", "model": state.model, "content": content,
            "stop_reason": stop_fields["stop_reason"], "stop_sequence": stop_fields["stop_sequence"], "usage": build_usage(usage),
        })
    }

    fn build_stop_fields(&self, state: &ResponseState, has_tool_calls: bool) -> Value {
        let stop = state.stop_string.as_ref().filter(|stop| self.stop_sequences.contains(stop));
        let reason = match state.finish_reason {
            Some(FinishReason::Length) => "max_tokens",
            Some(FinishReason::ContentFilter) => "refusal",
            // Not by the finish reason: vLLM says `stop` after a call that was forced.
            _ if has_tool_calls => "tool_use",
            _ if stop.is_some() => "stop_sequence",
            _ => "end_turn",
        };
        json!({"stop_reason": reason, "stop_sequence": stop.filter(|_| reason == "stop_sequence")})
    }
}

impl FormatWriter for MessageWriter {
    fn build_response(&self, state: &ResponseState) -> Value {
        let content: Vec<_> = state.blocks.iter().map(build_block).collect();
        let stop_fields = self.build_stop_fields(state, content.iter().any(|block| block["type"] == "tool_use"));
        self.build_message(state, content, &stop_fields, state.usage)
    }

    fn build_events(&mut self, state: &ResponseState, event: BlockEvent) -> Vec<Value> {
        let delta = |index: usize, delta: Value| json!({"type": "content_block_delta", "index": index, "delta": delta});
        match event {
            BlockEvent::Start => {
                let message = self.build_message(state, Vec::new(), &Value::Null, Usage::default());
                vec![json!({"type": "message_start", "message": message})]
            }
            BlockEvent::Open(index) => {
                let block = match &state.blocks[index].kind {
                    BlockKind::Reasoning => json!({"type": "thinking", "thinking": "", "signature": ""}),
                    BlockKind::Text => json!({"type": "text", "text": ""}),
                    BlockKind::ToolCall { id, name, .. } => {
                        json!({"type": "tool_use", "id": id, "name": name, "input": {}})
                    }
                };
                vec![json!({"type": "content_block_start", "index": index, "content_block": block})]
            }
            BlockEvent::Add(index, text) => vec![match state.blocks[index].kind {
                BlockKind::Reasoning => delta(index, json!({"type": "thinking_delta", "thinking": text})),
                BlockKind::Text => delta(index, json!({"type": "text_delta", "text": text})),
                BlockKind::ToolCall { .. } => delta(index, json!({"type": "input_json_delta", "partial_json": text})),
            }],
            BlockEvent::Close(index) => {
                let signature = (state.blocks[index].kind == BlockKind::Reasoning)
                    .then(|| delta(index, json!({"type": "signature_delta", "signature": SIGNATURE})));
                signature.into_iter().chain([json!({"type": "content_block_stop", "index": index})]).collect()
            }
            BlockEvent::End => {
                let has_tool_calls = state.blocks.iter().any(|block| matches!(block.kind, BlockKind::ToolCall { .. }));
                let stop_fields = self.build_stop_fields(state, has_tool_calls);
                let last = json!({"type": "message_delta", "delta": stop_fields, "usage": build_usage(state.usage)});
                vec![last, json!({"type": "message_stop"})]
            }
        }
    }

    fn build_heartbeat_events(&mut self, _: &mut ResponseState) -> Vec<Value> {
        vec![json!({"type": "ping"})]
    }

    fn build_error_events(&mut self, _: &ResponseState, error: &ApiError) -> Vec<Value> {
        vec![encode_error(error).1]
    }
}

fn build_block(Block { kind, text }: &Block) -> Value {
    match kind {
        BlockKind::Reasoning => json!({"type": "thinking", "thinking": text, "signature": SIGNATURE}),
        BlockKind::Text => json!({"type": "text", "text": text}),
        BlockKind::ToolCall { id, name, .. } => {
            match serde_json::from_str(&metainfer_util::exact_number::mark(text, &[&[]])) {
                Ok(input @ Value::Object(_)) => json!({"type": "tool_use", "id": id, "name": name, "input": input}),
                // `input` must be an object, and an empty one would run the tool with arguments that nobody meant.
                _ => json!({"type": "text", "text": format!("{name}({text})")}),
            }
        }
    }
}

/// Anthropic's `input_tokens` excludes cached tokens.
fn build_usage(Usage { prompt_tokens, cached_tokens, completion_tokens, .. }: Usage) -> Value {
    json!({
        "input_tokens": prompt_tokens.saturating_sub(cached_tokens), "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached_tokens, "output_tokens": completion_tokens,
    })
}

/// The HTTP status and the body.
pub(in crate::protocol) fn encode_error(error: &ApiError) -> (u16, Value) {
    // Claude Code recognizes a full context by this prefix.
    let (status, prefix) =
        if error.is_context_length_exceeded() { (400, "prompt is too long: ") } else { (error.status, "") };
    let kind = match status {
        401 => "authentication_error",
        403 => "permission_error",
        404 => "not_found_error",
        413 => "request_too_large",
        429 => "rate_limit_error",
        503 => "overloaded_error",
        504 => "timeout_error",
        500.. => "api_error",
        _ => "invalid_request_error",
    };
    (status, json!({"type": "error", "error": {"type": kind, "message": format!("{prefix}{}", error.message)}}))
}
