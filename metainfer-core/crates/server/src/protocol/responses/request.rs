//! Translates a Responses request to a chat body.

use metainfer_model::ReasoningEffort;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::response::ResponseWriter;
use super::tools::{Tools, read_flat_name, wrap_custom_input};
use crate::protocol::body::{Arguments, Part, RequestBody};
use crate::protocol::chat_builder::{ChatBuilder, read_str};
use crate::protocol::error::{ApiError, create_excerpt};
use crate::protocol::fields::{Field, replace_unpaired_surrogates};
use crate::protocol::request_fields::{read_reasoning_effort, read_thinking_flag};
use crate::protocol::translator::Translator;
use crate::protocol::{ApiFormat, Encoder, chat_builder};

pub(in crate::protocol) fn translate(request: &Field) -> Result<(RequestBody, Encoder), ApiError> {
    reject_logprobs(request)?;
    let (mut chat, mut tools) = (ChatBuilder::new(request, ApiFormat::Responses)?, Tools::default());
    request.optional("tools", |field| tools.add_all(field))?;
    chat.push_system(request.optional("instructions", Field::text)?.unwrap_or_default().to_owned());
    let input = request.required("input")?;
    match input.value {
        Value::String(text) => chat.push_user(Part::from_text(text)),
        Value::Array(_) => input.items()?.try_for_each(|field| push_item(&field, &mut chat, &mut tools))?,
        _ => return Err(input.expected("a string or a list of items")),
    }

    let choice = request.optional("tool_choice", |choice| tools.convert_choice(choice))?;
    let parallel = request.optional("parallel_tool_calls", Field::boolean)?;
    chat.set_tools(tools.functions, choice, parallel);
    if let Some(is_thinking) = read_thinking_flag(request)?.or(chat.effort.map(ReasoningEffort::enables_thinking)) {
        chat.set_thinking(is_thinking);
    }
    if let Some(text) = request.get("text") {
        text.object()?;
        if let Some(format) = text.get("format") {
            match &*read_str(&format, "type")? {
                "text" => {}
                "json_object" => chat.set_response_format(&format, json!({"type": "json_object"}))?,
                "json_schema" => chat.set_response_format(&format, chat_builder::convert_format(&format)?)?,
                _ => return Err(format.required("type")?.expected("text, json_object or json_schema")),
            }
        }
    }
    Ok((
        chat.finish(&input)?,
        Translator::create_encoder(request.value, ResponseWriter::new(request.value, tools.origins)),
    ))
}

fn reject_logprobs(request: &Field) -> Result<(), ApiError> {
    let Some(include) = request.get("include") else { return Ok(()) };
    let entry = include.items()?.find(|entry| entry.value == "message.output_text.logprobs");
    entry.map_or(Ok(()), |entry| Err(entry.unsupported("log probabilities on this route")))
}

fn push_item(item: &Field, chat: &mut ChatBuilder, tools: &mut Tools) -> Result<(), ApiError> {
    item.object()?;
    match item.optional("type", Field::text)?.unwrap_or("message") {
        "message" => push_message(item, chat)?,
        "reasoning" => {
            let texts = |key| {
                let read = |parts: &Field| parts.items()?.map(|part| read_str(&part, "text")).collect();
                item.optional::<Vec<_>>(key, read).map(|texts| texts.filter(|texts| !texts.is_empty()))
            };
            if let Some(texts) = texts("content")?.or(texts("summary")?) {
                chat.push_reasoning(texts.join("\n\n"));
            }
        }
        kind @ ("function_call" | "custom_tool_call") => {
            let (id, name) = (read_str(item, "call_id")?, read_flat_name(item)?);
            let arguments = match kind {
                "function_call" => normalize_arguments(item.required("arguments")?.text()?),
                _ => wrap_custom_input(item.required("input")?.text()?),
            };
            chat.push_tool_call(id, name, arguments);
        }
        "function_call_output" | "custom_tool_call_output" => {
            let output = read_parts(&item.required("output")?, |_, _| {
                Ok(Part::from_text(chat_builder::format_omitted("a file")))
            })?;
            match item.optional("call_id", Field::text)? {
                Some(id) => chat.push_tool_result(id.to_owned(), output),
                // Codex reports what it ran by itself this way. Chat servers reject a result that has no call.
                None => {
                    let name = item.optional("name", |_| read_flat_name(item))?.unwrap_or_else(|| "a tool".to_owned());
                    chat.push_user(Part::from_text(format!("Output of {name}:")));
                    chat.push_user(Part::from_text(chat_builder::join_result_parts(output)));
                }
            }
        }
        // From another of Codex's agents. It labels the text as encrypted, but a model here wrote it in plain text.
        "agent_message" => {
            let read_encrypted = |part: &Field, kind: &str| match kind {
                "encrypted_content" => read_str(part, kind).map(Part::from_text),
                _ => reject_part(part, kind),
            };
            read_parts(&item.required("content")?, read_encrypted)?.into_iter().for_each(|part| chat.push_user(part));
        }
        "configuration_update" => chat.effort = read_reasoning_effort(item)?.or(chat.effort),
        "additional_tools" | "tool_search_output" => tools.add_all(&item.required("tools")?)?,
        // Server-side tool calls from a conversation that started with another provider.
        "web_search_call" | "tool_search_call" => {}
        kind => return Err(item.unsupported(&format!("an item of type `{}`", create_excerpt(kind)))),
    }
    Ok(())
}

fn push_message(message: &Field, chat: &mut ChatBuilder) -> Result<(), ApiError> {
    let (role, content) = (message.required("role")?, message.required("content")?);
    if !matches!(role.text()?, "system" | "developer" | "user" | "assistant") {
        return Err(role.expected("system, developer, user or assistant"));
    }
    for part in read_parts(&content, reject_part)? {
        match (role.text()?, part) {
            ("user", part) => chat.push_user(part),
            (_, Part { text: None, .. }) => return Err(content.unsupported("an image outside a user's message")),
            ("assistant", Part { text: Some(text), .. }) => chat.push_assistant_text(text),
            (_, Part { text: Some(text), .. }) => chat.push_system(text),
        }
    }
    Ok(())
}

fn reject_part(part: &Field, kind: &str) -> Result<Part, ApiError> {
    Err(part.unsupported(&format!("`{}` content of this kind", create_excerpt(kind))))
}

/// `fallback` handles a part that chat cannot represent.
fn read_parts(
    content: &Field,
    fallback: impl Fn(&Field, &str) -> Result<Part, ApiError>,
) -> Result<Vec<Part>, ApiError> {
    let part = |part: Field| match &*read_str(&part, "type")? {
        "input_text" | "output_text" | "text" => read_str(&part, "text").map(Part::from_text),
        "refusal" => read_str(&part, "refusal").map(Part::from_text),
        "input_image" if part.get("image_url").is_some() => {
            part.required("image_url")?.text().map(Part::from_image_url)
        }
        kind => fallback(&part, kind),
    };
    match content.value {
        Value::String(text) => Ok(vec![Part::from_text(text)]),
        Value::Array(_) => content.items()?.map(part).collect(),
        _ => Err(content.expected("a string or a list of parts")),
    }
}

/// Returns a valid JSON object, since upstreams parse the arguments of calls in the history. Valid text is only
/// scanned here, and keeps its formatting.
fn normalize_arguments(text: &str) -> Arguments {
    match text.trim_start().starts_with('{') && serde_json::from_str::<IgnoredAny>(text).is_ok() {
        true => Arguments::Text(replace_unpaired_surrogates(text).into_owned()),
        false => Arguments::Parsed(Arguments::parse(text)),
    }
}
