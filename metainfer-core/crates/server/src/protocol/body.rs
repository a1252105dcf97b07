//! The body of a chat or completions request. Every API format builds it, and it is serialized only for an upstream.

use std::borrow::Cow;

use metainfer_util::exact_number;
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};
use serde_json::{Map, Number, Value, json};

use super::error::ApiError;
use super::fields::{Field, replace_unpaired_surrogates};
use super::request::{Endpoint, MAX_TOKENS_FIELDS, read_max_tokens};
use super::typed_json::{JsonType, Rewrite, json_object, rewrite_json};

json_object! {
    /// A field that servers name differently, or that only some support, stays in `extra`, where the table in
    /// `request_fields` handles it by name.
    struct RequestBody {
        "messages" => messages: Vec<Message>,
        "tools" => tools: Vec<Tool>,
        "tool_choice" => tool_choice: ToolChoice,
        "parallel_tool_calls" => parallel_tool_calls: bool,
        "stream" => stream: bool,
        "stream_options" => stream_options: StreamOptions,
        "stop" => stop: Stop,
        /// Its aliases are in `extra`. See [`Self::read_max_tokens`].
        "max_tokens" => max_tokens: Number,
        "temperature" => temperature: Number,
        "top_p" => top_p: Number,
        "top_k" => top_k: Number,
        "min_p" => min_p: Number,
        "presence_penalty" => presence_penalty: Number,
        "frequency_penalty" => frequency_penalty: Number,
        "seed" => seed: Number,
    }
}

json_object! {
    struct StreamOptions {
        "include_usage" => include_usage: bool,
    }
}

json_object! {
    struct Message {
        "role" => role: Role,
        "tool_call_id" => tool_call_id: String,
        "content" => content: Content,
        "reasoning_content" => reasoning: String,
        "tool_calls" => tool_calls: Vec<ToolCall>,
    }
}

json_object! {
    struct Part {
        "type" => kind: String,
        "text" => text: String,
    }
}

json_object! {
    /// A call in the message history.
    struct ToolCall {
        "id" => id: String,
        "type" => kind: String,
        "function" => function: Box<FunctionCall>,
    }
}

json_object! {
    struct FunctionCall {
        "name" => name: String,
        "arguments" => arguments: Arguments,
    }
}

json_object! {
    struct Tool {
        "type" => kind: String,
        "function" => function: Box<Function>,
    }
}

json_object! {
    struct Function {
        "name" => name: String,
        "description" => description: String,
        "parameters" => parameters: Map<String, Value>,
        "strict" => strict: bool,
    }
}

impl RequestBody {
    /// Drops null fields, since not every upstream treats them as absent, and `model`, which each backend names itself.
    pub fn new(endpoint: Endpoint, mut json: Value) -> Self {
        // On `/v1/completions` these are fields of another route, which the table handles.
        let chat_fields = ["messages", "tools"].into_iter().filter(|_| endpoint == Endpoint::Completions);
        let untyped: Vec<_> = chat_fields.filter_map(|name| Some((name, json.get_mut(name)?.take()))).collect();
        let mut body = Self::from(json);
        untyped.into_iter().for_each(|(name, value)| body.extra[name] = value);
        body.retain_extra(|name, value| name != "model" && !value.is_null());
        body
    }

    pub fn retain_extra(&mut self, is_kept: impl Fn(&str, &Value) -> bool) {
        if let Value::Object(fields) = &mut self.extra {
            fields.retain(|name, value| is_kept(name, value));
        }
    }

    pub fn is_streamed(&self) -> bool {
        self.stream == Some(true)
    }

    pub fn includes_usage(&self) -> bool {
        self.stream_options.as_ref().is_some_and(|options| options.include_usage == Some(true))
    }

    /// The token limit under any alias. It is `usize::MAX` for -1, the rest of the context.
    pub fn read_max_tokens(&self) -> Result<Option<usize>, ApiError> {
        read_max_tokens(&Field::root(&self.extra), &self.max_tokens)
    }

