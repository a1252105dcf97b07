//! Splits a streamed chat completion into content, reasoning and tool calls. Stop strings apply only to content, and a
//! thinking budget only to reasoning.

use crate::Thinking;
use crate::sampler::create_mask;

const THINK_START: &str = "<think>";
pub(crate) const THINK_END: &str = "</think>";
const CALL_START: &str = "<tool_call>";
const CALL_END: &str = "</tool_call>";

/// A part of a completion. Reasoning and a tool call include their tags and the white space that follows them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Section {
    Content,
    Reasoning,
    ToolCall,
}

impl Section {
    /// A stop string that contains a tag of this section is meant for it.
    pub fn applies_stop_string(self, string: &str) -> bool {
        match self {
            Self::Content => true,
            Self::Reasoning => string.contains(THINK_START) || string.contains(THINK_END),
            Self::ToolCall => string.contains(CALL_START) || string.contains(CALL_END),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// A think block may open.
    Start,
    Inside(Section),
    /// In the newlines after the closing tag.
    After(Section),
}

pub(crate) struct SectionTracker {
    state: State,
    has_tools: bool,
    /// Text that has not been assigned to a section yet.
    pending: String,
}

impl SectionTracker {
    pub fn new(thinking: Thinking, has_tools: bool) -> Self {
        let state = match thinking {
            Thinking::Off => State::Inside(Section::Content),
            Thinking::Possible => State::Start,
            Thinking::Open => State::Inside(Section::Reasoning),
        };
        Self { state, has_tools, pending: String::new() }
    }

    pub fn is_reasoning(&self) -> bool {
        self.state == State::Inside(Section::Reasoning)
    }

    pub fn may_be_reasoning(&self) -> bool {
        self.state == State::Start || self.is_reasoning()
    }

    pub fn push(&mut self, text: &str) {
        self.pending.push_str(text);
    }

    /// The next span of one section. Text that could begin a tag is held back, unless `is_last`.
    pub fn pop(&mut self, is_last: bool) -> Option<(Section, String)> {
        loop {
            let (section, length, next_state) = self.scan_pending(is_last)?;
            self.state = next_state.unwrap_or(self.state);
            if length > 0 {
                return Some((section, self.pending.drain(..length).collect()));
            }
            next_state?;
        }
    }

    /// The section and the length of the span that `pending` starts with, and the state after it if that differs.
    fn scan_pending(&self, is_last: bool) -> Option<(Section, usize, Option<State>)> {
        let (text, content) = (self.pending.as_str(), Some(State::Inside(Section::Content)));
        let count_safe_bytes = |tag: &str| {
            let partial_length = (1..tag.len()).rev().find(|&length| !is_last && text.ends_with(&tag[..length]));
            text.len() - partial_length.unwrap_or(0)
        };
        Some(match self.state {
            State::Start => match text.trim_start() {
                rest if rest.starts_with(THINK_START) => {
                    (Section::Reasoning, 0, Some(State::Inside(Section::Reasoning)))
                }
                rest if THINK_START.starts_with(rest) && !is_last => return None,
                _ => (Section::Content, 0, content),
            },
            State::Inside(Section::Content) if !self.has_tools => (Section::Content, text.len(), None),
            State::Inside(Section::Content) => match text.find(CALL_START) {
                Some(start) => match text[start + CALL_START.len()..].trim_start().chars().next() {
                    Some('{' | '[' | '<') => (Section::Content, start, Some(State::Inside(Section::ToolCall))),
                    None if !is_last => (Section::Content, start, None),
                    // The tag is only mentioned.
                    _ => (Section::Content, start + CALL_START.len(), None),
                },
                None => (Section::Content, count_safe_bytes(CALL_START), None),
            },
            State::Inside(section) => {
                let tag = if section == Section::Reasoning { THINK_END } else { CALL_END };
                match text.find(tag) {
                    Some(start) => (section, start + tag.len(), Some(State::After(section))),
                    None => (section, count_safe_bytes(tag), None),
                }
            }
            State::After(section) => {
                let rest = text.trim_start_matches(['\n', '\r']);
                (section, text.len() - rest.len(), content.filter(|_| !rest.is_empty()))
            }
        })
    }
}

/// Closes a think block by forcing the tokens of its closing tag.
pub(crate) struct ThinkingBudget {
    pub token_count: usize,
    closing_tokens: Vec<u32>,
    vocabulary_size: usize,
    /// How many of `closing_tokens` have been forced in a row.
    forced_count: usize,
    forced_mask: Option<Vec<u32>>,
}

impl ThinkingBudget {
    pub fn new(token_count: usize, closing_tokens: Vec<u32>, vocabulary_size: usize) -> Self {
        Self { token_count, closing_tokens, vocabulary_size, forced_count: 0, forced_mask: None }
    }

    pub fn get_forced_mask(&self) -> Option<&[u32]> {
        self.forced_mask.as_deref()
    }

    /// Called before each token. Forces the next one of the closing tag if `should_force` accepts its id.
    pub fn update(&mut self, should_force: impl FnOnce(u32) -> bool) {
        let id = self.closing_tokens.get(self.forced_count).copied().filter(|&id| should_force(id));
        self.forced_count = if id.is_some() { self.forced_count + 1 } else { 0 };
        self.forced_mask = id.map(|id| create_mask(&[id], self.vocabulary_size));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn content_is_independent_of_chunk_boundaries() {
        for (thinking, text, expected) in [
            (Thinking::Possible, "\n<think>a<b</think>\n\n<c>\n<tool_call>\n{d</tool_call>\n猫<tool", "<c>\n猫<tool"),
            (Thinking::Possible, " <thin air</think>", " <thin air</think>"),
            (Thinking::Possible, "\n<thi", "\n<thi"),
            (Thinking::Off, "Use `<tool_call>` tags.<tool_call> ", "Use `<tool_call>` tags.<tool_call> "),
            (Thinking::Open, "a<tool_call></thi", ""),
            (Thinking::Off, "<think>a</think>", "<think>a</think>"),
        ] {
            for seed in 0..50 {
                let mut random = fastrand::Rng::with_seed(seed);
                let (mut tracker, mut remaining) = (SectionTracker::new(thinking, true), text);
                let (mut all_text, mut content) = (String::new(), String::new());
                while !remaining.is_empty() {
                    let piece;
                    (piece, remaining) = remaining.split_at(remaining.floor_char_boundary(random.usize(..12)));
                    tracker.push(piece);
                    while let Some((section, span)) = tracker.pop(remaining.is_empty()) {
                        all_text += &span;
                        content += if section == Section::Content { &span } else { "" };
                    }
                }
                assert_eq!((&*all_text, &*content), (text, expected), "seed {seed}");
            }
        }
    }
}
