//! Parses a request body into engine requests. Validates types and API limits; the engine validates sampling ranges.

use std::collections::BTreeMap;

use metainfer_engine::{Prompt, Request, Sampling, TruncationSide};
use serde_json::{Value, json};

use super::constraint::Constraint;
use super::messages::convert_messages;
use super::tools::Tools;
use crate::protocol::body::{RequestBody, Stop};
use crate::protocol::error::{ApiError, create_excerpt};
use crate::protocol::fields::Field;
use crate::protocol::request::{DEFAULT_MAX_TOKENS, Endpoint, MAX_STOP_BYTES};
use crate::protocol::request_fields::{check_built_in, read_aliased, read_reasoning_effort, read_thinking_flag};

const MAX_LOGPROBS: usize = 20;
/// Per API request: `n` times the prompt count.
const MAX_CHOICES: usize = 128;
// Each choice has its own copy of the request, so these are bounded before copies are made.
const MAX_STOPS: usize = 64;
const MAX_BIASES: usize = 1 << 16;
const MAX_COPIED_BYTES: usize = 16 << 20;

/// A validated request body, independent of the model.
#[derive(Debug, PartialEq)]
pub(super) struct ParsedRequest {
    /// One for each choice, in the order of their indexes: all of the first prompt's, then the next one's.
    pub requests: Vec<Request>,
    pub options: OutputOptions,
    pub tools: Option<Tools>,
    pub constraint: Option<Constraint>,
}

/// The request fields that control the response encoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct OutputOptions {
    pub endpoint: Endpoint,
    pub choices_per_prompt: usize,
    pub stream: bool,
    pub include_reasoning: bool,
    pub echo: bool,
    pub logprobs: bool,
    pub tokens_as_ids: bool,
}

impl ParsedRequest {
    pub fn read(endpoint: Endpoint, typed: &RequestBody, body_bytes: usize) -> Result<Self, ApiError> {
        let body = &Field::root(&typed.extra);
        check_built_in(body, endpoint)?;
        let n = read_aliased(body, "n", |field| read_choice_count(field, body_bytes))?.unwrap_or(1);
        if body.optional("best_of", Field::count)?.is_some_and(|count| count > n) {
            return Err(body.required("best_of")?.unsupported("the best of more than `n` answers"));
        }
        let tools = if endpoint == Endpoint::Chat { Tools::read(typed)? } else { None };
        let constraint = Constraint::read(body)?;

        let mut common = read_common_fields(typed, body)?;
        let limit = typed.read_max_tokens()?.or((endpoint == Endpoint::Completions).then_some(DEFAULT_MAX_TOKENS));
        common.max_tokens = limit.filter(|&limit| limit != usize::MAX);
        let echo = endpoint == Endpoint::Completions && body.flag("echo")?;
        let prompts = match endpoint {
            Endpoint::Chat => {
                read_chat_fields(body, &mut common)?;
                if tools.is_some() {
                    common.template_variables.insert("tools".to_owned(), json!(typed.tools));
                }
                vec![Prompt::Chat(convert_messages(typed)?)]
            }
            Endpoint::Completions => {
                common.logprobs = body.optional("logprobs", read_completion_logprobs)?.flatten();
                common.prompt_logprobs = echo && common.logprobs.is_some();
                common.suffix =
                    body.optional("suffix", Field::text)?.filter(|text| !text.is_empty()).map(str::to_owned);
                read_prompts(&body.required("prompt")?, n)?
            }
        };

        let stream = body.validate("stream", &typed.stream)? == Some(&true);
        if let Some(options) = body.validate("stream_options", &typed.stream_options)? {
            body.locate("stream_options", &options.extra).validate("include_usage", &options.include_usage)?;
        }
        let options = OutputOptions {
            endpoint,
            choices_per_prompt: n,
            stream,
            include_reasoning: body.optional("include_reasoning", Field::boolean)?.unwrap_or(true),
            echo,
            logprobs: common.logprobs.is_some(),
            tokens_as_ids: body.flag("return_tokens_as_token_ids")?,
        };
        let choices = prompts.into_iter().flat_map(|prompt| std::iter::repeat_n(prompt, n).zip(0..));
        let requests = choices.map(|(prompt, index)| {
            let mut request = common.clone();
            request.prompt = prompt;
            request.sampling.seed = common.sampling.seed.map(|seed| seed.wrapping_add(index));
            request
        });
        Ok(Self { requests: requests.collect(), options, tools, constraint })
    }
}

