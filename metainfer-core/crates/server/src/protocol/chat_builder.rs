//! Builds a chat body that chat templates accept: at most one system message, at index 0; one message per turn;
//! string content unless there is an image.

use metainfer_model::ReasoningEffort;
use serde_json::{Map, Value, json};

use super::ApiFormat;
use super::body::{
    Arguments, Content, Function, FunctionCall, Message, Part, RequestBody, Role, StreamOptions, Tool, ToolCall,
    ToolChoice,
};
use super::error::ApiError;
use super::fields::Field;
use super::request::{Endpoint, read_max_tokens};
use super::request_fields::{copy_to_chat, read_reasoning_effort};

const MAX_NAME_BYTES: usize = 256;
const SEPARATOR: &str = "\n\n";

pub(super) struct ChatBuilder {
    /// Everything but `messages` and `effort`.
    pub body: RequestBody,
    pub effort: Option<ReasoningEffort>,
    messages: Vec<Message>,
}

impl ChatBuilder {
    /// Copies the fields that are common to all API formats.
    pub fn new(request: &Field, format: ApiFormat) -> Result<Self, ApiError> {
        let mut body = RequestBody::new(Endpoint::Chat, copy_to_chat(request, format)?);
        request.optional("temperature", Field::number)?;
        request.optional("top_p", Field::number)?;
        request.optional("chat_template_kwargs", Field::object)?;
        request.optional("model", Field::text)?;
        body.max_tokens = read_max_tokens(request, &None)?.filter(|&limit| limit != usize::MAX).map(Into::into);
        let effort = read_reasoning_effort(request)?;
        if request.flag("stream")? {
            body.stream = Some(true);
            body.stream_options = Some(StreamOptions { include_usage: Some(true), ..StreamOptions::default() });
        }
        Ok(Self { body, effort, messages: Vec::new() })
    }

    /// Sets `response_format` from the API format's own `field`.
    pub fn set_response_format(&mut self, field: &Field, format: Value) -> Result<(), ApiError> {
        match std::mem::replace(&mut self.body.extra["response_format"], format) {
            Value::Null => Ok(()),
            _ => Err(field.invalid("cannot be combined with `response_format`")),
        }
    }

    pub fn set_thinking(&mut self, is_enabled: bool) {
        self.body.retain_extra(|name, _| name != "enable_thinking");
        self.body.set_default_thinking(is_enabled);
    }

    /// Sets nothing if `functions` is empty, since vLLM rejects `tool_choice` without tools.
    pub fn set_tools(&mut self, functions: Vec<Function>, choice: Option<ToolChoice>, parallel: Option<bool>) {
        if !functions.is_empty() {
            self.body.tools = Some(functions.into_iter().map(Tool::new).collect());
            (self.body.tool_choice, self.body.parallel_tool_calls) = (choice, parallel);
        }
    }

    pub fn push_system(&mut self, text: String) {
        if !text.is_empty() {
            let is_first = self.messages.iter().all(|message| message.role == Some(Role::System));
            self.push_text(if is_first { Role::System } else { Role::LateSystem }, text);
        }
    }

    pub fn push_user(&mut self, part: Part) {
        match &mut self.continue_turn(Role::User).content {
            Some(Content::Parts(parts)) => parts.push(part),
            content => *content = Some(Content::Parts(vec![part])),
        }
    }

    pub fn push_reasoning(&mut self, text: String) {
        let message = self.continue_turn(Role::Assistant);
        if !text.is_empty() {
            append_paragraph(message.reasoning.get_or_insert_default(), text);
        }
    }

    pub fn push_assistant_text(&mut self, text: String) {
        self.push_text(Role::Assistant, text);
    }

    pub fn push_tool_call(&mut self, id: String, name: String, arguments: Arguments) {
        let function = FunctionCall { name: Some(name), arguments: Some(arguments), ..FunctionCall::default() };
        self.continue_turn(Role::Assistant).tool_calls.get_or_insert_default().push(ToolCall::new(Some(id), function));
    }

    /// Chat does not support images in tool results, so they become placeholders. An error would fail every later
    /// turn, since clients resend the whole conversation.
    pub fn push_tool_result(&mut self, id: String, parts: Vec<Part>) {
        self.messages.push(Message { tool_call_id: Some(id), ..Message::new(Role::Tool, join_result_parts(parts)) });
    }

    pub fn ends_with_assistant(&self) -> bool {
        let mut roles = self.messages.iter().filter_map(|message| message.role.as_ref());
        roles.rfind(|role| **role != Role::LateSystem) == Some(&Role::Assistant)
    }

