//! Generation. A request is prepared on the job's thread, and the binding then polls its output.

use std::collections::BTreeMap;

use futures_util::{FutureExt, StreamExt};
use metainfer_engine::{Chunk, Completion, Generation, Prompt, Request, TruncationSide};
use metainfer_model::ReasoningEffort;
use metainfer_server::openai;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::arguments::parse_value;
use super::engine::get_engine;
use super::runtime::operation::{Polled, operations};
use super::values::{parse_string, set_fields};
use super::{Error, Event, Job, Result, error};

operations! {
    "engine.chat": Detachable => complete,
    "engine.complete": Detachable => complete,
    "engine.stream": Detachable => stream_chunks,
}

/// The options of one request.
#[derive(Deserialize, JsonSchema)]
pub(super) struct RequestOptions {
    #[schemars(skip)]
    messages: Option<Value>,
    #[schemars(skip)]
    prompt: Option<Value>,
    max_tokens: Option<usize>,
    min_tokens: Option<usize>,
    temperature: Option<f32>,
    top_k: Option<usize>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    seed: Option<u64>,
    repetition_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    #[schemars(extend("python" = "Mapping[int, float]", "typescript" = "Record<number, number> | Map<number, number>"))]
    logit_bias: Option<BTreeMap<u32, f32>>,
    stop: Option<Vec<String>>,
    #[schemars(extend("typescript" = "TokenIds"))]
    stop_token_ids: Option<Vec<u32>>,
    include_stop_str_in_output: Option<bool>,
    skip_special_tokens: Option<bool>,
    #[schemars(extend("typescript" = "TokenIds"))]
    allowed_token_ids: Option<Vec<u32>>,
    /// Mapped to the nearest level that the chat template accepts.
    #[serde(default, deserialize_with = "parse_string")]
    #[schemars(with = "String", extend("enum" = ["none", "minimal", "low", "medium", "high", "xhigh", "max"]))]
    reasoning_effort: Option<ReasoningEffort>,
    thinking_token_budget: Option<usize>,
    continue_final_message: Option<bool>,
    /// The text after the completion, for fill-in-the-middle.
    suffix: Option<String>,
    add_special_tokens: Option<bool>,
    truncate_prompt_tokens: Option<usize>,
    truncation_side: Option<TruncationSide>,
    ignore_eos: Option<bool>,
    /// Returns each token's log probability, with this many alternatives.
    logprobs: Option<usize>,
    prompt_logprobs: Option<bool>,
    /// Additional variables for the chat template.
    template_variables: Option<Map<String, Value>>,
    /// Constrains the output to JSON that matches. The schema is not added to the prompt, so describe it there.
    #[schemars(with = "Option<Map<String, Value>>")]
    json_schema: Option<Value>,
}

impl RequestOptions {
    fn into_request(self) -> Result<Request> {
        let mut request = Request::new(match (self.messages, self.prompt) {
            (Some(messages), None) => Prompt::Chat(
                openai::messages(messages).map_err(|cause| Error::new(error::INVALID_VALUE, cause.message))?,
            ),
            (None, Some(Value::String(text))) => Prompt::Text(text),
            (None, Some(ids @ Value::Array(_))) => {
                Prompt::Tokens(parse_value(ids).map_err(|cause| Error::invalid_option("prompt", cause))?)
            }
            (None, Some(_)) => return Err(Error::invalid_option("prompt", "expected a string or a list of token ids")),
            _ => return Err(Error::invalid("exactly one of `messages` and `prompt` is required")),
        });
        set_fields!(self, request.sampling => temperature, top_k, top_p, min_p, seed, logit_bias);
        set_fields!(self, request.sampling => repetition_penalty, presence_penalty, frequency_penalty);
        set_fields!(self, request => max_tokens, min_tokens, ignore_eos, logprobs, prompt_logprobs, json_schema);
        set_fields!(self, request => stop, stop_token_ids, include_stop_str_in_output, skip_special_tokens);
        set_fields!(self, request => allowed_token_ids, reasoning_effort, thinking_token_budget, template_variables);
        set_fields!(self, request => continue_final_message, suffix, add_special_tokens);
        set_fields!(self, request => truncate_prompt_tokens, truncation_side);
        Ok(request)
    }
}

fn start_generation(job: &Job, options: RequestOptions) -> Result<Generation> {
    let (loaded, request) = (get_engine(job)?, options.into_request()?);
    let prompt_bytes = match &request.prompt {
        Prompt::Chat(messages) => messages.iter().map(|message| message.content.len()).sum(),
        Prompt::Text(text) => text.len(),
        Prompt::Tokens(tokens) => tokens.len(),
    };
    Ok(loaded.prepare(job, prompt_bytes, |engine| engine.generate(request.clone()))??)
}

fn complete(job: &Job, options: RequestOptions) -> Result<Polled<Completion>> {
    job.defer(start_generation(job, options)?.complete().map(Event::from_result).into_stream())
}

fn stream_chunks(job: &Job, options: RequestOptions) -> Result<Polled<Chunk>> {
    let chunks = start_generation(job, options)?.into_stream();
    job.defer(
        chunks.map(|chunk| chunk.map_or_else(|error| Event::Failed(error.into()), |chunk| Event::Item(json!(chunk)))),
    )
}
