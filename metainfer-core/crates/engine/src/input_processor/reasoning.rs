//! Prepares a request for reasoning models: detects an open think block, and sets up the thinking budget.

use super::InputProcessor;
use crate::output_processor::sections::{SectionTracker, THINK_END, ThinkingBudget};
use crate::{Prompt, Request, RequestError, Thinking};

/// Enough for either tag and the newlines after it, at one byte per token.
const TAIL_TOKENS: usize = 16;

impl InputProcessor {
    /// Whether the completion of the chat `prompt` starts in a think block.
    pub fn detect_thinking(&self, prompt: &[u32]) -> Thinking {
        let tail = &prompt[prompt.len().saturating_sub(TAIL_TOKENS)..];
        let tail: Vec<u8> = tail.iter().flat_map(|&id| self.tokenizer.token_bytes(id)).collect();
        // A fine-tune may keep its base model's tokens under a template without think blocks.
        let is_known = self.tokenizer.token_to_id("<think>").is_some()
            || self.template.as_ref().is_ok_and(|template| template.get_tool_template_source().contains("</think>"));
        match tail.trim_ascii_end() {
            tail if tail.ends_with(b"<think>") => Thinking::Open,
            tail if tail.ends_with(b"</think>") || !is_known => Thinking::Off,
            _ => Thinking::Possible,
        }
    }

    /// Without stop strings or a thinking budget, the entire completion counts as content, so that no text is buffered.
    pub fn create_section_tracker(&self, request: &Request, prompt: &[u32]) -> SectionTracker {
        let needs_sections = !request.stop.is_empty() || request.thinking_token_budget.is_some();
        if !needs_sections || !matches!(request.prompt, Prompt::Chat(_)) {
            return SectionTracker::new(Thinking::Off, false);
        }
        let has_tools = request.template_variables.get("tools").is_some_and(|tools| !tools.is_null());
        SectionTracker::new(self.detect_thinking(prompt), has_tools)
    }

    pub fn create_thinking_budget(&self, request: &Request) -> Result<Option<ThinkingBudget>, RequestError> {
        let Some(token_count) = request.thinking_token_budget else { return Ok(None) };
        let to_request_error = |error| RequestError::invalid("thinking_token_budget", error);
        let closing_tokens = match self.tokenizer.token_to_id(THINK_END) {
            Some(id) => vec![id],
            None => self.strip_special_tokens(self.tokenizer.encode(THINK_END).map_err(to_request_error)?)?,
        };
        self.check_ids("thinking_token_budget", closing_tokens.iter().copied())?;
        Ok(Some(ThinkingBudget::new(token_count, closing_tokens, self.vocabulary)))
    }
}
