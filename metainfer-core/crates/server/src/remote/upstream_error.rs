//! Parses the error bodies of other servers. They report most causes only in prose, which is classified here, once.

use serde_json::Value;

use super::Reply;
use crate::protocol::error::CONTEXT_LENGTH_EXCEEDED;

const MAX_BODY_BYTES: usize = 1 << 20;
const MAX_MESSAGE_LENGTH: usize = 6000;
/// How vLLM and SGLang say it, in their several versions.
const CONTEXT_LENGTH_PHRASES: [&str; 7] = [
    "maximum context length",
    "greater than max_model_len",
    "longer than the maximum model length",
    "model's context length",
    "exceeds the maximum allowed length",
    "max_completion_tokens is too large",
    "max_tokens is too large",
];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct UpstreamError {
    pub message: String,
    /// The machine-readable error code.
    pub code: Option<String>,
    pub param: Option<String>,
    /// vLLM and llama.cpp put an HTTP status in `code`, where OpenAI has a string.
    pub status: Option<u16>,
    pub rejected: RejectedFeatures,
}

/// The parts of the request that an error refers to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct RejectedFeatures {
    pub reasoning_effort: bool,
    pub system_role: bool,
    pub stop_strings: bool,
}

impl UpstreamError {
    /// For an error that came with the status 200.
    pub fn find_in_document(text: &str) -> Option<Self> {
        // Fast path: quotes inside strings are escaped, so few non-error documents match and get parsed.
        if !text.contains(r#""error""#) {
            return None;
        }
        let document: Value = serde_json::from_str(text).ok()?;
        let is_error = document["error"].is_object() || document["error"].is_string() || document["object"] == "error";
        is_error.then(|| Self::from_document(&document, text.as_bytes()))
    }

    /// The status says that it failed, so a body that cannot be read only leaves the message empty.
    pub async fn from_reply(reply: Reply) -> Self {
        Self::parse(&reply.whole(MAX_BODY_BYTES).await.unwrap_or_default())
    }

    pub fn parse(body: &[u8]) -> Self {
        Self::from_document(&serde_json::from_slice(body).unwrap_or_default(), body)
    }

    fn from_document(document: &Value, body: &[u8]) -> Self {
        let error = if document["error"].is_object() { &document["error"] } else { document };
        let message = match [&error["message"], &error["error"], &error["detail"]].into_iter().find_map(Value::as_str) {
            Some(message) => message.to_owned(),
            None => String::from_utf8_lossy(body).split_whitespace().collect::<Vec<_>>().join(" "),
        };
        // Clients shorten their history when they see this code, which no other engine gives.
        let is_too_long = error["type"] == "exceed_context_size_error"
            || CONTEXT_LENGTH_PHRASES.iter().any(|phrase| message.contains(phrase));
        // An error in a stream has no status of its own.
        let implied = match error["type"].as_str() {
            Some("invalid_request_error") => Some(400),
            Some("rate_limit_error") => Some(429),
            _ => is_too_long.then_some(400),
        };
        let stated =
            error["code"].as_u64().and_then(|code| code.try_into().ok()).filter(|status| (400..600).contains(status));
        let message: String = message.chars().take(MAX_MESSAGE_LENGTH).collect();
        let code = if is_too_long { Some(CONTEXT_LENGTH_EXCEEDED) } else { error["code"].as_str() };
        let param = error["param"].as_str();
        let text = [&message, param.unwrap_or_default(), code.unwrap_or_default()].join("\n").to_lowercase();
        let mentions = |phrases: &[&str]| phrases.iter().any(|phrase| text.contains(phrase));
        let rejected = RejectedFeatures {
            reasoning_effort: mentions(&["reasoning effort", "reasoning_effort"]),
            system_role: mentions(&["system message", "system role", "system turn", "must alternate"]),
            stop_strings: mentions(&["stop"]),
        };
        Self {
            message,
            code: code.map(str::to_owned),
            param: param.map(str::to_owned),
            status: stated.or(implied),
            rejected,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::protocol::error::ApiError;

    #[test]
    fn the_message_is_found_in_each_shape() {
        for body in [
            r#"{"error": {"message": "no good", "code": "x"}}"#,
            r#"{"object": "error", "message": "no good", "code": 404}"#,
            r#"{"error": "no good"}"#,
            r#"{"detail": "no good"}"#,
            "no\r\n good\n",
        ] {
            assert_eq!(UpstreamError::parse(body.as_bytes()).message, "no good", "{body}");
        }
    }

    #[test]
    fn overlong_prompt_maps_to_context_length_exceeded() {
        for message in [
            "This model's maximum context length is 8 tokens.",
            "max_tokens=32000 cannot be greater than max_model_len=8192.",
            "The input (9000 tokens) is longer than the model's context length (8192 tokens).",
            "max_completion_tokens is too large: 32000.This model supports at most 8192 completion tokens.",
            "max_tokens is too large: 32000. This model supports at most 4096 completion tokens.",
        ] {
            let error =
                UpstreamError::parse(json!({"error": {"message": message, "code": 400}}).to_string().as_bytes());
            assert_eq!((error.code.as_deref(), error.status), (Some(CONTEXT_LENGTH_EXCEEDED), Some(400)));
        }
    }

    #[test]
    fn metainfer_error_event_keeps_its_status() {
        for (status, read) in [(400, Some(400)), (429, Some(429)), (503, None)] {
            let event = ApiError::new(status, "any", "no").body().to_string();
            assert_eq!(UpstreamError::find_in_document(&event).unwrap().status, read);
        }
    }
}
