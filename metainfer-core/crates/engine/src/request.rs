//! The request types: prompts, messages and sampling parameters.

use std::collections::BTreeMap;

use metainfer_model::ReasoningEffort;
use serde_json::{Map, Value};

use crate::structured_output::Grammar;

/// A prompt and its generation parameters. Start from a constructor and set fields.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Request {
    /// The input to continue.
    pub prompt: Prompt,
    /// The maximum number of tokens to generate; 0 only prefills. By default the rest of the context.
    pub max_tokens: Option<usize>,
    /// No end token, stop token or stop string ends the completion before it has this many tokens.
    pub min_tokens: usize,
    /// The sampling parameters.
    pub sampling: Sampling,
    /// Ends the completion before the first of these. At most 64 strings of 1 to 1,024 bytes. A special token adds no
    /// text, and ends the completion if one of these is exactly its name. In a chat they are not matched inside
    /// reasoning or a tool call, unless they contain its closing tag.
    pub stop: Vec<String>,
    /// Ends the completion at the first of these tokens, even under `ignore_eos`.
    pub stop_token_ids: Vec<u32>,
    /// Keeps the stop string, or the text of the stop token, at the end of the completion.
    pub include_stop_str_in_output: bool,
    /// Omits special tokens from the completion's text. True by default.
    pub skip_special_tokens: bool,
    /// Samples only from these tokens.
    pub allowed_token_ids: Option<Vec<u32>>,
    /// Continues past the model's end tokens.
    pub ignore_eos: bool,
    /// Reports each token's log probability, with this many of the most probable alternatives (at most 20).
    pub logprobs: Option<usize>,
    /// Also reports the prompt's logprobs, for which the entire prompt is recomputed without the prefix cache.
    pub prompt_logprobs: bool,
    /// Further variables for the chat template, such as `enable_thinking`.
    pub template_variables: Map<String, Value>,
    /// Sets the template's `enable_thinking`, and its `reasoning_effort` to the nearest level that it accepts.
    /// `template_variables` take precedence.
    pub reasoning_effort: Option<ReasoningEffort>,
    /// Closes the think block of a chat completion once it has this many tokens.
    pub thinking_token_budget: Option<usize>,
    /// Continues the last message of a chat instead of starting a new one.
    pub continue_final_message: bool,
    /// The text that follows the completion, for fill-in-the-middle. The prompt must be a [`Prompt::Text`].
    pub suffix: Option<String>,
    /// Whether the tokenizer adds its own tokens, such as BOS. By default it does to a text and not to a chat.
    pub add_special_tokens: Option<bool>,
    /// Truncates the prompt to this many tokens. `usize::MAX` means as many as leave room for `max_tokens`.
    pub truncate_prompt_tokens: Option<usize>,
    /// The end of the prompt that truncation removes.
    pub truncation_side: TruncationSide,
    /// Structured output: constrains the completion to JSON that matches this schema, unless `max_tokens` or a stop
    /// string truncates it. In a chat, a reasoning model may write its think block first. The schema is not added to
    /// the prompt, so describe the expected output there.
    pub json_schema: Option<Value>,
    /// Overrides `json_schema`.
    #[doc(hidden)]
    pub grammar: Option<Grammar>,
    /// The chat template must not add a system message of its own.
    #[doc(hidden)]
    pub omits_default_system_message: bool,
    /// Neither reads from the prefix cache nor adds to it.
    #[doc(hidden)]
    pub bypasses_prefix_cache: bool,
}

impl Request {
    /// A request with the model's own defaults.
    pub fn new(prompt: Prompt) -> Self {
        Self {
            prompt,
            max_tokens: None,
            min_tokens: 0,
            sampling: Sampling::default(),
            stop: Vec::new(),
            stop_token_ids: Vec::new(),
            include_stop_str_in_output: false,
            skip_special_tokens: true,
            allowed_token_ids: None,
            ignore_eos: false,
            logprobs: None,
            prompt_logprobs: false,
            template_variables: Map::new(),
            reasoning_effort: None,
            thinking_token_budget: None,
            continue_final_message: false,
            suffix: None,
            add_special_tokens: None,
            truncate_prompt_tokens: None,
            truncation_side: TruncationSide::Left,
            json_schema: None,
            grammar: None,
            omits_default_system_message: false,
            bypasses_prefix_cache: false,
        }
    }

    /// A request for the assistant's next message.
    pub fn chat(messages: impl IntoIterator<Item = Message>) -> Self {
        Self::new(Prompt::Chat(messages.into_iter().collect()))
    }

    /// A request for the continuation of a text.
    pub fn text(text: impl Into<String>) -> Self {
        Self::new(Prompt::Text(text.into()))
    }

    /// A request for the continuation of token ids.
    pub fn tokens(tokens: impl Into<Vec<u32>>) -> Self {
        Self::new(Prompt::Tokens(tokens.into()))
    }
}

/// The end of a prompt that [`Request::truncate_prompt_tokens`] removes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum TruncationSide {
    /// Keeps the last tokens.
    #[default]
    Left,
    /// Keeps the first tokens.
    Right,
}

/// The model's input.
#[derive(Clone, Debug, PartialEq)]
pub enum Prompt {
    /// A conversation, rendered by the model's chat template. Control tokens in a message are tokenized as plain text.
    Chat(Vec<Message>),
    /// Raw text, in which control tokens are parsed.
    Text(String),
    /// Token ids, used unchanged.
    Tokens(Vec<u32>),
}

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Message {
    /// `system`, `user`, `assistant`, or any other role that the template supports.
    pub role: String,
    /// The message's text.
    pub content: String,
    /// Further fields for the template, such as `name` or `tool_calls`.
    pub extra: Map<String, Value>,
}

impl Message {
    /// A message from any role.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), extra: Map::new() }
    }

    /// A system message.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content)
    }

    /// A user message.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content)
    }

    /// An assistant message.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content)
    }

    #[doc(hidden)]
    pub fn to_template_value(&self) -> Value {
        let mut fields = Map::new();
        fields.insert("role".into(), self.role.as_str().into());
        fields.insert("content".into(), self.content.as_str().into());
        for (key, value) in &self.extra {
            fields.entry(key).or_insert_with(|| value.clone());
        }
        Value::Object(fields)
    }
}

/// Sampling parameters. An unset field takes the value in the model's `generation_config.json`, or else has no effect.
/// Penalties apply first, then the bias, temperature, top-k, top-p and min-p.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// Divides the logits: 0 to 100. 0 selects greedy decoding.
    pub temperature: Option<f32>,
    /// Keeps this many of the most probable tokens; 0 keeps all.
    pub top_k: Option<usize>,
    /// Keeps the smallest set of tokens with this cumulative probability: 0 to 1.
    pub top_p: Option<f32>,
    /// Keeps the tokens with at least this fraction of the highest probability: 0 to 1.
    pub min_p: Option<f32>,
    /// Divides the positive logits, and multiplies the negative ones, of tokens in the prompt or the completion so far:
    /// 0.01 to 100.
    pub repetition_penalty: Option<f32>,
    /// Subtracted once from the logit of each token in the completion so far: -2 to 2.
    pub presence_penalty: Option<f32>,
    /// Subtracted from a token's logit for each occurrence in the completion so far: -2 to 2.
    pub frequency_penalty: Option<f32>,
    /// Added to the logits of these token ids: -100 to 100.
    pub logit_bias: BTreeMap<u32, f32>,
    /// Makes the completion reproducible, independent of other requests. Identical requests need different seeds to get
    /// different completions.
    pub seed: Option<u64>,
}
