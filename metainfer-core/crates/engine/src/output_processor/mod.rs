//! Per-request output processing: samples each token, computes its logprobs, detokenizes it and checks stop conditions.

pub(crate) mod sections;
pub(crate) mod stop_strings;

use std::collections::HashSet;
use std::sync::Arc;

use metainfer_compute::{Logits, RowSampling, SampledRow};
use metainfer_model::TextStream;

use crate::output_processor::sections::{SectionTracker, ThinkingBudget};
use crate::output_processor::stop_strings::StopFilter;
use crate::sampler::{self, Sampler, Scratch};
use crate::structured_output::GrammarMatcher;
use crate::{Alternative, Chunk, Finish, FinishReason, GenerationError, Token, Usage};

/// The model's output for one position.
pub(crate) enum RowOutput<'a, 'b> {
    /// To be sampled on the host.
    Logits(Logits<'a>, &'b mut Scratch),
    /// Sampled on the device, with the parameters of [`RequestState::get_row_sampling`].
    Sampled(SampledRow),
}

impl RowOutput<'_, '_> {
    fn get_position(&self) -> usize {
        match self {
            Self::Logits(logits, _) => logits.position,
            Self::Sampled(row) => row.position,
        }
    }

    /// Token `id`, with its log-probability and `top_logprob_count` alternatives if that is set.
    fn score_token(self, id: u32, top_logprob_count: Option<usize>) -> Result<Token, GenerationError> {
        match (self, top_logprob_count) {
            (_, None) => Ok(Token::without_logprobs(id)),
            (Self::Logits(logits, scratch), Some(count)) => {
                sampler::compute_logprobs(logits.values, id, count, scratch)
            }
            (Self::Sampled(row), Some(_)) => {
                let logprob = row.token.and(row.logprob).ok_or(GenerationError::NotFinite)?;
                // As on the host, no value is minus infinity, which JSON lacks.
                let alternatives = row.top_logprobs.into_iter().filter(|(_, logprob)| logprob.is_finite());
                let top = alternatives.map(|(id, logprob)| Alternative { id, logprob }).collect();
                Ok(Token { id, logprob: Some(logprob.max(f32::MIN)), top })
            }
        }
    }
}

pub(crate) struct RequestState {
    pub sampler: Sampler,
    pub grammar_matcher: Option<GrammarMatcher>,
    pub text: TextStream,
    /// The bit mask of `allowed_token_ids`. It is `None` under structured output.
    pub allowed_mask: Option<Vec<u32>>,
    pub sections: SectionTracker,
    pub thinking_budget: Option<ThinkingBudget>,
    pub stop_filter: StopFilter,
    pub stop_token_ids: HashSet<u32>,
    pub include_stop: bool,
    pub skip_special_tokens: bool,
    pub min_tokens: usize,
    pub end_tokens: Arc<[u32]>,
    pub ignore_eos: bool,
    pub max_tokens: usize,
    pub logprobs: Option<usize>,
    pub prompt_logprobs: Vec<Token>,
    pub usage: Usage,
}

impl RequestState {
    /// How many tokens after the next one may be sampled before that one is known.
    pub fn count_max_lookahead_tokens(&self) -> usize {
        // From the end of the thinking budget on, each mask depends on the text so far.
        let budget = self.thinking_budget.as_ref().filter(|_| self.sections.may_be_reasoning());
        let limit = budget.map_or(self.max_tokens, |budget| budget.token_count.min(self.max_tokens));
        limit.saturating_sub(self.usage.completion_tokens + 1)
    }

    /// The bit mask of the tokens that may follow `uncounted_token_count` draft or pending tokens.
    fn get_mask(&self, uncounted_token_count: usize) -> Option<&[u32]> {
        let forced_mask = self.thinking_budget.as_ref().and_then(ThinkingBudget::get_forced_mask);
        let grammar_mask =
            || self.grammar_matcher.as_ref().map(|grammar_matcher| grammar_matcher.get_mask(uncounted_token_count));
        forced_mask.or_else(grammar_mask).or(self.allowed_mask.as_deref())
    }

    /// Forces the next token of the closing tag if the reasoning has used up its budget.
    pub fn enforce_thinking_budget(&mut self) {
        let Some(budget) = &mut self.thinking_budget else { return };
        let is_exceeded = self.sections.is_reasoning() && self.usage.completion_tokens >= budget.token_count;
        // A grammar rejects the tag inside a multi-byte character.
        let grammar_mask = self.grammar_matcher.as_ref().map(|grammar_matcher| grammar_matcher.get_mask(0));
        budget.update(|id| is_exceeded && grammar_mask.is_none_or(|mask| sampler::is_allowed(mask, id)));
    }

