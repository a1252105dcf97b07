//! Orders chat chunks into content blocks. Chat may interleave tool calls and text, whereas Responses and Anthropic
//! Messages close one block before they open the next.

use serde::de::IgnoredAny;

use super::error::ApiError;
use super::generate_id;
use super::output::{Choice, Chunk, Content, FinishReason, Message, StopReason, ToolCall, Usage};

// The response is buffered until it ends, so a backend that never stops must not exhaust memory.
const MAX_BYTES: usize = 16 << 20;
const MAX_BLOCKS: usize = 4096;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum BlockKind {
    Reasoning,
    Text,
    ToolCall { index: u64, id: String, name: String },
}

#[derive(Debug)]
pub(super) struct Block {
    pub kind: BlockKind,
    /// For a call, its arguments.
    pub text: String,
}

/// What a stream emits next. The numbers are indices into [`ResponseState::blocks`].
#[derive(Debug)]
pub(super) enum BlockEvent {
    Start,
    Open(usize),
    Add(usize, String),
    Close(usize),
    End,
}

#[derive(Debug, Default)]
pub(super) struct ResponseState {
    pub model: String,
    pub blocks: Vec<Block>,
    pub finish_reason: Option<FinishReason>,
    /// The stop string that matched, if the backend reports it.
    pub stop_string: Option<String>,
    pub usage: Usage,
    /// Blocks before this index are closed.
    current_index: usize,
    /// The length of the current block's text that is in `events`, once the block is open.
    emitted_length: Option<usize>,
    /// Buffered until text follows, since whitespace between tool calls would make empty blocks.
    pending_whitespace: String,
    total_bytes: usize,
    events: Vec<BlockEvent>,
}

impl ResponseState {
    pub fn new(model: &str) -> Self {
        Self { model: model.to_owned(), events: vec![BlockEvent::Start], ..Self::default() }
    }

    pub fn take_events(&mut self) -> Vec<BlockEvent> {
        std::mem::take(&mut self.events)
    }

    pub fn is_truncated(&self) -> bool {
        matches!(self.finish_reason, Some(FinishReason::Length | FinishReason::ContentFilter))
    }

    pub fn push_chunk(&mut self, Chunk { model, choices, usage }: Chunk) -> Result<(), ApiError> {
        if let Some(model) = model {
            (*model).clone_into(&mut self.model);
        }
        self.usage = usage.unwrap_or(self.usage);
        let Some(Choice { content, finish_reason, stop_reason, .. }) = choices.into_iter().next() else {
            return Ok(());
        };
        if finish_reason.is_some() {
            self.finish_reason = finish_reason;
            self.stop_string = if let Some(StopReason::String(stop)) = stop_reason { Some(stop) } else { None };
        }
        let Message { reasoning, text, tool_calls } = match content {
            Content::Text(_) | Content::Role => return Ok(()),
            Content::Delta(delta) => delta,
            Content::Message(message) => {
                // A complete message is a response even without a finish reason.
                self.finish_reason.get_or_insert(FinishReason::Stop);
                message
            }
        };
        for (kind, text) in [(BlockKind::Reasoning, reasoning), (BlockKind::Text, text)] {
            if !text.is_empty() {
                self.add_text(kind, &text)?;
            }
        }
        tool_calls.into_iter().try_for_each(|call| self.add_tool_call(call))
    }

    pub fn finish(&mut self) -> Result<(), ApiError> {
        if self.finish_reason.is_none() && self.blocks.is_empty() {
            return Err(ApiError::invalid_output("sent no response"));
        }
        if self.finish_reason == Some(FinishReason::Abort) {
            return Err(ApiError::invalid_output("aborted its response"));
        }
        if self.blocks.iter().any(is_unnamed_tool_call) {
            return Err(ApiError::invalid_output("sent a tool call with no name"));
        }
        if self.blocks.is_empty() && !self.pending_whitespace.is_empty() {
            self.blocks.push(Block { kind: BlockKind::Text, text: std::mem::take(&mut self.pending_whitespace) });
        }
        let is_truncated = self.is_truncated();
        for block in &mut self.blocks[self.current_index..] {
            if matches!(block.kind, BlockKind::ToolCall { .. }) && block.text.trim().is_empty() && !is_truncated {
                block.text.push_str("{}");
            }
        }
        while self.current_index < self.blocks.len() {
            self.close_block();
        }
        self.events.push(BlockEvent::End);
        Ok(())
    }

