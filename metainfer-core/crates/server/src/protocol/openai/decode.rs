//! Reads an upstream's chat response or chunk. Servers differ, so a field of an unexpected type counts as absent.

use std::sync::Arc;

use metainfer_util::exact_number::{self, KeyPath};
use serde_json::Value;

use crate::protocol::error::{ApiError, create_excerpt};
use crate::protocol::output::{Choice, Chunk, Content, FinishReason, Message, StopReason, ToolCall, Usage};

/// Some servers send a tool call's arguments as an object instead of a string.
const ARGUMENT_PATHS: [KeyPath; 2] = [
    &["choices", "message", "tool_calls", "function", "arguments"],
    &["choices", "delta", "tool_calls", "function", "arguments"],
];

/// Numbers in tool-call arguments become [`exact_number`] values.
pub(crate) fn parse_document(text: &str) -> Result<Value, ApiError> {
    let marked = if text.contains("\"arguments\"") { exact_number::mark(text, &ARGUMENT_PATHS) } else { text.into() };
    serde_json::from_str(&marked)
        .map_err(|_| ApiError::invalid_output(format_args!("sent {:?} in place of JSON", create_excerpt(text))))
}

/// Only the first choice is read, and `model` replaces the upstream's name for the model.
pub(crate) fn decode_chunk(document: &Value, model: &Arc<str>) -> Result<Chunk, ApiError> {
    if !document["error"].is_null() {
        return Err(ApiError::upstream(create_excerpt(&document.to_string())));
    }
    let choices = document["choices"].get(0).map(decode_choice).into_iter().collect();
    Ok(Chunk { model: document.get("model").map(|_| model.clone()), choices, usage: decode_usage(document) })
}

pub(crate) fn decode_usage(document: &Value) -> Option<Usage> {
    let usage = &document["usage"];
    let read_count = |value: &Value| value.as_u64().unwrap_or(0);
    usage.is_object().then(|| Usage {
        prompt_tokens: read_count(&usage["prompt_tokens"]),
        completion_tokens: read_count(&usage["completion_tokens"]),
        cached_tokens: read_count(&usage["prompt_tokens_details"]["cached_tokens"]),
        reasoning_tokens: read_count(&usage["completion_tokens_details"]["reasoning_tokens"]),
    })
}

fn decode_choice(choice: &Value) -> Choice {
    let content = match choice["message"].is_object() {
        true => Content::Message(decode_message(&choice["message"], false)),
        false => Content::Delta(decode_message(&choice["delta"], true)),
    };
    let finish_reason = find_string(choice, &["finish_reason"]).map(|reason| match reason {
        "length" => FinishReason::Length,
        "tool_calls" => FinishReason::ToolCalls,
        "content_filter" => FinishReason::ContentFilter,
        "abort" | "error" => FinishReason::Abort,
        _ => FinishReason::Stop,
    });
    // vLLM's name, and SGLang's.
    let stop_reason = find_string(choice, &["stop_reason", "matched_stop"]).map(|stop| StopReason::String(stop.into()));
    Choice { index: 0, content, logprobs: None, finish_reason, stop_reason }
}

fn decode_message(message: &Value, is_delta: bool) -> Message {
    let read_string = |object: &Value, keys: &[&str]| find_string(object, keys).unwrap_or_default().to_owned();
    let decode_tool_call = |(position, call): (u64, &Value)| ToolCall {
        index: call["index"].as_u64().filter(|_| is_delta).unwrap_or(position),
        id: read_string(call, &["id"]),
        name: read_string(&call["function"], &["name"]),
        arguments: match &call["function"]["arguments"] {
            Value::Null => String::new(),
            Value::String(text) => text.clone(),
            parsed => exact_number::unmark(parsed.to_string()),
        },
    };
    Message {
        reasoning: read_string(message, &super::REASONING_FIELDS),
        text: read_string(message, &["content", "refusal"]),
        tool_calls: (0..).zip(message["tool_calls"].as_array().into_iter().flatten()).map(decode_tool_call).collect(),
    }
}

/// The first non-empty string under one of `keys`.
pub(crate) fn find_string<'a>(object: &'a Value, keys: &[&str]) -> Option<&'a str> {
    keys.iter().filter_map(|key| object[key].as_str()).find(|text| !text.is_empty())
}
