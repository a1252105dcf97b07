//! Input processing on the caller's thread: renders, tokenizes and validates a request, and turns it into a job.

mod prompt;
mod reasoning;

use std::sync::{Arc, OnceLock};

use metainfer_compute::MAX_TOP_LOGPROBS;
use metainfer_model::{ChatTemplate, SamplingDefaults, Tokenizer};
use metainfer_util::preparation::check_budget;
use serde_json::Value;

use self::prompt::{check_prompt_options, has_same_prompt, render_chat};
use crate::output_processor::RequestState;
use crate::output_processor::stop_strings::StopFilter;
use crate::sampler::{Sampler, SamplingParams, create_mask};
use crate::scheduler::SequenceSpec;
use crate::structured_output::{Budget, Grammar, GrammarMatcher, GrammarVocabulary, Unsupported, create_json_rule};
use crate::{Message, Prompt, Request, RequestError, Thinking, Token, Usage};

/// A text up to this size is tokenized in full, so that a context length error can give its exact token count.
const MAX_EXACT_COUNT_BYTES: usize = 256 << 10;
/// A prompt is tokenized in full before it is truncated, so it may exceed the context by at most this many tokens.
const MAX_TRUNCATED_TOKENS: usize = 1 << 18;
/// An upper bound on the tokens that a chat template adds after the last message.
const MAX_GENERATION_PROMPT_TOKENS: usize = 32;
/// The assumed maximum length of a question that follows a long document.
const MAX_QUESTION_TOKENS: usize = 256;

/// A validated request.
pub(crate) struct Job {
    pub spec: SequenceSpec,
    pub request_state: RequestState,
}

pub(crate) struct InputProcessor {
    pub tokenizer: Tokenizer,
    pub template: Result<ChatTemplate, String>,
    pub end_tokens: Arc<[u32]>,
    pub sampling: SamplingDefaults,
    pub vocabulary: usize,
    pub max_seq: usize,
    pub prefix_reuse: bool,
    /// Built for the first request that has a grammar.
    pub grammar_vocabulary: OnceLock<Result<GrammarVocabulary, String>>,
}

impl InputProcessor {
    pub fn create_jobs(&self, requests: &[Request]) -> Result<Vec<Job>, RequestError> {
        let same_prompt = |a: &Request, b: &Request| {
            has_same_prompt(a, b) && (&a.json_schema, &a.grammar) == (&b.json_schema, &b.grammar)
        };
        let mut jobs = Vec::new();
        for group in requests.chunk_by(same_prompt) {
            let prompt = self.tokenize(&group[0])?;
            let prompt = self.adjust_prompt_tokens(&group[0], prompt)?;
            let first = jobs.len();
            for request in group {
                check_budget().map_err(|error| RequestError::invalid("prompt", error))?;
                jobs.push(self.create_job(request, prompt.clone())?);
            }
            let Some(grammar_matcher) = self.create_grammar_matcher(group, &prompt)? else { continue };
            for job in &mut jobs[first..] {
                job.request_state.grammar_matcher = Some(grammar_matcher.clone_at_start());
            }
        }
        Ok(jobs)
    }

    /// The matcher for a `group` of requests with the same prompt and grammar, if they have a grammar.
    fn create_grammar_matcher(
        &self,
        group: &[Request],
        prompt: &[u32],
    ) -> Result<Option<GrammarMatcher>, RequestError> {
        let grammar = match (&group[0].grammar, &group[0].json_schema) {
            (Some(grammar), _) => grammar.clone(),
            (None, Some(schema)) => {
                let rule = create_json_rule(schema, schema, Unsupported::Reject, &mut Budget::default());
                let rule = rule.map_err(|reason| RequestError::invalid("json_schema", reason))?;
                Grammar { field: "json_schema", rules: format!("completion: {rule}").into(), allows_stops: false }
            }
            (None, None) => return Ok(None),
        };
        if group.iter().any(|request| request.ignore_eos) {
            return Err(RequestError::invalid("ignore_eos", "it cannot be combined with a schema or a grammar"));
        }
        if group.iter().any(|request| request.allowed_token_ids.is_some()) {
            return Err(RequestError::invalid("allowed_token_ids", "it cannot be combined with a schema or a grammar"));
        }
        let thinking =
            if matches!(group[0].prompt, Prompt::Chat(_)) { self.detect_thinking(prompt) } else { Thinking::Off };
        let create_vocabulary = || GrammarVocabulary::new(&self.tokenizer, self.vocabulary, &self.end_tokens);
        let vocabulary = self.grammar_vocabulary.get_or_init(create_vocabulary).as_ref().map_err(String::clone);
        let matcher = vocabulary.and_then(|vocabulary| vocabulary.create_grammar_matcher(&grammar, thinking));
        matcher.map(Some).map_err(|reason| RequestError::invalid(grammar.field, reason))
    }

