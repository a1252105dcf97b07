//! Splits the generated text of one chat choice into reasoning, content and tool calls.

use std::sync::Arc;

use metainfer_engine::{FinishReason, Thinking};

use crate::protocol::output::{Message, ToolCall};
use crate::tool_parser::{Delta, InputState, StreamParser, ToolSet};

pub(super) struct MessageParser {
    /// `None` if the text can hold neither reasoning nor tool calls.
    parser: Option<StreamParser>,
    tool_call_count: u64,
    include_reasoning: bool,
}

impl MessageParser {
    pub fn new(thinking: Thinking, tools: Option<Arc<ToolSet>>, include_reasoning: bool) -> Self {
        let is_plain = thinking == Thinking::Off && tools.is_none();
        let parser = (!is_plain).then(|| StreamParser::new(thinking == Thinking::Open, tools));
        Self { parser, tool_call_count: 0, include_reasoning }
    }

    pub fn has_tool_calls(&self) -> bool {
        self.tool_call_count > 0
    }

    /// What `text` adds to the message, which may be nothing. A tool call is returned once it is complete.
    pub fn push_text(&mut self, text: String, reason: Option<&FinishReason>) -> Message {
        let state = match reason {
            None => InputState::Partial,
            Some(FinishReason::Length) => InputState::Truncated,
            Some(_) => InputState::Complete,
        };
        let Delta { reasoning, content, calls } = match &mut self.parser {
            Some(parser) => parser.push(&text, state),
            None => Delta { content: text, ..Delta::default() },
        };
        let tool_calls = calls.into_iter().zip(self.tool_call_count..).map(|(call, index)| {
            let id = format!("call_{:024x}", fastrand::u128(..1 << 96));
            ToolCall { index, id, name: call.name, arguments: call.arguments }
        });
        let tool_calls: Vec<_> = tool_calls.collect();
        self.tool_call_count += tool_calls.len() as u64;
        Message { reasoning: if self.include_reasoning { reasoning } else { String::new() }, text: content, tool_calls }
    }
}
