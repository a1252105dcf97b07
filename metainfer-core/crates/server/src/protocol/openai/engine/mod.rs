//! Runs an OpenAI request on the built-in engine: the body becomes engine requests, and their output typed chunks.

mod constraint;
mod generations;
mod grammar;
mod logprobs;
mod message;
mod messages;
mod request;
mod tools;

use std::sync::Arc;

use metainfer_engine::{Engine, Generation, Prompt};
use serde_json::Value;

pub(crate) use self::generations::Generations;
use self::grammar::create_optional_call_grammar;
use self::message::MessageParser;
use self::messages::convert_messages;
use self::request::ParsedRequest;
use crate::protocol::body::RequestBody;
use crate::protocol::error::ApiError;
use crate::protocol::json_size::check_copied_values;
use crate::protocol::request::{Endpoint, InferenceRequest};
use crate::tool_parser::{Enforcement, Syntax};

/// Starts the generations for `inference`. All validation errors are returned here, before streaming begins.
/// It tokenizes and compiles schemas, so an async caller runs it on a blocking thread.
pub(crate) fn start_generations(engine: &Engine, inference: &InferenceRequest) -> Result<Generations, ApiError> {
    check_copied_values(&inference.body)?;
    let ParsedRequest { mut requests, options, tools, constraint } =
        ParsedRequest::read(inference.endpoint, &inference.body, inference.body_bytes)?;
    let tools = tools.map(|tools| detect_syntax(engine).map(|syntax| (tools, syntax))).transpose()?;
    let grammar =
        constraint::create_grammar(constraint.as_ref(), tools.as_ref().map(|(tools, syntax)| (tools, *syntax)))?;
    // These two cannot be combined with a grammar, and `strict` alone does not require one.
    let optional_tools = tools.as_ref().filter(|_| !requests[0].ignore_eos && requests[0].allowed_token_ids.is_none());
    let (grammar, enforcement) = match grammar {
        Some(grammar) => (Some(grammar), Enforcement::WholeOutput),
        None => match optional_tools.and_then(|(tools, syntax)| create_optional_call_grammar(tools, *syntax)) {
            Some(grammar) => (Some(grammar), Enforcement::TaggedCalls),
            None => (None, Enforcement::None),
        },
    };
    for request in &mut requests {
        request.grammar.clone_from(&grammar);
        request.omits_default_system_message = inference.is_system_stripped;
        // An empty system message suppresses the template's default on other servers. The engine does not need it.
        if inference.is_system_stripped
            && let Prompt::Chat(messages) = &mut request.prompt
        {
            messages.retain(|message| message.role != "system" || !message.content.is_empty());
        }
    }
    let prompts: Vec<_> = requests.iter().filter(|_| options.echo).map(|request| request.prompt.clone()).collect();
    let (max_tokens, top_count) = (requests[0].max_tokens, requests[0].logprobs.filter(|_| !options.stream));
    let to_api_error = |error| ApiError::from_engine(inference.endpoint, error);
    let generations = engine.generate_all(requests).map_err(to_api_error)?;
    if let Some(top_count) = top_count {
        let tokens = generations.iter().map(|generation| generation.prompt_tokens().len()).map(|prompt| {
            max_tokens.unwrap_or(engine.info().max_seq.saturating_sub(prompt)) + if options.echo { prompt } else { 0 }
        });
        logprobs::check_count(tokens.sum::<usize>() * (top_count + 1))?;
    }
    let echoes = prompts.into_iter().zip(&generations).map(|(prompt, generation)| match prompt {
        Prompt::Text(text) => Ok(text),
        _ => engine.detokenize(generation.prompt_tokens()),
    });
    let echoes = echoes.collect::<Result<_, _>>().map_err(to_api_error)?;
    let tool_set = tools.map(|(tools, syntax)| Arc::new(tools.into_tool_set(syntax, enforcement)));
    let create_parser = |generation: &Generation| {
        let thinking = engine.detect_thinking(generation.prompt_tokens());
        MessageParser::new(thinking, tool_set.clone(), options.include_reasoning)
    };
    let parsers = generations.iter().filter(|_| inference.endpoint == Endpoint::Chat).map(create_parser).collect();
    Ok(Generations::new(engine.clone(), &inference.model, options, generations, echoes, parsers))
}

fn detect_syntax(engine: &Engine) -> Result<Syntax, ApiError> {
    let template = engine.get_tool_template().map_err(|error| ApiError::from_engine(Endpoint::Chat, error))?;
    Syntax::detect(&template)
        .map_err(|reason| ApiError::unsupported("tools", format!("`tools` cannot be used: {reason}")))
}

/// Parses `body` into engine requests, without a grammar. The error is the validation message.
#[cfg(feature = "workspace")]
#[doc(hidden)]
pub fn requests(endpoint: Endpoint, body: &[u8]) -> Result<Vec<metainfer_engine::Request>, String> {
    let parsed = crate::fields::parse(body)
        .and_then(|json| ParsedRequest::read(endpoint, &RequestBody::new(endpoint, json), body.len()));
    parsed.map(|parsed| parsed.requests).map_err(|error| error.message)
}

/// Parses the `messages` field of a chat request.
#[doc(hidden)]
pub fn messages(messages: Value) -> Result<Vec<metainfer_engine::Message>, ApiError> {
    let body = RequestBody::new(Endpoint::Chat, Value::from_iter([("messages", messages)]));
    check_copied_values(&body)?;
    convert_messages(&body)
}
