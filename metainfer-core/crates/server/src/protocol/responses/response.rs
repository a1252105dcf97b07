//! Builds a Responses response, or its stream events, from content blocks.

use serde_json::{Value, json};

use super::tools::{Origins, unwrap_custom_input};
use crate::protocol::blocks::{Block, BlockEvent, BlockKind, ResponseState};
use crate::protocol::error::ApiError;
use crate::protocol::output::{FinishReason, Usage};
use crate::protocol::translator::FormatWriter;

pub(super) struct ResponseWriter {
    /// The fields that never change, most of them the request's own.
    constant_fields: Value,
    origins: Origins,
    /// The random part of every id in this response.
    id_suffix: String,
    sent_event_count: u64,
    closed_item_count: usize,
}

/// The kinds of output item.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ItemKind {
    Reasoning,
    Message,
    Function,
    Custom,
}

impl ItemKind {
    /// The id prefix, the stem of the event names, and the key of the text in the `done` event.
    fn get_names(self) -> (&'static str, &'static str, &'static str) {
        match self {
            Self::Reasoning => ("rs", "reasoning_text", "text"),
            Self::Message => ("msg", "output_text", "text"),
            Self::Function => ("fc", "function_call_arguments", "arguments"),
            Self::Custom => ("ctc", "custom_tool_call_input", "input"),
        }
    }

    fn build_content_part(self, text: &str) -> Option<Value> {
        match self {
            Self::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
            Self::Message => Some(json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []})),
            Self::Function | Self::Custom => None,
        }
    }
}

impl ResponseWriter {
    pub(super) fn new(request: &Value, origins: Origins) -> Self {
        let id_suffix = format!("{:032x}", fastrand::u128(..));
        let mut constant_fields = json!({
            "id": format!("resp_{id_suffix}"), "object": "response", "created_at": chrono::Utc::now().timestamp(),
            "store": false, "previous_response_id": null, "error": null, "incomplete_details": null, "usage": null,
        });
        let defaults = json!({
            "instructions": null, "max_output_tokens": null, "metadata": {}, "parallel_tool_calls": true,
            "reasoning": null, "temperature": null, "text": {"format": {"type": "text"}}, "tool_choice": "auto",
            "tools": [], "top_p": null,
        });
        for (key, default) in defaults.as_object().into_iter().flatten() {
            constant_fields[key] = request.get(key).filter(|value| !value.is_null()).unwrap_or(default).clone();
        }
        Self { constant_fields, origins, id_suffix, sent_event_count: 0, closed_item_count: 0 }
    }

    /// The response with its first `items` items.
    fn build_snapshot(&self, state: &ResponseState, status: &str, items: usize) -> Value {
        let mut response = self.constant_fields.clone();
        response["status"] = status.into();
        response["model"] = state.model.clone().into();
        response["output"] = (0..items).map(|index| self.build_item(state, index, true)).collect();
        response
    }

    fn get_item_kind(&self, block: &Block) -> ItemKind {
        match &block.kind {
            BlockKind::Reasoning => ItemKind::Reasoning,
            BlockKind::Text => ItemKind::Message,
            BlockKind::ToolCall { name, .. } if self.origins.get(name).is_some_and(|origin| origin.is_custom) => {
                ItemKind::Custom
            }
            BlockKind::ToolCall { .. } => ItemKind::Function,
        }
    }

    fn format_item_id(&self, kind: ItemKind, index: usize) -> String {
        format!("{}_{}{index:04x}", kind.get_names().0, self.id_suffix)
    }

    fn build_item(&self, state: &ResponseState, index: usize, is_done: bool) -> Value {
        let block = &state.blocks[index];
        let (kind, text) = (self.get_item_kind(block), if is_done { &*block.text } else { "" });
        let content = Vec::from_iter(kind.build_content_part(text).filter(|_| is_done));
        let mut item = match kind {
            ItemKind::Reasoning => json!({"type": "reasoning", "summary": [], "content": content}),
            ItemKind::Message => json!({"type": "message", "role": "assistant", "content": content}),
            ItemKind::Function => json!({"type": "function_call", "arguments": text}),
            ItemKind::Custom => json!({"type": "custom_tool_call", "input": unwrap_custom_input(text)}),
        };
        item["id"] = self.format_item_id(kind, index).into();
        item["status"] = match is_done {
            false => "in_progress",
            true if state.is_truncated() && index + 1 == state.blocks.len() => "incomplete",
            true => "completed",
        }
        .into();
        if let BlockKind::ToolCall { id, name, .. } = &block.kind {
            let origin = self.origins.get(name);
            item["call_id"] = id.clone().into();
            item["name"] = origin.map_or(name, |origin| &origin.name).clone().into();
            if let Some(namespace) = origin.and_then(|origin| origin.namespace.clone()) {
                item["namespace"] = namespace.into();
            }
        }
        item
    }

    /// The event `response.NAME` about the inside of an item.
    fn build_item_event(&self, kind: ItemKind, index: usize, name: &str, key: &str, value: impl Into<Value>) -> Value {
        let (id, value) = (self.format_item_id(kind, index), value.into());
        let mut event = json!({"type": format!("response.{name}"), "item_id": id, "output_index": index, key: value});
        if matches!(kind, ItemKind::Reasoning | ItemKind::Message) {
            event["content_index"] = 0.into();
        }
        if name.starts_with("output_text") {
            event["logprobs"] = json!([]);
        }
        event
    }

