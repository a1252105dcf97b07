//! The parser's state machine: an optional think block, then content interleaved with tool calls.

use std::sync::Arc;

use super::markdown::CodeTracker;
use super::scan::{self, ParseError, Scanner};
use super::{CALL_END, CALL_START, ENFORCED_CALL_START, Enforcement, ToolCall, ToolSet, block};

const THINK_START: &str = "<think>";
const THINK_END: &str = "</think>";
/// Above this size, an incomplete call is reparsed only at its first `</tool_call>` or after growing by 1/8.
const SHORT_CALL_BYTES: usize = 256;

/// The output that was parsed since the previous `push`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Delta {
    pub reasoning: String,
    pub content: String,
    pub calls: Vec<ToolCall>,
}

/// Whether more text follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum InputState {
    Partial,
    /// Generation ended at an end token or a stop sequence.
    Complete,
    /// Generation reached the token limit.
    Truncated,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// A think block may open.
    Start,
    Reasoning,
    /// At the newlines that follow a think block.
    AfterReasoning,
    /// At the start of the content, which may consist of calls without their tags.
    Untagged,
    Content,
    /// `pending` starts with a marker.
    Call,
    /// At the whitespace and surplus closing tags that follow a call.
    AfterCall,
}

#[derive(Debug)]
pub(crate) struct StreamParser {
    tools: Option<Arc<ToolSet>>,
    phase: Phase,
    /// Buffered text that is not classified yet.
    pending: String,
    /// Trailing whitespace of the content, which is dropped if only calls follow.
    whitespace: String,
    code: CodeTracker,
    /// The length of `pending` when it was last parsed.
    parsed_length: usize,
    has_reasoning: bool,
    has_content: bool,
}

impl StreamParser {
    /// `in_reasoning` is true if the prompt has opened a think block. Without `tools`, calls stay text.
    pub fn new(in_reasoning: bool, tools: Option<Arc<ToolSet>>) -> Self {
        let phase = if in_reasoning { Phase::Reasoning } else { Phase::Start };
        Self {
            tools,
            phase,
            pending: String::new(),
            whitespace: String::new(),
            code: CodeTracker::default(),
            parsed_length: 0,
            has_reasoning: false,
            has_content: false,
        }
    }

    pub fn push(&mut self, text: &str, state: InputState) -> Delta {
        let mut delta = Delta::default();
        self.pending.push_str(text);
        if state == InputState::Partial && self.can_defer_parsing(text.len()) {
            return delta;
        }
        // Each step consumes from `pending` and returns the next phase, or `None` if it needs more input.
        while let Some(next) = match self.phase {
            Phase::Start => self.read_start(state),
            Phase::Reasoning => self.read_reasoning(state, &mut delta),
            Phase::AfterReasoning => {
                self.skip_while(|character| matches!(character, '\n' | '\r')).then_some(Phase::Untagged)
            }
            Phase::Untagged => self.read_untagged_calls(state, &mut delta),
            Phase::Content => self.read_content(state, &mut delta),
            Phase::Call => self.read_call(state, &mut delta),
            Phase::AfterCall => self.skip_after_call(state),
        } {
            self.phase = next;
        }
        self.parsed_length = self.pending.len();
        delta
    }