    /// The device sampling parameters for the row at `position`. `tokens` are the prompt and the completion so far;
    /// later positions hold draft tokens or a pending token.
    pub fn get_row_sampling(&self, position: usize, tokens: &[u32]) -> RowSampling<'_> {
        if let Some(&next) = tokens.get(position + 1) {
            let top_logprob_count = Some(self.logprobs.unwrap_or(0));
            return RowSampling { forced_token: Some(next), top_logprob_count, ..RowSampling::GREEDY };
        }
        let uncounted_token_count = position + 1 - tokens.len();
        RowSampling {
            mask: self.get_mask(uncounted_token_count),
            top_logprob_count: self.logprobs,
            ..self.sampler.get_row_sampling(uncounted_token_count)
        }
    }

    /// Processes the output for one position of `tokens`, the prompt and the completion so far. The last position, or
    /// an accepted draft token after it, yields a chunk. An earlier position yields a prompt logprob.
    pub fn process_row(&mut self, output: RowOutput<'_, '_>, tokens: &[u32]) -> Result<Option<Chunk>, GenerationError> {
        if let Some(&next) = tokens.get(output.get_position() + 1) {
            self.prompt_logprobs.push(output.score_token(next, Some(self.logprobs.unwrap_or(0)))?);
            return Ok(None);
        }
        let mut chunk = Chunk { prompt_logprobs: std::mem::take(&mut self.prompt_logprobs), ..Chunk::default() };
        let reason =
            if self.max_tokens == 0 { Some(FinishReason::Length) } else { self.add_token(output, &mut chunk)? };
        chunk.finish = reason.map(|reason| Finish { reason, usage: self.usage });
        Ok(Some(chunk))
    }

    fn add_token(
        &mut self,
        mut output: RowOutput<'_, '_>,
        chunk: &mut Chunk,
    ) -> Result<Option<FinishReason>, GenerationError> {
        let id = match &mut output {
            RowOutput::Logits(logits, scratch) => self.sample_token(logits.values, scratch)?,
            RowOutput::Sampled(row) => {
                let id = row.token.ok_or(GenerationError::NotFinite)?;
                self.sampler.accept_token(id);
                id
            }
        };
        chunk.tokens.push(output.score_token(id, self.logprobs)?);
        self.usage.completion_tokens += 1;

        let can_stop = self.usage.completion_tokens > self.min_tokens;
        let token_reason = self.get_finish_reason(id, can_stop);
        let mut text = if token_reason.is_none() || self.include_stop { self.decode_token(id) } else { String::new() };
        let reason = token_reason.or((self.usage.completion_tokens == self.max_tokens).then_some(FinishReason::Length));
        if reason.is_some() {
            text += &self.text.finish();
        }
        let stop = self.filter_text(&text, reason.is_some(), can_stop, &mut chunk.text);
        let reason = stop.map(FinishReason::StopString).or(reason);
        if reason.is_none() {
            if let Some(grammar_matcher) = &mut self.grammar_matcher {
                grammar_matcher.advance(id)?;
            }
            self.enforce_thinking_budget();
        }
        Ok(reason)
    }

    /// The finish reason, if token `id` itself ends the completion.
    fn get_finish_reason(&self, id: u32, can_stop: bool) -> Option<FinishReason> {
        if self.end_tokens.contains(&id) && !self.ignore_eos {
            Some(FinishReason::EndToken)
        } else if self.stop_token_ids.contains(&id) {
            Some(FinishReason::StopToken(id))
        } else {
            let special_text = self.text.get_skipped_text(id).filter(|_| can_stop)?;
            self.stop_filter.find_exact_match(special_text).map(FinishReason::StopString)
        }
    }

    fn decode_token(&mut self, id: u32) -> String {
        match self.text.get_skipped_text(id).filter(|_| !self.skip_special_tokens).map(str::to_owned) {
            Some(special_text) => self.text.finish() + &special_text,
            None if self.skip_special_tokens && self.end_tokens.contains(&id) => String::new(),
            None => self.text.push(id),
        }
    }

    /// Appends to `output` the text that is safe to send, and returns the stop string that ends it, if one does.
    fn filter_text(&mut self, text: &str, is_last: bool, can_stop: bool, output: &mut String) -> Option<String> {
        self.sections.push(text);
        while let Some((section, text)) = self.sections.pop(is_last) {
            let (safe_text, stop) = self.stop_filter.push(&text, section, can_stop);
            output.push_str(&safe_text);
            if let Some(stop) = stop {
                output.push_str(if self.include_stop { &stop } else { "" });
                return Some(stop);
            }
        }
        if is_last {
            output.push_str(&self.stop_filter.finish());
        }
        None
    }

    /// Leaves `logits` unchanged, since logprobs are computed from the raw logits.
    fn sample_token(&mut self, logits: &mut [f32], scratch: &mut Scratch) -> Result<u32, GenerationError> {
        let Some(mask) = self.get_mask(0) else { return self.sampler.sample_token(logits, scratch) };
        let mut masked = std::mem::take(&mut scratch.masked);
        sampler::apply_mask(mask, logits, &mut masked);
        let token_id = self.sampler.sample_token(&mut masked, scratch);
        scratch.masked = masked;
        token_id
    }
}