    fn build_delta_event(&self, kind: ItemKind, index: usize, text: &str) -> Value {
        self.build_item_event(kind, index, &format!("{}.delta", kind.get_names().1), "delta", text)
    }

    fn build_open_events(&self, state: &ResponseState, index: usize) -> Vec<Value> {
        let (kind, item) = (self.get_item_kind(&state.blocks[index]), self.build_item(state, index, false));
        let mut events = vec![json!({"type": "response.output_item.added", "output_index": index, "item": item})];
        events.extend(
            kind.build_content_part("")
                .map(|part| self.build_item_event(kind, index, "content_part.added", "part", part)),
        );
        events
    }

    fn build_close_events(&self, state: &ResponseState, index: usize) -> Vec<Value> {
        let block = &state.blocks[index];
        let (kind, item) = (self.get_item_kind(block), self.build_item(state, index, true));
        let (_, stem, key) = kind.get_names();
        let text = if kind == ItemKind::Custom { &unwrap_custom_input(&block.text) } else { &block.text };
        // A custom tool's input is inside JSON, and can be extracted only once that is complete.
        let mut events = Vec::from_iter((kind == ItemKind::Custom).then(|| self.build_delta_event(kind, index, text)));
        let mut done = self.build_item_event(kind, index, &format!("{stem}.done"), key, text.clone());
        if kind == ItemKind::Function {
            done["name"] = item["name"].clone();
        }
        events.push(done);
        events.extend(
            kind.build_content_part(text)
                .map(|part| self.build_item_event(kind, index, "content_part.done", "part", part)),
        );
        events.push(json!({"type": "response.output_item.done", "output_index": index, "item": item}));
        events
    }

    fn add_sequence_numbers(&mut self, mut events: Vec<Value>) -> Vec<Value> {
        for event in &mut events {
            event["sequence_number"] = self.sent_event_count.into();
            self.sent_event_count += 1;
        }
        events
    }
}

impl FormatWriter for ResponseWriter {
    fn build_response(&self, state: &ResponseState) -> Value {
        let status = if state.is_truncated() { "incomplete" } else { "completed" };
        let mut response = self.build_snapshot(state, status, state.blocks.len());
        if state.is_truncated() {
            let reason =
                if state.finish_reason == Some(FinishReason::Length) { "max_output_tokens" } else { "content_filter" };
            response["incomplete_details"] = json!({"reason": reason});
        }
        let Usage { prompt_tokens, cached_tokens, completion_tokens, reasoning_tokens } = state.usage;
        response["usage"] = json!({
            "input_tokens": prompt_tokens, "input_tokens_details": {"cached_tokens": cached_tokens, "cache_write_tokens": 0},
            "output_tokens": completion_tokens, "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
            "total_tokens": prompt_tokens.saturating_add(completion_tokens),
        });
        response
    }

    fn build_events(&mut self, state: &ResponseState, event: BlockEvent) -> Vec<Value> {
        let events = match event {
            BlockEvent::Start => {
                let response = self.build_snapshot(state, "in_progress", 0);
                ["response.created", "response.in_progress"]
                    .map(|name| json!({"type": name, "response": response}))
                    .into()
            }
            BlockEvent::Open(index) => self.build_open_events(state, index),
            BlockEvent::Add(index, text) => match self.get_item_kind(&state.blocks[index]) {
                ItemKind::Custom => Vec::new(),
                kind => vec![self.build_delta_event(kind, index, &text)],
            },
            BlockEvent::Close(index) => {
                self.closed_item_count = index + 1;
                self.build_close_events(state, index)
            }
            BlockEvent::End => {
                let name = if state.is_truncated() { "response.incomplete" } else { "response.completed" };
                vec![json!({"type": name, "response": self.build_response(state)})]
            }
        };
        self.add_sequence_numbers(events)
    }

    /// The stream's opening events if those have not been sent, since clients require `response.created` first.
    fn build_heartbeat_events(&mut self, state: &mut ResponseState) -> Vec<Value> {
        if self.sent_event_count == 0 {
            return state.take_events().into_iter().flat_map(|event| self.build_events(state, event)).collect();
        }
        let response = self.build_snapshot(state, "in_progress", self.closed_item_count);
        self.add_sequence_numbers(vec![json!({"type": "response.in_progress", "response": response})])
    }

    /// OpenAI's clients raise on the first event's `error`, and Codex reads the second.
    fn build_error_events(&mut self, state: &ResponseState, error: &ApiError) -> Vec<Value> {
        let mut event = error.body();
        event["type"] = "error".into();
        for key in ["code", "message", "param"] {
            event[key] = event["error"][key].clone();
        }
        let mut response = self.build_snapshot(state, "failed", self.closed_item_count);
        let code = if error.is_context_length_exceeded() { error.code } else { "server_error" };
        response["error"] = json!({"code": code, "message": error.message});
        self.add_sequence_numbers(vec![event, json!({"type": "response.failed", "response": response})])
    }
}
