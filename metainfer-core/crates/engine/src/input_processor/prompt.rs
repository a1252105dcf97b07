//! The request options that shape a prompt: reasoning effort, message continuation, fill-in-the-middle, special tokens
//! and truncation.

use std::borrow::Cow;
use std::sync::Arc;

use metainfer_model::conversation::{SystemRole, fold_system_messages};
use metainfer_model::{ChatTemplate, ModelError, RenderedChat, Tokenizer};
use serde_json::Value;

use super::InputProcessor;
use crate::{Prompt, Request, RequestError, TruncationSide};

/// The markers before the prefix, the suffix and the middle: of Qwen and CodeGemma, StarCoder, SantaCoder and DeepSeek.
const INFILL_MARKERS: [[&str; 3]; 4] = [
    ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
    ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
    ["<fim-prefix>", "<fim-suffix>", "<fim-middle>"],
    ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
];
/// Tokens with which a model ends the middle, though an instruct model does not list them as end tokens.
const INFILL_END_TOKENS: [&str; 7] =
    ["<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "<|file_separator|>", "<file_sep>", "<fim_pad>"];

/// Whether two requests have the same prompt tokens.
pub(crate) fn has_same_prompt(first: &Request, second: &Request) -> bool {
    let [first, second] = [first, second].map(|request| {
        let chat_options =
            (request.omits_default_system_message, request.reasoning_effort, request.continue_final_message);
        let truncation =
            request.truncate_prompt_tokens.map(|limit| (limit, request.truncation_side, request.max_tokens));
        let token_options = (&request.suffix, request.add_special_tokens, truncation);
        (&request.prompt, &request.template_variables, chat_options, token_options)
    });
    first == second
}

/// Rejects an option that does not apply to this kind of prompt.
pub(crate) fn check_prompt_options(request: &Request) -> Result<(), RequestError> {
    if request.suffix.is_some() && !matches!(request.prompt, Prompt::Text(_)) {
        return Err(RequestError::invalid("suffix", "it requires a text prompt"));
    }
    if request.suffix.is_some() && request.truncate_prompt_tokens.is_some() {
        return Err(RequestError::invalid("truncate_prompt_tokens", "it would remove the markers that `suffix` adds"));
    }
    let chat_options = [
        ("continue_final_message", request.continue_final_message),
        ("reasoning_effort", request.reasoning_effort.is_some()),
        ("thinking_token_budget", request.thinking_token_budget.is_some()),
    ];
    match chat_options.into_iter().find(|&(_, is_set)| is_set && !matches!(request.prompt, Prompt::Chat(_))) {
        Some((field, _)) => Err(RequestError::invalid(field, "it requires a chat")),
        None => Ok(()),
    }
}

/// Renders `messages` with the options of `request`. If the template rejects or drops their order of roles, system
/// messages are folded into user messages.
pub(crate) fn render_chat(
    template: &ChatTemplate,
    tokenizer: &Tokenizer,
    mut messages: Vec<Value>,
    request: &Request,
) -> Result<RenderedChat, ModelError> {
    let mut variables = Cow::Borrowed(&request.template_variables);
    if let Some(effort) = request.reasoning_effort {
        let effort_variable = template.find_effort_variable(tokenizer, effort);
        let variables = variables.to_mut();
        variables.entry("enable_thinking").or_insert(effort.enables_thinking().into());
        if let Some((name, level)) = effort_variable {
            variables.entry(name).or_insert(level.as_str().into());
        }
    }
    // The prompt ends where this marker appears. The space after it shows whether the template trims the message.
    let end_marker = request.continue_final_message.then(|| format!("{:032x}", fastrand::u128(..)));
    if let (Some(marker), Some(last)) = (&end_marker, messages.last_mut()) {
        last["content"] = format!("{}{marker} ", last["content"].as_str().unwrap_or_default()).into();
        variables.to_mut().insert("add_generation_prompt".into(), false.into());
    }
    let has_late_system_message = messages.iter().skip(1).any(|message| message["role"] == "system");
    if has_late_system_message && !template.renders_late_system_message(tokenizer) {
        messages = fold_system_messages(&messages, SystemRole::First);
    }

    let render = if request.omits_default_system_message {
        ChatTemplate::render_without_default_system
    } else {
        ChatTemplate::render
    };
    let chat = render(template, tokenizer, &messages, &variables).or_else(|error| {
        let variants = [SystemRole::First, SystemRole::Unsupported].into_iter();
        let mut variants =
            variants.map(|role| fold_system_messages(&messages, role)).filter(|folded| *folded != messages);
        variants.find_map(|folded| render(template, tokenizer, &folded, &variables).ok()).ok_or(error)
    })?;
    match end_marker {
        Some(marker) => chat.truncate_at_marker(&marker),
        None => Ok(chat),
    }
}

impl InputProcessor {
    /// `prefix`, laid out for fill-in-the-middle if there is a `suffix`.
    pub fn format_infill_prompt<'a>(
        &self,
        prefix: &'a str,
        suffix: Option<&str>,
    ) -> Result<Cow<'a, str>, RequestError> {
        let Some(suffix) = suffix else { return Ok(prefix.into()) };
        let is_known = |markers: &[&str; 3]| markers.iter().all(|marker| self.tokenizer.token_to_id(marker).is_some());
        let reason = "the model's vocabulary has no fill-in-the-middle tokens, such as `<|fim_prefix|>`";
        let [prefix_marker, suffix_marker, middle_marker] =
            INFILL_MARKERS.into_iter().find(is_known).ok_or_else(|| RequestError::invalid("suffix", reason))?;
        Ok([prefix_marker, prefix, suffix_marker, suffix, middle_marker].concat().into())
    }

    pub fn list_end_tokens(&self, request: &Request) -> Arc<[u32]> {
        if request.suffix.is_none() {
            return self.end_tokens.clone();
        }
        let infill_ends = INFILL_END_TOKENS.iter().filter_map(|token| self.tokenizer.token_to_id(token));
        self.end_tokens.iter().copied().chain(infill_ends).collect()
    }

    /// Applies `add_special_tokens` and `truncate_prompt_tokens`.
    pub fn adjust_prompt_tokens(&self, request: &Request, tokens: Vec<u32>) -> Result<Vec<u32>, RequestError> {
        let mut tokens = match (&request.prompt, request.add_special_tokens) {
            (Prompt::Text(_), Some(false)) => self.strip_special_tokens(tokens)?,
            (Prompt::Chat(_), Some(true)) => {
                let (leading, trailing) = self.find_added_tokens()?;
                [leading, tokens, trailing].concat()
            }
            _ => tokens,
        };
        let limit = match request.truncate_prompt_tokens {
            None => return Ok(tokens),
            Some(0) => return Err(RequestError::invalid("truncate_prompt_tokens", "it must be at least 1")),
            Some(usize::MAX) => self.max_seq.saturating_sub(request.max_tokens.unwrap_or(1)).max(1),
            Some(limit) => limit,
        };
        match request.truncation_side {
            TruncationSide::Left => drop(tokens.drain(..tokens.len().saturating_sub(limit))),
            TruncationSide::Right => tokens.truncate(limit),
        }
        Ok(tokens)
    }

    /// `tokens` without those that the tokenizer adds to every text.
    pub fn strip_special_tokens(&self, tokens: Vec<u32>) -> Result<Vec<u32>, RequestError> {
        let (leading, trailing) = self.find_added_tokens()?;
        let inner = tokens.strip_prefix(&leading[..]).and_then(|rest| rest.strip_suffix(&trailing[..]));
        Ok(inner.map(<[u32]>::to_vec).unwrap_or(tokens))
    }

    /// The tokens that the tokenizer adds before and after every text.
    fn find_added_tokens(&self) -> Result<(Vec<u32>, Vec<u32>), RequestError> {
        let encode = |text| self.tokenizer.encode(text).map_err(|error| RequestError::invalid("prompt", error));
        let (mut added, sample) = (encode("")?, encode("a")?);
        let trailing = added.split_off(added.iter().zip(&sample).take_while(|(first, second)| first == second).count());
        Ok((added, trailing))
    }
}
