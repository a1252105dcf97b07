//! Normalizes a request's `messages` for chat templates: standard roles and string content.

use metainfer_engine as engine;
use serde_json::{Value, json};

use crate::protocol::body::{Arguments, Content, Message, Part, RequestBody, Role, ToolCall};
use crate::protocol::error::{ApiError, create_excerpt};
use crate::protocol::fields::Field;
use crate::protocol::typed_json::JsonType;

/// A template adds tokens to every message, so many empty ones would be slow to tokenize before the length check.
const MAX_MESSAGES: usize = 1 << 14;

pub(super) fn convert_messages(body: &RequestBody) -> Result<Vec<engine::Message>, ApiError> {
    let root = Field::root(&body.extra);
    let (messages, field) = (root.require("messages", &body.messages)?, root.locate("messages", &Value::Null));
    let convert =
        |(index, message): (usize, &Message)| convert_message(message, &field.locate_item(index, &message.extra));
    match messages.len() {
        0 => Err(field.invalid("must hold at least one message")),
        1..=MAX_MESSAGES => messages.iter().enumerate().map(convert).collect(),
        count => Err(field.invalid(&format!("has {count} messages, and the limit is {MAX_MESSAGES}"))),
    }
}

fn convert_message(message: &Message, field: &Field) -> Result<engine::Message, ApiError> {
    field.object()?;
    let role = match field.require("role", &message.role)? {
        // Templates do not know these names.
        Role::Developer => &Role::System,
        Role::Function => &Role::Tool,
        Role::Other(name) => {
            return Err(field.locate("role", &json!(name)).expected("system, developer, user, assistant or tool"));
        }
        role => role,
    };
    let join_text = |content: &Content| content.join_text(&field.locate("content", &Value::Null), read_part);
    let text = match role {
        Role::Assistant => {
            let text = field.validate("content", &message.content)?.map(join_text).transpose()?;
            text.or(field.optional("refusal", read_refusal)?).unwrap_or_default()
        }
        _ => join_text(field.require("content", &message.content)?)?,
    };
    let mut converted = engine::Message::new(role.as_str(), text);
    if let Some(audio) = field.get("audio") {
        return Err(audio.unsupported("an earlier spoken answer"));
    }
    let mut insert = |key: &str, value: Value| drop(converted.extra.insert(key.to_owned(), value));
    // The older form of `tool_calls`.
    if let Some(function) = field.optional("function_call", Field::object)? {
        insert("tool_calls", json!([convert_tool_call(ToolCall::new(None, Value::from(function.clone()).into()))]));
    }
    let reasoning = field.validate("reasoning_content", &message.reasoning)?.map(String::as_str);
    // Some clients keep an object of their own under `reasoning`.
    let reasoning = reasoning.filter(|text| !text.is_empty()).or(message.extra["reasoning"].as_str()).or(reasoning);
    let name = field.optional("name", Field::text)?;
    let call_id = field.validate("tool_call_id", &message.tool_call_id)?.map(String::as_str);
    for (key, text) in [("reasoning_content", reasoning), ("name", name), ("tool_call_id", call_id)] {
        if let Some(text) = text {
            insert(key, text.into());
        }
    }
    if let Some(calls) = field.validate("tool_calls", &message.tool_calls)?.filter(|calls| !calls.is_empty()) {
        for (index, call) in calls.iter().enumerate() {
            field.locate("tool_calls", &Value::Null).locate_item(index, &call.extra).object()?;
        }
        insert("tool_calls", calls.iter().cloned().map(convert_tool_call).collect());
    }
    Ok(converted)
}

fn read_refusal(field: &Field) -> Result<String, ApiError> {
    Content::take(&mut field.value.clone()).ok_or_else(|| Content::reject(field))?.join_text(field, read_part)
}

fn read_part(part: &Part, field: &Field) -> Result<String, ApiError> {
    field.object()?;
    match field.validate("type", &part.kind)?.map_or("text", String::as_str) {
        "text" | "input_text" | "output_text" => field.require("text", &part.text).cloned(),
        "refusal" => Ok(field.required("refusal")?.text()?.to_owned()),
        other => Err(field.unsupported(&format!("`{}` content in place of text", create_excerpt(other)))),
    }
}

/// Templates expect the arguments as an object.
fn convert_tool_call(mut call: ToolCall) -> Value {
    let arguments = call.function.as_mut().and_then(|function| function.arguments.take());
    let mut converted = json!(call);
    match arguments {
        Some(Arguments::Text(text)) => converted["function"]["arguments"] = Arguments::parse(&text),
        Some(Arguments::Parsed(object)) => converted["function"]["arguments"] = object,
        None => {}
    }
    converted
}
