//! API errors in OpenAI's format, each with its HTTP status.

use std::fmt::Display;

#[cfg(feature = "engine")]
use metainfer_engine::{GenerationError, RequestError};
use serde_json::{Value, json};

#[cfg(feature = "engine")]
use crate::protocol::request::Endpoint;

pub(crate) const CONTEXT_LENGTH_EXCEEDED: &str = "context_length_exceeded";
pub(crate) const UPSTREAM_ERROR: &str = "upstream_error";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ApiError {
    pub status: u16,
    /// The machine-readable error code.
    pub code: &'static str,
    pub message: String,
    /// The request field that caused the error.
    pub param: Option<String>,
    /// The code of an upstream's rejection, which the client receives instead of `code`.
    pub(crate) upstream_code: Option<String>,
}

impl ApiError {
    pub fn new(status: u16, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, message: message.into(), param: None, upstream_code: None }
    }

    pub fn with_param(self, param: impl Into<String>) -> Self {
        Self { param: Some(param.into()), ..self }
    }

    pub(crate) fn invalid_value(param: &str, message: impl Into<String>) -> Self {
        Self::new(400, "invalid_value", message).with_param(param)
    }

    /// For a `reason` from the engine, which does not name the field.
    pub(crate) fn invalid_field(param: &str, reason: &str) -> Self {
        Self::invalid_value(param, format!("invalid `{param}`: {reason}"))
    }

    pub(crate) fn unsupported(param: &str, message: String) -> Self {
        Self::new(400, "unsupported_parameter", message).with_param(param)
    }

    pub(crate) fn unavailable(message: impl Display) -> Self {
        Self::new(503, "unavailable", message.to_string())
    }

    pub fn internal(cause: impl Display) -> Self {
        tracing::error!("a request failed: {cause}");
        Self::new(500, "internal_error", cause.to_string())
    }

    pub(crate) fn upstream(message: impl Into<String>) -> Self {
        Self::new(502, UPSTREAM_ERROR, message)
    }

    /// For backend output that cannot be translated. `problem` is a predicate, such as "sent no response".
    pub(crate) fn invalid_output(problem: impl Display) -> Self {
        Self::upstream(format!("the model's backend {problem}"))
    }

    pub(crate) fn is_context_length_exceeded(&self) -> bool {
        self.code == CONTEXT_LENGTH_EXCEEDED
    }

    /// Converts the engine's error, mapping its field names to those of `endpoint`.
    #[cfg(feature = "engine")]
    pub(crate) fn from_engine(endpoint: Endpoint, error: RequestError) -> Self {
        let prompt = match endpoint {
            Endpoint::Chat => "messages",
            Endpoint::Completions => "prompt",
        };
        match error {
            RequestError::ContextLength { .. } => {
                Self::new(400, CONTEXT_LENGTH_EXCEEDED, error.to_string()).with_param(prompt)
            }
            RequestError::QueueFull => Self::new(429, "queue_full", error.to_string()),
            RequestError::Stopped => Self::unavailable(error),
            RequestError::Invalid { field, why: reason, .. } => {
                let field = match field {
                    "prompt" | "messages" | "tokens" | "text" => prompt,
                    "template_variables" => "chat_template_kwargs",
                    "requests" => "n",
                    other => other,
                };
                Self::invalid_field(field, &reason)
            }
            _ => Self::internal(error),
        }
    }

    pub fn body(&self) -> Value {
        let kind = match self.status {
            401 => "authentication_error",
            403 => "permission_error",
            429 => "rate_limit_error",
            500.. => "server_error",
            _ => "invalid_request_error",
        };
        let code = self.upstream_code.as_deref().unwrap_or(self.code);
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": code}})
    }
}

#[cfg(feature = "engine")]
impl From<GenerationError> for ApiError {
    fn from(error: GenerationError) -> Self {
        match error {
            GenerationError::Stopped => Self::unavailable(error),
            GenerationError::Schema(_) => Self::new(400, "schema_too_complex", error.to_string()),
            _ => Self::internal(error),
        }
    }
}

/// Truncates a client's `text` for quoting in an error message.
pub fn create_excerpt(text: &str) -> String {
    metainfer_util::text::truncate(text, 80)
}