fn read_choice_count(field: &Field, body_bytes: usize) -> Result<usize, ApiError> {
    let n = field.count_between(1, MAX_CHOICES)?;
    if n > 1 && body_bytes.saturating_mul(n) > MAX_COPIED_BYTES {
        return Err(field.invalid(&format!("times the size of the body must be at most {MAX_COPIED_BYTES} bytes")));
    }
    Ok(n)
}

/// A request without a prompt, with the fields that both routes take.
fn read_common_fields(typed: &RequestBody, body: &Field) -> Result<Request, ApiError> {
    let read_side = |field: &Field| match field.text()? {
        "left" => Ok(TruncationSide::Left),
        "right" => Ok(TruncationSide::Right),
        _ => Err(field.expected("left or right")),
    };
    let mut request = Request::tokens([]);
    request.sampling = read_sampling(typed, body)?;
    request.min_tokens = body.optional("min_tokens", Field::count)?.unwrap_or(0);
    request.stop = read_stops(typed, body)?;
    request.stop_token_ids = body.optional("stop_token_ids", read_token_ids)?.unwrap_or_default();
    request.include_stop_str_in_output =
        read_aliased(body, "include_stop_str_in_output", Field::boolean)?.unwrap_or(false);
    request.skip_special_tokens = body.optional("skip_special_tokens", Field::boolean)?.unwrap_or(true);
    request.allowed_token_ids = body.optional("allowed_token_ids", read_token_ids)?;
    request.ignore_eos = body.flag("ignore_eos")?;
    request.add_special_tokens = body.optional("add_special_tokens", Field::boolean)?;
    request.truncate_prompt_tokens = body.optional("truncate_prompt_tokens", Field::read_limit)?;
    request.truncation_side = body.optional("truncation_side", read_side)?.unwrap_or_default();
    request.bypasses_prefix_cache = read_aliased(body, "cache_salt", |field| Ok(field.value != ""))?.unwrap_or(false);
    Ok(request)
}

fn read_chat_fields(body: &Field, request: &mut Request) -> Result<(), ApiError> {
    request.logprobs = read_chat_logprobs(body)?;
    request.reasoning_effort = read_reasoning_effort(body)?;
    request.thinking_token_budget =
        read_aliased(body, "thinking_token_budget", Field::read_limit)?.filter(|&budget| budget != usize::MAX);
    request.continue_final_message = body.flag("continue_final_message")?;
    let add_generation_prompt = body.optional("add_generation_prompt", Field::boolean)?;
    if request.continue_final_message && add_generation_prompt == Some(true) {
        return Err(body.required("add_generation_prompt")?.invalid("cannot be true with `continue_final_message`"));
    }
    let documents = body.optional("documents", |field| Ok((field.items()?.len() > 0).then(|| field.value.clone())))?;

    request.template_variables = body.optional("chat_template_kwargs", Field::object)?.cloned().unwrap_or_default();
    for (name, value) in [
        ("enable_thinking", read_thinking_flag(body)?.map(Value::from)),
        ("add_generation_prompt", add_generation_prompt.map(Value::from)),
        ("documents", documents.flatten()),
    ] {
        if let Some(value) = value {
            request.template_variables.entry(name).or_insert(value);
        }
    }
    Ok(())
}

fn read_token_ids(field: &Field) -> Result<Vec<u32>, ApiError> {
    field.items()?.map(|item| item.token_id()).collect()
}

fn read_sampling(typed: &RequestBody, body: &Field) -> Result<Sampling, ApiError> {
    let read_float = |key, number| body.read_scalar(key, number, |field| field.number());
    // vLLM's clients turn top-k off with -1.
    let read_top_k = |field: &Field| if field.integer() == Some(-1) { Ok(0) } else { field.count() };
    let mut sampling = Sampling::default();
    sampling.temperature = read_float("temperature", &typed.temperature)?;
    sampling.top_k = body.read_scalar("top_k", &typed.top_k, read_top_k)?;
    sampling.top_p = read_float("top_p", &typed.top_p)?;
    sampling.min_p = read_float("min_p", &typed.min_p)?;
    sampling.repetition_penalty = read_aliased(body, "repetition_penalty", Field::number)?;
    sampling.presence_penalty = read_float("presence_penalty", &typed.presence_penalty)?;
    sampling.frequency_penalty = read_float("frequency_penalty", &typed.frequency_penalty)?;
    sampling.logit_bias = body.optional("logit_bias", read_logit_bias)?.unwrap_or_default();
    sampling.seed = body.read_scalar("seed", &typed.seed, read_seed)?.flatten();
    Ok(sampling)
}

