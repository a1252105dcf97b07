//! Scripted responses with reasoning and tool calls, for the protocol, policy and client tests.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use serde_json::{Value, json};

use crate::support::{MockUpstream, RecordedRequest, build_response, content_event, events};

#[derive(Default)]
pub struct Turn<'a> {
    pub reasoning: &'a str,
    pub text: &'a str,
    /// Each is a name and its arguments.
    pub calls: &'a [(&'a str, &'a str)],
    pub finish_reason: Option<&'a str>,
    /// The matched stop string, reported in `stop_reason` as vLLM does.
    pub stop: Option<&'a str>,
}

impl Turn<'_> {
    /// A complete response, or a stream of three-character deltas if the request sets `stream`.
    pub fn respond(&self, received: &RecordedRequest) -> Response {
        let reason = self.finish_reason.unwrap_or(if self.calls.is_empty() { "stop" } else { "tool_calls" });
        let usage = json!({
            "prompt_tokens": 30, "completion_tokens": 9, "total_tokens": 39, "prompt_tokens_details": {"cached_tokens": 16},
        });
        let call = |index: usize, name: &str, arguments: &str| {
            let id = format!("call_{}_{index}", received.body["messages"].as_array().unwrap().len());
            json!({"index": index, "id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
        };
        let calls = self.calls.iter().enumerate().map(|(index, (name, arguments))| call(index, name, arguments));
        let message = json!({
            "role": "assistant", "content": self.text, "reasoning_content": self.reasoning, "tool_calls": calls.collect::<Value>(),
        });
        let mut deltas: Vec<_> =
            fragments(self.reasoning).iter().map(|piece| json!({"reasoning_content": piece})).collect();
        deltas.extend(fragments(self.text).iter().map(|piece| json!({"content": piece})));
        for (index, (name, arguments)) in self.calls.iter().enumerate() {
            let more = |piece| json!({"tool_calls": [{"index": index, "function": {"arguments": piece}}]});
            deltas.push(json!({"tool_calls": [call(index, name, "")]}));
            deltas.extend(fragments(arguments).into_iter().map(more));
        }
        build_response(received, message, deltas, json!({"finish_reason": reason, "stop_reason": self.stop}), usage)
    }
}

fn fragments(text: &str) -> Vec<String> {
    text.chars().collect::<Vec<_>>().chunks(3).map(String::from_iter).collect()
}

pub fn context_length_error() -> Response {
    let error = json!({"message": "the context holds 8 tokens", "code": "context_length_exceeded"});
    (StatusCode::BAD_REQUEST, Json(json!({"error": error}))).into_response()
}

/// The contents of the messages of one role.
pub fn get_contents<'a>(received: &'a RecordedRequest, role: &str) -> Vec<&'a str> {
    let messages = received.body["messages"].as_array().unwrap().iter().filter(|message| message["role"] == role);
    messages.filter_map(|message| message["content"].as_str()).collect()
}

/// Picks a scenario from the last user message. By default it calls the weather tool for two cities.
pub fn start_weather_model() -> MockUpstream {
    MockUpstream::start("/models/qwen", |received| {
        let results = format!("It is {}.", get_contents(received, "tool").join(" and "));
        let calls = [("weather", r#"{"city": "北京"}"#), ("weather", r#"{"city": "Oslo"}"#)];
        let turn = match get_contents(received, "user").last().copied().unwrap_or_default() {
            "die" => return events(stream::iter([content_event("So")])),
            "overflow" => return context_length_error(),
            "ramble" => Turn { text: "And then", finish_reason: Some("length"), ..Turn::default() },
            "count" => Turn { text: "1 2", stop: Some(" 3"), ..Turn::default() },
            _ if !get_contents(received, "tool").is_empty() => Turn { text: &results, ..Turn::default() },
            _ if received.body["tools"].is_array() => {
                Turn { reasoning: "Two cities.", text: "Let me look.", calls: &calls, ..Turn::default() }
            }
            _ if received.body["response_format"].is_object() => {
                Turn { text: r#"{"city": "Oslo"}"#, ..Turn::default() }
            }
            _ => Turn { text: "你好, world", ..Turn::default() },
        };
        turn.respond(received)
    })
}