    /// The job for `request` with the token ids `prompt`. It has no grammar matcher yet.
    pub fn create_job(&self, request: &Request, prompt: Vec<u32>) -> Result<Job, RequestError> {
        let Some(&first) = prompt.first() else { return Err(RequestError::invalid("prompt", "it has no tokens")) };
        let max_tokens = check_length(prompt.len(), request.max_tokens, self.max_seq)?;
        self.check_ids("prompt", prompt.iter().copied())?;
        self.check_ids("logit_bias", request.sampling.logit_bias.keys().copied())?;
        if let Some(count) = request.logprobs.filter(|&count| count > MAX_TOP_LOGPROBS) {
            let reason = format!("it must be at most {MAX_TOP_LOGPROBS}, not {count}");
            return Err(RequestError::invalid("logprobs", reason));
        }
        let mut request_state = self.create_request_state(request, &prompt, max_tokens)?;
        if request.grammar.as_ref().map_or(request.json_schema.is_some(), |grammar| !grammar.allows_stops) {
            (request_state.stop_filter, request_state.stop_token_ids) = (StopFilter::new(&[])?, Default::default());
        }
        request_state.prompt_logprobs.extend(request.prompt_logprobs.then(|| Token::without_logprobs(first)));
        let first_logits_position = if request.prompt_logprobs { 0 } else { prompt.len() - 1 };
        let branch_points = predict_branch_points(&prompt, &self.end_tokens);
        let uses_prefix_cache = self.prefix_reuse && !request.bypasses_prefix_cache;
        let spec =
            SequenceSpec { tokens: prompt, first_logits_position, uses_prefix_cache, lockstep: false, branch_points };
        Ok(Job { spec, request_state })
    }

    fn create_request_state(
        &self,
        request: &Request,
        prompt: &[u32],
        max_tokens: usize,
    ) -> Result<RequestState, RequestError> {
        self.check_ids("stop_token_ids", request.stop_token_ids.iter().copied())?;
        self.check_ids("allowed_token_ids", request.allowed_token_ids.iter().flatten().copied())?;
        if request.allowed_token_ids.as_ref().is_some_and(Vec::is_empty) {
            return Err(RequestError::invalid("allowed_token_ids", "it must have at least one token id"));
        }
        if request.min_tokens > max_tokens {
            let reason =
                format!("it is {}, but the completion can have at most {max_tokens} tokens", request.min_tokens);
            return Err(RequestError::invalid("min_tokens", reason));
        }
        let end_tokens = self.list_end_tokens(request);
        let mut sampler = Sampler::new(SamplingParams::new(&request.sampling, &self.sampling)?, prompt);
        if request.min_tokens > 0 {
            let ids = end_tokens.iter().chain(&request.stop_token_ids).copied();
            sampler.suppress_tokens(ids.filter(|&id| (id as usize) < self.vocabulary), request.min_tokens);
        }
        let mut request_state = RequestState {
            sampler,
            grammar_matcher: None,
            text: self.tokenizer.stream(prompt).with_tags(matches!(request.prompt, Prompt::Chat(_))),
            allowed_mask: request.allowed_token_ids.as_deref().map(|ids| create_mask(ids, self.vocabulary)),
            sections: self.create_section_tracker(request, prompt),
            thinking_budget: self.create_thinking_budget(request)?,
            stop_filter: StopFilter::new(&request.stop)?,
            stop_token_ids: request.stop_token_ids.iter().copied().collect(),
            include_stop: request.include_stop_str_in_output,
            skip_special_tokens: request.skip_special_tokens,
            min_tokens: request.min_tokens,
            end_tokens,
            ignore_eos: request.ignore_eos,
            max_tokens,
            logprobs: request.logprobs,
            prompt_logprobs: Vec::new(),
            usage: Usage { prompt_tokens: prompt.len(), ..Usage::default() },
        };
        request_state.enforce_thinking_budget();
        Ok(request_state)
    }