    /// Also removes the aliases, since backends differ in their precedence.
    pub fn set_max_tokens(&mut self, limit: Option<Number>) {
        self.retain_extra(|name, _| !MAX_TOKENS_FIELDS.contains(&name));
        self.max_tokens = limit;
    }

    /// Sets the template's `enable_thinking`, unless the client's `chat_template_kwargs` have it.
    pub fn set_default_thinking(&mut self, is_enabled: bool) {
        match &mut self.extra["chat_template_kwargs"] {
            Value::Object(variables) => drop(variables.entry("enable_thinking").or_insert(is_enabled.into())),
            variables @ Value::Null => *variables = json!({"enable_thinking": is_enabled}),
            _ => {}
        }
    }

    pub fn iter_messages_mut(&mut self) -> impl Iterator<Item = &mut Message> {
        self.messages.iter_mut().flatten()
    }
}

impl Message {
    pub fn new(role: Role, text: String) -> Self {
        Self { role: Some(role), content: Some(Content::Text(text)), ..Self::default() }
    }

    pub fn iter_calls_mut(&mut self) -> impl Iterator<Item = &mut FunctionCall> {
        self.tool_calls.iter_mut().flatten().filter_map(|call| call.function.as_deref_mut())
    }
}

impl Part {
    pub fn from_text(text: impl Into<String>) -> Self {
        Self { kind: Some("text".into()), text: Some(text.into()), ..Self::default() }
    }

    /// `url` may be a data URL.
    pub fn from_image_url(url: &str) -> Self {
        Self { kind: Some("image_url".into()), text: None, extra: json!({"image_url": {"url": url}}) }
    }
}

impl ToolCall {
    pub fn new(id: Option<String>, function: FunctionCall) -> Self {
        Self { id, kind: Some("function".into()), function: Some(function.into()), ..Self::default() }
    }
}

impl Tool {
    pub fn new(function: Function) -> Self {
        Self { kind: Some("function".into()), function: Some(function.into()), ..Self::default() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    System,
    /// OpenAI's newer name for the system role.
    Developer,
    User,
    /// A system message in mid-conversation of a translated format. The model sees a user message, since Qwen3.5's
    /// template rejects a later system message and moving it would invalidate the prefix cache.
    LateSystem,
    Assistant,
    Tool,
    /// OpenAI's older name for the tool role.
    Function,
    Other(String),
}

impl Role {
    pub fn as_str(&self) -> &str {
        match self {
            Self::System => "system",
            Self::Developer => "developer",
            Self::User | Self::LateSystem => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
            Self::Function => "function",
            Self::Other(name) => name,
        }
    }
}

impl JsonType for Role {
    const EXPECTED: &str = String::EXPECTED;

    fn take(value: &mut Value) -> Option<Self> {
        let name = String::take(value)?;
        let known = [Self::User, Self::Assistant, Self::Tool, Self::System, Self::Developer, Self::Function];
        Some(known.into_iter().find(|role| role.as_str() == name).unwrap_or(Self::Other(name)))
    }

    fn rewrite_text(&mut self, rewrite: Rewrite) {
        if let Self::Other(name) = self {
            name.rewrite_text(rewrite);
        }
    }
}

impl Serialize for Role {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub(crate) enum Content {
    Text(String),
    Parts(Vec<Part>),
}

impl Content {
    /// The text, with one line break between parts. `field` is the content's own, and `read_part` gets each part that
    /// is not a bare string.
    pub fn join_text(
        &self,
        field: &Field,
        read_part: fn(&Part, &Field) -> Result<String, ApiError>,
    ) -> Result<String, ApiError> {
        let read = |(index, part): (usize, &Part)| match &part.extra {
            Value::String(text) => Ok(text.clone()),
            extra => read_part(part, &field.locate_item(index, extra)),
        };
        match self {
            Self::Text(text) => Ok(text.clone()),
            Self::Parts(parts) => Ok(parts.iter().enumerate().map(read).collect::<Result<Vec<_>, _>>()?.join("\n")),
        }
    }
}

impl JsonType for Content {
    const EXPECTED: &str = "a string or a list of parts";

    fn take(value: &mut Value) -> Option<Self> {
        String::take(value).map(Self::Text).or_else(|| Vec::take(value).map(Self::Parts))
    }

    fn rewrite_text(&mut self, rewrite: Rewrite) {
        match self {
            Self::Text(text) => text.rewrite_text(rewrite),
            Self::Parts(parts) => parts.rewrite_text(rewrite),
        }
    }
}

/// The arguments of a call in the message history. An upstream receives either variant as a string of JSON.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Arguments {
    /// As the client sent them, which need not be valid JSON.
    Text(String),
    /// Its numbers are [`exact_number`] values.
    Parsed(Value),
}

impl Arguments {
    /// Holds the text of arguments that are not a JSON object.
    pub const MALFORMED_KEY: &str = "malformed_arguments";

    /// The object that a template expects. A malformed call must not fail later requests.
    pub fn parse(text: &str) -> Value {
        let text = replace_unpaired_surrogates(text);
        match serde_json::from_str(&exact_number::mark(&text, &[&[]])) {
            Ok(object @ Value::Object(_)) => object,
            // Clients concatenate argument deltas, and a call without arguments may have none.
            _ if text.trim().is_empty() => json!({}),
            _ => json!({Self::MALFORMED_KEY: text}),
        }
    }

    pub fn to_text(&self) -> Cow<'_, str> {
        match self {
            Self::Text(text) => text.into(),
            Self::Parsed(value) => exact_number::unmark(value.to_string()).into(),
        }
    }
}

impl JsonType for Arguments {
    const EXPECTED: &str = String::EXPECTED;