    fn add_text(&mut self, kind: BlockKind, text: &str) -> Result<(), ApiError> {
        self.count_bytes(text.len())?;
        match self.blocks.last_mut() {
            Some(last) if last.kind == kind => last.text.push_str(text),
            _ if kind == BlockKind::Reasoning => self.push_block(kind, text.to_owned())?,
            _ if text.trim().is_empty() => self.pending_whitespace.push_str(text),
            _ => {
                let text = std::mem::take(&mut self.pending_whitespace) + text;
                self.push_block(kind, text)?;
            }
        }
        self.emit_text();
        Ok(())
    }

    fn add_tool_call(&mut self, ToolCall { index, id, name, arguments }: ToolCall) -> Result<(), ApiError> {
        self.count_bytes(arguments.len() + id.len() + name.len())?;
        let has_index = |block: &Block| matches!(block.kind, BlockKind::ToolCall { index: own, .. } if own == index);
        // Some servers give every tool call the index 0. A new id with a name then starts a new call.
        let existing = self.blocks.iter().rposition(has_index).filter(|&position| match &self.blocks[position].kind {
            BlockKind::ToolCall { id: own_id, name: own_name, .. } if !own_name.is_empty() && !name.is_empty() => {
                id.is_empty() || id == *own_id
            }
            _ => true,
        });
        match existing {
            None => {
                let id = if id.is_empty() { generate_id("call") } else { id };
                self.push_block(BlockKind::ToolCall { index, id, name }, arguments)?;
            }
            Some(position) if position >= self.current_index => {
                let block = &mut self.blocks[position];
                block.text.push_str(&arguments);
                if let BlockKind::ToolCall { name: own_name, .. } = &mut block.kind
                    && own_name.is_empty()
                {
                    *own_name = name;
                }
            }
            Some(_) if arguments.trim().is_empty() => {}
            Some(_) => return Err(ApiError::invalid_output("added to a tool call whose arguments were complete")),
        }
        self.emit_text();
        Ok(())
    }

    /// Begins a block. It waits behind a call that may still get more arguments.
    fn push_block(&mut self, kind: BlockKind, text: String) -> Result<(), ApiError> {
        if self.blocks.len() == MAX_BLOCKS {
            return Err(ApiError::invalid_output(format_args!("sent a response of more than {MAX_BLOCKS} blocks")));
        }
        let is_complete = |block: &Block| match block.kind {
            BlockKind::ToolCall { .. } => {
                !is_unnamed_tool_call(block) && serde_json::from_str::<IgnoredAny>(&block.text).is_ok()
            }
            _ => true,
        };
        while self.blocks.get(self.current_index).is_some_and(is_complete) {
            self.close_block();
        }
        self.pending_whitespace.clear();
        self.blocks.push(Block { kind, text });
        Ok(())
    }

    fn emit_text(&mut self) {
        let Some(block) = self.blocks.get(self.current_index).filter(|block| !is_unnamed_tool_call(block)) else {
            return;
        };
        let length = self.emitted_length.replace(block.text.len()).unwrap_or_else(|| {
            self.events.push(BlockEvent::Open(self.current_index));
            0
        });
        if length < block.text.len() {
            self.events.push(BlockEvent::Add(self.current_index, block.text[length..].to_owned()));
        }
    }

    fn close_block(&mut self) {
        self.emit_text();
        self.events.push(BlockEvent::Close(self.current_index));
        (self.current_index, self.emitted_length) = (self.current_index + 1, None);
    }

    fn count_bytes(&mut self, bytes: usize) -> Result<(), ApiError> {
        self.total_bytes += bytes;
        if self.total_bytes > MAX_BYTES {
            Err(ApiError::invalid_output(format_args!("sent a response of over {MAX_BYTES} bytes")))
        } else {
            Ok(())
        }
    }
}

fn is_unnamed_tool_call(block: &Block) -> bool {
    matches!(&block.kind, BlockKind::ToolCall { name, .. } if name.is_empty())
}
