//! The internal request. Every API format is parsed into it, and every backend takes it.

use serde_json::Number;

use super::ApiFormat;
use super::body::RequestBody;
use super::error::ApiError;
use super::fields::Field;

/// The header that carries [`InferenceRequest::via`].
pub(crate) const VIA: &str = "x-metainfer-via";
/// OpenAI's default on `/v1/completions`. Chat has none.
pub(crate) const DEFAULT_MAX_TOKENS: usize = 16;
pub(crate) const MAX_STOP_BYTES: usize = 1024;
/// The names of the length limit, in order of precedence.
pub(crate) const MAX_TOKENS_FIELDS: [&str; 4] =
    ["max_completion_tokens", "max_tokens", "max_output_tokens", "n_predict"];

/// The routes that a backend has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Endpoint {
    Chat,
    Completions,
}

#[derive(Clone, Debug)]
pub(crate) struct InferenceRequest {
    /// The client's format.
    pub format: ApiFormat,
    pub endpoint: Endpoint,
    pub body: RequestBody,
    /// The size of the client's body.
    pub body_bytes: usize,
    /// The client's `model`. A server with one model ignores it, and so also its error.
    pub requested_model: Result<Option<String>, ApiError>,
    /// The model name in the response.
    pub model: String,
    /// The value of `X-Request-Id`.
    pub id: String,
    /// The system messages were stripped, so a chat template must not add its default one.
    pub is_system_stripped: bool,
    /// `max_tokens` is only an upper bound, and need not fit in the context.
    pub has_soft_token_limit: bool,
    /// The ids of the gateways that the request has passed through, ours last.
    pub via: Vec<String>,
}

impl InferenceRequest {
    pub fn new(format: ApiFormat, body: RequestBody) -> Self {
        Self {
            format,
            endpoint: if let ApiFormat::OpenAi(endpoint) = format { endpoint } else { Endpoint::Chat },
            body,
            body_bytes: 0,
            requested_model: Ok(None),
            model: String::new(),
            id: String::new(),
            is_system_stripped: false,
            has_soft_token_limit: false,
            via: Vec::new(),
        }
    }

    /// The request to retry with if this one failed with `error`. The context length then becomes the limit.
    pub fn create_retry(&self, error: &ApiError) -> Option<Self> {
        let is_too_long = error.status == 400 && error.is_context_length_exceeded();
        let mut retry =
            (is_too_long && self.has_soft_token_limit && self.body.max_tokens.is_some()).then(|| self.clone())?;
        // Without a limit, a completion would get its default one.
        retry.body.max_tokens = (self.endpoint == Endpoint::Completions).then(|| (-1).into());
        Some(retry)
    }
}

/// The token limit of `body` under any alias, or `usize::MAX` for -1. `typed` is `max_tokens`, if moved out of `body`.
pub(super) fn read_max_tokens(body: &Field, typed: &Option<Number>) -> Result<Option<usize>, ApiError> {
    let mut limits = Vec::new();
    for name in MAX_TOKENS_FIELDS {
        let typed = if name == "max_tokens" { typed } else { &None };
        limits.extend(body.read_scalar(name, typed, |field| field.read_limit())?);
    }
    // Clients send -1 under one alias together with a limit under another.
    Ok(limits.iter().find(|&&limit| limit != usize::MAX).or(limits.first()).copied())
}
