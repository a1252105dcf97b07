//! The wire formats, independent of transport. Every format's request becomes an [`InferenceRequest`], every backend
//! returns an [`output::Output`], and an [`Encoder`] serializes that once, in the client's format.

mod anthropic;
mod blocks;
pub(crate) mod body;
mod chat_builder;
mod encoder;
#[doc(hidden)]
pub mod error;
#[doc(hidden)]
pub mod fields;
pub(crate) mod json_size;
#[doc(hidden)]
pub mod openai;
pub(crate) mod output;
#[doc(hidden)]
pub mod paths;
#[doc(hidden)]
pub mod request;
pub(crate) mod request_fields;
mod responses;
#[cfg(test)]
mod tests;
mod translator;
pub(crate) mod typed_json;

use std::borrow::Cow;
use std::time::{SystemTime, UNIX_EPOCH};

use metainfer_util::exact_number::{self, KeyPath};
use serde::Serialize;
use serde_json::Value;

use self::body::{Arguments, Message, RequestBody};
pub(crate) use self::encoder::Encoder;
use self::error::ApiError;
use self::fields::Field;
use self::request::{Endpoint, InferenceRequest};

/// Where the message history has tool-call arguments as JSON, whose numbers parsing would round.
const CHAT_ARGUMENTS_PATH: KeyPath = &["messages", "tool_calls", "function", "arguments"];
const ANTHROPIC_ARGUMENTS_PATH: KeyPath = &["messages", "content", "input"];

pub(crate) const INFERENCE_ROUTES: [(&str, ApiFormat); 4] = [
    (paths::CHAT, ApiFormat::OpenAi(Endpoint::Chat)),
    (paths::COMPLETIONS, ApiFormat::OpenAi(Endpoint::Completions)),
    (paths::RESPONSES, ApiFormat::Responses),
    (paths::MESSAGES, ApiFormat::Anthropic),
];

/// The API that a client uses. Responses and Anthropic Messages are translated to chat, so every backend serves them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ApiFormat {
    OpenAi(Endpoint),
    Responses,
    Anthropic,
}

impl ApiFormat {
    pub fn from_path(path: &str) -> Option<Self> {
        INFERENCE_ROUTES.into_iter().find(|&(route, _)| route == path).map(|(_, format)| format)
    }

    /// The caller sets the request's `model` and `via`.
    pub fn parse_request(self, bytes: &[u8], id: String) -> Result<(InferenceRequest, Encoder), ApiError> {
        let path = if self == Self::Anthropic { ANTHROPIC_ARGUMENTS_PATH } else { CHAT_ARGUMENTS_PATH };
        let marked = match str::from_utf8(bytes).map(|text| exact_number::mark(text, &[path])) {
            Ok(Cow::Owned(marked)) => fields::parse(marked.as_bytes()).ok(),
            _ => None,
        };
        let has_marked_numbers = marked.is_some();
        // The offsets in a syntax error must refer to the client's own bytes.
        let (mut request, encoder) = self.convert_request(marked.map_or_else(|| fields::parse(bytes), Ok)?)?;
        if has_marked_numbers {
            // A chat client's object is otherwise relayed as it is, which would expose the marks.
            for call in request.body.iter_messages_mut().flat_map(Message::iter_calls_mut) {
                if let Some(arguments) = call.extra.get_mut("arguments").filter(|arguments| !arguments.is_null()) {
                    call.arguments = Some(match arguments.take() {
                        object @ Value::Object(_) => Arguments::Parsed(object),
                        other => Arguments::Text(exact_number::unmark(other.to_string())),
                    });
                }
            }
        }
        (request.id, request.body_bytes) = (id, bytes.len());
        Ok((request, encoder))
    }

    /// The request for the client's `json`, and the encoder of its response.
    pub fn convert_request(self, mut json: Value) -> Result<(InferenceRequest, Encoder), ApiError> {
        request_fields::expand_boolean_flags(&mut json);
        let root = Field::root(&json);
        let requested_model = root.optional("model", Field::text).map(|name| name.map(str::to_owned));
        let (body, encoder) = match self {
            Self::OpenAi(endpoint) => {
                if endpoint == Endpoint::Chat
                    && let Some(messages) = root.get("messages")
                {
                    // As a `Message`, a scalar would use more memory than the body reader reserved for it.
                    messages.items()?.try_for_each(|message| message.object().map(drop))?;
                }
                let body = RequestBody::new(endpoint, json);
                let encoder = Encoder::OpenAi(openai::Encoder::new(endpoint, &body));
                (body, encoder)
            }
            Self::Responses => responses::translate(&root)?,
            Self::Anthropic => anthropic::translate(&root)?,
        };
        // Anthropic's API requires `max_tokens`, and its clients send a large value.
        let has_soft_token_limit = self == Self::Anthropic || body.read_max_tokens() == Ok(Some(usize::MAX));
        Ok((InferenceRequest { requested_model, has_soft_token_limit, ..InferenceRequest::new(self, body) }, encoder))
    }

    /// The HTTP status and the body of an error response.
    pub fn encode_error(self, error: &ApiError) -> (u16, Value) {
        match self {
            Self::OpenAi(_) | Self::Responses => (error.status, error.body()),
            Self::Anthropic => anthropic::encode_error(error),
        }
    }
}

/// The result of a successful model switch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Switched {
    /// A human-readable summary.
    pub message: String,
    /// The active model, as the config spells it.
    pub model: String,
    /// Whether the model was already active.
    pub noop: bool,
}

/// The form in which model names are compared.
pub(crate) fn normalize_model_name(name: &str) -> String {
    name.trim().to_lowercase()
}

#[doc(hidden)]
pub fn unix_seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |elapsed| elapsed.as_secs())
}

/// A random id of the form `PREFIX_HEX`.
pub(crate) fn generate_id(prefix: &str) -> String {
    format!("{prefix}_{:032x}", fastrand::u128(..))
}