    /// Pushes every chunk and then the end of the input, and concatenates the deltas.
    #[cfg(any(test, fuzzing))]
    pub fn parse_chunks<'a>(mut self, chunks: impl IntoIterator<Item = &'a str>, end: InputState) -> Delta {
        let mut total = Delta::default();
        for (chunk, state) in chunks.into_iter().map(|chunk| (chunk, InputState::Partial)).chain([("", end)]) {
            let Delta { reasoning, content, calls } = self.push(chunk, state);
            total.reasoning += &reasoning;
            total.content += &content;
            total.calls.extend(calls);
        }
        total
    }

    /// Keeps the time for a long call linear in its length.
    fn can_defer_parsing(&self, added_length: usize) -> bool {
        let length = self.pending.len();
        let recent = self.pending.floor_char_boundary(length.saturating_sub(added_length + CALL_END.len() - 1));
        matches!(self.phase, Phase::Untagged | Phase::Call)
            && length > SHORT_CALL_BYTES
            && length < self.parsed_length + self.parsed_length / 8
            && (!self.pending[recent..].contains(CALL_END) || self.pending[..recent].contains(CALL_END))
    }

    fn read_start(&mut self, state: InputState) -> Option<Phase> {
        let mut scanner = Scanner(&self.pending);
        match scanner.expect(THINK_START) {
            Ok(()) => {
                self.pending = scanner.0.to_owned();
                Some(Phase::Reasoning)
            }
            Err(ParseError::Incomplete) if state == InputState::Partial => None,
            Err(_) => Some(Phase::Untagged),
        }
    }

    /// A call in a think block is only a draft, unless the model ends its turn there without closing the block.
    /// Text from a call onward is therefore buffered until the block or the turn ends.
    fn read_reasoning(&mut self, state: InputState, delta: &mut Delta) -> Option<Phase> {
        if !self.has_reasoning {
            self.skip_while(char::is_whitespace);
        }
        let text = self.pending.as_str();
        let (end, next) = match (text.find(THINK_END), state, &self.tools) {
            (Some(end), ..) => (end, Some(Phase::AfterReasoning)),
            (None, InputState::Partial, Some(_)) => (scan::find_marker(text, &[THINK_END, CALL_START]).0, None),
            (None, InputState::Partial, None) => (scan::find_marker(text, &[THINK_END]).0, None),
            (None, InputState::Complete, Some(tools)) => {
                (find_first_call(text, tools, self.code.clone()), Some(Phase::Content))
            }
            (None, ..) => (text.len(), Some(Phase::Content)),
        };
        let reasoning = text[..end].trim_end();
        delta.reasoning += reasoning;
        self.has_reasoning |= !reasoning.is_empty();
        let consumed = match next {
            None => reasoning.len(),
            Some(Phase::AfterReasoning) => end + THINK_END.len(),
            Some(_) => end,
        };
        match next {
            None => self.code.push(&self.pending[..consumed]),
            Some(_) => self.code = CodeTracker::default(),
        }
        self.pending.drain(..consumed);
        next
    }

    /// Returns whether any text is left.
    fn skip_while(&mut self, is_skipped: fn(char) -> bool) -> bool {
        let skipped = self.pending.len() - self.pending.trim_start_matches(is_skipped).len();
        self.pending.drain(..skipped);
        !self.pending.is_empty()
    }

    fn skip_after_call(&mut self, state: InputState) -> Option<Phase> {
        if !self.tools.as_ref()?.parallel {
            self.pending.clear();
        }
        let mut scanner = Scanner(&self.pending);
        scanner.skip_tags(|tag| tag.is_closing());
        let is_undecided = state == InputState::Partial && scanner.peek_tag() == Err(ParseError::Incomplete);
        self.pending = scanner.0.trim_start().to_owned();
        (!is_undecided && !self.pending.is_empty()).then_some(Phase::Content)
    }

    /// Buffers the content only while all of it could still parse as calls.
    fn read_untagged_calls(&mut self, state: InputState, delta: &mut Delta) -> Option<Phase> {
        let Some(tools) = self.tools.clone() else { return Some(Phase::Content) };
        let result = match Scanner(&self.pending).expect(CALL_START) {
            _ if tools.enforcement == Enforcement::TaggedCalls => return Some(Phase::Content),
            Ok(()) => return Some(Phase::Content),
            Err(ParseError::Malformed) if tools.enforcement == Enforcement::WholeOutput => {
                // This is the JSON of a `response_format`, whatever it contains.
                self.tools = None;
                return Some(Phase::Content);
            }
            Err(ParseError::Malformed) => block::parse_whole_message(&self.pending, &tools, state),
            Err(error) => Err(error),
        };
        match result {
            Ok(calls) => Some(self.emit_calls(calls, self.pending.len(), delta)),
            Err(ParseError::Incomplete) if state == InputState::Partial => None,
            Err(_) => Some(Phase::Content),
        }
    }

    fn read_content(&mut self, state: InputState, delta: &mut Delta) -> Option<Phase> {
        let Some(tools) = &self.tools else {
            delta.content += &std::mem::take(&mut self.pending);
            return None;
        };
        let (start, is_match) = scan::find_marker(&self.pending, tools.get_markers());
        if !is_match && state != InputState::Partial {
            self.emit_content(self.pending.len(), delta);
            delta.content += &std::mem::take(&mut self.whitespace);
            return None;
        }
        self.emit_content(start, delta);
        is_match.then_some(Phase::Call)
    }

    fn read_call(&mut self, state: InputState, delta: &mut Delta) -> Option<Phase> {
        let (tools, text) = (self.tools.as_ref()?, self.pending.as_str());
        let may_end_with_call =
            state == InputState::Partial || state == InputState::Complete && text.trim_end().ends_with(CALL_END);
        let is_mid_line = self.has_content && !self.whitespace.contains('\n');
        let is_enforced = |calls: &[ToolCall]| {
            tools.enforcement != Enforcement::TaggedCalls || calls.len() == text.matches(ENFORCED_CALL_START).count()
        };
        let result = match self.code.is_in_code() {
            // A call in code is an example, unless the model forgot to close the code and ends its turn with the call.
            true if text.starts_with(CALL_START) && may_end_with_call => {
                let calls = block::parse_whole_message(text, tools, state);
                calls.and_then(|calls| is_enforced(&calls).then_some((calls, text.len())).ok_or(ParseError::Malformed))
            }
            true => Err(ParseError::Malformed),
            false if is_mid_line && !text.starts_with(CALL_START) => Err(ParseError::Malformed),
            false => block::parse_tagged(text, tools, state),
        };
        let content_length = match result {
            Ok((calls, length)) => return Some(self.emit_calls(calls, length, delta)),
            Err(ParseError::Incomplete) if state == InputState::Partial => return None,
            // The whole text is content, since the arguments may quote a call that must not be executed.
            Err(ParseError::Incomplete) if !self.code.is_in_code() => text.len(),
            Err(_) => block::measure_rejected(text, state)?,
        };
        self.emit_content(content_length, delta);
        Some(Phase::Content)
    }

    /// Replaces the first `length` bytes with `calls`.
    fn emit_calls(&mut self, mut calls: Vec<ToolCall>, length: usize, delta: &mut Delta) -> Phase {
        if self.tools.as_ref().is_some_and(|tools| !tools.parallel) {
            calls.truncate(1);
        }
        delta.calls.extend(calls);
        self.pending.drain(..length);
        if !self.has_content {
            self.whitespace.clear();
        }
        Phase::AfterCall
    }

    /// Emits the first `length` bytes as content.
    fn emit_content(&mut self, length: usize, delta: &mut Delta) {
        let (text, space) = self.pending[..length].split_at(self.pending[..length].trim_end().len());
        if !text.is_empty() {
            delta.content += &std::mem::take(&mut self.whitespace);
            delta.content += text;
            self.has_content = true;
        }
        self.whitespace += space;
        self.code.push(&self.pending[..length]);
        self.pending.drain(..length);
    }
}

/// The index of the first call in a finished `text`, or else its length.
fn find_first_call(text: &str, tools: &ToolSet, mut code: CodeTracker) -> usize {
    let mut index = 0;
    while let Some(offset) = text[index..].find(CALL_START) {
        code.push(&text[index..index + offset]);
        index += offset;
        match block::parse_tagged(&text[index..], tools, InputState::Complete) {
            Ok(_) if !code.is_in_code() => return index,
            Err(ParseError::Incomplete) => break,
            _ => index += block::measure_rejected(&text[index..], InputState::Complete).unwrap_or(text.len() - index),
        }
    }
    text.len()
}