/// -1 is random, as in vLLM and llama.cpp. Another negative seed wraps around.
fn read_seed(field: &Field) -> Result<Option<u64>, ApiError> {
    let seed = field.integer().ok_or_else(|| field.expected("a whole number"))?;
    Ok((seed != -1).then_some(seed as u64))
}

fn read_logit_bias(field: &Field) -> Result<BTreeMap<u32, f32>, ApiError> {
    // llama.cpp's clients send an empty list for none.
    if field.value.as_array().is_some_and(Vec::is_empty) {
        return Ok(BTreeMap::new());
    }
    let entries = field.object()?;
    if entries.len() > MAX_BIASES {
        return Err(field.invalid(&format!("has {} entries, and the limit is {MAX_BIASES}", entries.len())));
    }
    let mut biases = BTreeMap::new();
    for key in entries.keys() {
        let invalid_key = |_| field.invalid(&format!("must have token ids as keys, not {:?}", create_excerpt(key)));
        let id = key.parse().map_err(invalid_key)?;
        biases.extend(field.optional(key, Field::number)?.map(|bias| (id, bias)));
    }
    Ok(biases)
}

fn read_stops(typed: &RequestBody, body: &Field) -> Result<Vec<String>, ApiError> {
    let Some(stop) = body.validate("stop", &typed.stop)? else { return Ok(Vec::new()) };
    let (stops, field) = (stop.as_slice(), body.locate("stop", &Value::Null));
    if stops.len() > MAX_STOPS {
        return Err(field.invalid(&format!("has {} strings, and the limit is {MAX_STOPS}", stops.len())));
    }
    if let Some(index) = stops.iter().position(|stop| stop.len() > MAX_STOP_BYTES) {
        let field = if let Stop::List(_) = stop { field.locate_item(index, &Value::Null) } else { field };
        return Err(field.invalid(&format!("has {} bytes, and the limit is {MAX_STOP_BYTES}", stops[index].len())));
    }
    // Clients send an empty string for an unset stop sequence.
    Ok(stops.iter().filter(|stop| !stop.is_empty()).cloned().collect())
}

fn read_chat_logprobs(body: &Field) -> Result<Option<usize>, ApiError> {
    let is_enabled = body.flag("logprobs")?;
    let top = body.optional("top_logprobs", |field| match field.count_between(0, MAX_LOGPROBS)? {
        1.. if !is_enabled => Err(field.invalid("needs `logprobs` to be true")),
        top => Ok(top),
    })?;
    Ok(is_enabled.then_some(top.unwrap_or(0)))
}

/// A count on this route, though some clients send chat's boolean.
fn read_completion_logprobs(field: &Field) -> Result<Option<usize>, ApiError> {
    match field.value {
        Value::Bool(is_enabled) => Ok(is_enabled.then_some(0)),
        _ => field.count_between(0, MAX_LOGPROBS).map(Some),
    }
}

fn read_prompts(field: &Field, n: usize) -> Result<Vec<Prompt>, ApiError> {
    match field.value.as_array() {
        Some(items) if items.is_empty() => Err(field.invalid("must not be an empty list")),
        Some(items) if !items[0].is_number() => {
            if items.len() * n > MAX_CHOICES {
                let reason = format!("with `n` asks for {} answers, and the limit is {MAX_CHOICES}", items.len() * n);
                return Err(field.invalid(&reason));
            }
            field.items()?.map(|item| read_prompt(&item)).collect()
        }
        _ => Ok(vec![read_prompt(field)?]),
    }
}

fn read_prompt(field: &Field) -> Result<Prompt, ApiError> {
    match field.value {
        Value::String(text) => Ok(Prompt::Text(text.clone())),
        Value::Array(_) => read_token_ids(field).map(Prompt::Tokens),
        _ => Err(field.expected("a string or a list of token ids")),
    }
}

#[cfg(test)]
mod tests;