    pub fn get_template(&self) -> Result<&ChatTemplate, RequestError> {
        self.template.as_ref().map_err(|reason| RequestError::invalid("messages", reason))
    }

    pub fn check_ids(&self, field: &'static str, mut ids: impl Iterator<Item = u32>) -> Result<(), RequestError> {
        let Some(id) = ids.find(|&id| id as usize >= self.vocabulary) else { return Ok(()) };
        Err(RequestError::invalid(field, format!("token {id} is outside the vocabulary of {}", self.vocabulary)))
    }

    /// An out-of-vocabulary id from the tokenizer is reported as a fault of the model directory, not of the request.
    fn tokenize(&self, request: &Request) -> Result<Vec<u32>, RequestError> {
        check_prompt_options(request)?;
        let tokens = match &request.prompt {
            Prompt::Tokens(tokens) => return Ok(tokens.clone()),
            Prompt::Text(text) => {
                let text = &self.format_infill_prompt(text, request.suffix.as_deref())?;
                self.reject_oversized_text(text, request)?;
                self.tokenizer.encode(text).map_err(|error| RequestError::invalid("prompt", error))?
            }
            Prompt::Chat(messages) => {
                let template = self.get_template()?;
                if messages.is_empty() {
                    return Err(RequestError::invalid("messages", "there must be at least one"));
                }
                let messages: Vec<Value> = messages.iter().map(Message::to_template_value).collect();
                let to_request_error = |error| RequestError::invalid("messages", error);
                let chat = render_chat(template, &self.tokenizer, messages, request).map_err(to_request_error)?;
                self.reject_oversized_text(&chat.text(), request)?;
                chat.encode(&self.tokenizer).map_err(to_request_error)?
            }
        };
        let Some(id) = tokens.iter().find(|&&id| id as usize >= self.vocabulary) else { return Ok(tokens) };
        let reason = format!(
            "the tokenizer gives it token {id}, but the weights have only {} tokens; the model directory has another \
             model's tokenizer, or tokens were added without `resize_token_embeddings`",
            self.vocabulary
        );
        Err(RequestError::invalid("prompt", reason))
    }

    /// Counts a large text's tokens only until they exceed the limit, since tokenizing megabytes takes seconds.
    fn reject_oversized_text(&self, text: &str, request: &Request) -> Result<(), RequestError> {
        if text.len() <= MAX_EXACT_COUNT_BYTES {
            return Ok(());
        }
        let max_count = self.max_seq.saturating_add(request.truncate_prompt_tokens.map_or(0, |_| MAX_TRUNCATED_TOKENS));
        let min_count = self.tokenizer.estimate_min_token_count(text, max_count);
        let prompt = min_count.map_err(|error| RequestError::invalid("prompt", error))?;
        if prompt > max_count {
            let requested = request.max_tokens.unwrap_or(0);
            return Err(RequestError::ContextLength { prompt, requested, limit: self.max_seq, exact: false });
        }
        Ok(())
    }
}

/// The positions at which later prompts are likely to diverge from `prompt`: after the first message (any system
/// prompt), before a final question, and after the last message, since reasoning templates rewrite the rest next turn.
fn predict_branch_points(prompt: &[u32], end_tokens: &[u32]) -> Vec<usize> {
    // The last token is always recomputed, for its logits.
    let Some((_, reusable)) = prompt.split_last() else { return Vec::new() };
    let mut message_ends = (1..=reusable.len()).filter(|&end| end_tokens.contains(&reusable[end - 1]));
    let first = message_ends.next();
    let last = message_ends.next_back().or(first).filter(|end| prompt.len() - end <= MAX_GENERATION_PROMPT_TOKENS);
    let last = last.unwrap_or(reusable.len());
    [first, last.checked_sub(MAX_QUESTION_TOKENS), Some(last)].into_iter().flatten().collect()
}

/// Resolves `max_tokens` for a prompt of `prompt` tokens. Fails if together they exceed `limit`.
pub(crate) fn check_length(prompt: usize, max_tokens: Option<usize>, limit: usize) -> Result<usize, RequestError> {
    if prompt.saturating_add(max_tokens.unwrap_or(1)) > limit {
        return Err(RequestError::ContextLength { prompt, requested: max_tokens.unwrap_or(0), limit, exact: true });
    }
    Ok(max_tokens.unwrap_or(limit - prompt))
}