    fn take(value: &mut Value) -> Option<Self> {
        String::take(value).map(Self::Text)
    }

    fn rewrite_text(&mut self, rewrite: Rewrite) {
        if let Some(replacement) = rewrite(&self.to_text()) {
            *self = Self::Text(replacement);
        }
    }
}

impl Serialize for Arguments {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.to_text())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum ToolChoice {
    Auto,
    None,
    Required,
    #[serde(untagged)]
    Named(Tool),
}

impl JsonType for ToolChoice {
    const EXPECTED: &str = "auto, none, required or an object that names a function";

    fn take(value: &mut Value) -> Option<Self> {
        let choice = match value.as_str() {
            Some("auto") => Self::Auto,
            Some("none") => Self::None,
            Some("required") => Self::Required,
            _ => Self::Named(Tool::take(value)?),
        };
        *value = Value::Null;
        Some(choice)
    }

    fn rewrite_text(&mut self, rewrite: Rewrite) {
        if let Self::Named(tool) = self {
            tool.rewrite_text(rewrite);
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub(crate) enum Stop {
    Single(String),
    List(Vec<String>),
}

impl Stop {
    pub fn as_slice(&self) -> &[String] {
        match self {
            Self::Single(stop) => std::slice::from_ref(stop),
            Self::List(stops) => stops,
        }
    }
}

impl JsonType for Stop {
    const EXPECTED: &str = "a string or a list of strings";

    fn take(value: &mut Value) -> Option<Self> {
        let Some(items) = value.as_array_mut().filter(|items| items.iter().all(Value::is_string)) else {
            return String::take(value).map(Self::Single);
        };
        let stops = items.iter_mut().filter_map(String::take).collect();
        *value = Value::Null;
        Some(Self::List(stops))
    }

    /// Stop strings are matched against the output, and never reach the prompt.
    fn rewrite_text(&mut self, _: Rewrite) {}

    fn reject(field: &Field) -> ApiError {
        let item_error = field.items().ok().and_then(|mut items| items.find_map(|item| item.text().err()));
        item_error.unwrap_or_else(|| field.expected(Self::EXPECTED))
    }
}