    /// `source` is the field that the messages came from.
    pub fn finish(self, source: &Field) -> Result<RequestBody, ApiError> {
        let Self { mut body, effort, mut messages } = self;
        if messages.is_empty() || source.value.as_array().is_some_and(Vec::is_empty) {
            return Err(source.invalid("must hold at least one message"));
        }
        for content in messages.iter_mut().filter_map(|message| message.content.as_mut()) {
            if let Content::Parts(parts) = content
                && let Some(texts) = parts.iter().map(|part| part.text.as_deref()).collect::<Option<Vec<_>>>()
            {
                *content = Content::Text(texts.join(SEPARATOR));
            }
        }
        if let Some(effort) = effort {
            body.extra["reasoning_effort"] = effort.as_str().into();
        }
        Ok(RequestBody { messages: Some(messages), ..body })
    }

    fn push_text(&mut self, role: Role, text: String) {
        if let Some(Content::Text(content)) = &mut self.continue_turn(role).content {
            append_paragraph(content, text);
        }
    }

    /// The last message if it has `role`, or else a new, empty one.
    fn continue_turn(&mut self, role: Role) -> &mut Message {
        if self.messages.last().is_none_or(|last| last.role.as_ref() != Some(&role)) {
            self.messages.push(Message::new(role, String::new()));
        }
        self.messages.last_mut().expect("a message was just pushed")
    }
}

fn append_paragraph(text: &mut String, paragraph: String) {
    if text.is_empty() {
        *text = paragraph;
    } else if !paragraph.is_empty() {
        text.extend([SEPARATOR, &paragraph]);
    }
}

pub(super) fn join_result_parts(parts: Vec<Part>) -> String {
    let texts = parts.into_iter().map(|part| part.text.unwrap_or_else(|| format_omitted("an image")));
    texts.collect::<Vec<_>>().join("\n")
}

pub(super) fn format_omitted(description: &str) -> String {
    format!("[The tool returned {description}, which cannot be shown here.]")
}

/// The required string field `key` of `object`.
pub(super) fn read_str(object: &Field, key: &str) -> Result<String, ApiError> {
    object.object()?;
    Ok(object.required(key)?.text()?.to_owned())
}

pub(super) fn read_name(tool: &Field) -> Result<String, ApiError> {
    match read_str(tool, "name")? {
        name if (1..=MAX_NAME_BYTES).contains(&name.len()) => Ok(name),
        _ => Err(tool.required("name")?.invalid(&format!("must have 1 to {MAX_NAME_BYTES} bytes"))),
    }
}

/// The function `name`, from an API format's tool whose schema is in the field `schema_key`.
pub(super) fn convert_tool(name: &str, tool: &Field, schema_key: &str) -> Result<Function, ApiError> {
    let description = Some(tool.optional("description", Field::text)?.unwrap_or_default().to_owned());
    let create_empty_schema = || Map::from_iter([("type".into(), json!("object")), ("properties".into(), json!({}))]);
    let parameters = Some(tool.optional(schema_key, Field::object)?.cloned().unwrap_or_else(create_empty_schema));
    let strict = tool.flag("strict")?.then_some(true);
    Ok(Function { name: Some(name.to_owned()), description, parameters, strict, ..Function::default() })
}

/// The `tool_choice` that forces the tool `name`. Errors refer to `field`.
pub(super) fn choose_named(field: &Field, functions: &[Function], name: String) -> Result<ToolChoice, ApiError> {
    match functions.iter().any(|function| function.name.as_ref() == Some(&name)) {
        true => Ok(ToolChoice::Named(Tool::new(Function { name: Some(name), ..Function::default() }))),
        false => Err(field.invalid(&format!("names the tool {name:?}, which is not in `tools`"))),
    }
}

pub(super) fn choose_required(field: &Field, functions: &[Function]) -> Result<ToolChoice, ApiError> {
    match functions {
        [] => Err(field.invalid("asks for a call, but there are no tools")),
        _ => Ok(ToolChoice::Required),
    }
}

/// Chat's `response_format`, from an API format's, which has the same fields one level up.
pub(super) fn convert_format(format: &Field) -> Result<Value, ApiError> {
    let name = format.optional("name", Field::text)?.unwrap_or("answer");
    let mut schema = json!({"name": name, "schema": format.required("schema")?.object()?});
    for key in ["description", "strict"] {
        if let Some(field) = format.get(key) {
            schema[key] = field.value.clone();
        }
    }
    Ok(json!({"type": "json_schema", "json_schema": schema}))
}
