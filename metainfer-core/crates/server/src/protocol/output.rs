//! What a backend returns: typed chunks, or an upstream's bytes where the client takes them unchanged.

use std::sync::Arc;

use futures_util::stream::BoxStream;
use serde::Deserialize;
use serde_json::Value;

use super::error::ApiError;

pub(crate) enum Output {
    /// A non-streaming response, which is a single chunk.
    Complete(Payload),
    /// Dropping the stream cancels generation.
    Stream(BoxStream<'static, Batch>),
}

/// Why a backend returned no [`Output`]. Nothing has been sent to the client.
#[derive(Debug)]
pub(crate) enum BackendError {
    /// The error is the response: no fallback model is tried.
    Rejected(ApiError),
    /// A fallback model may be tried.
    Failed(ApiError),
}

impl BackendError {
    pub fn into_api_error(self) -> ApiError {
        let (Self::Rejected(error) | Self::Failed(error)) = self;
        error
    }
}

/// The stream events that are ready together, and are sent in one write.
pub(crate) struct Batch {
    pub payload: Payload,
    /// Set in the last batch.
    pub end: Option<Result<(), ApiError>>,
}

impl Batch {
    pub fn from_error(error: ApiError) -> Self {
        Self { payload: Payload::Chunks(Vec::new()), end: Some(Err(error)) }
    }
}

pub(crate) enum Payload {
    Chunks(Vec<Chunk>),
    /// Only for a request in OpenAI's format. `text` is the JSON body, or whole server-sent events. `has_token` is
    /// only determined until it has been true once.
    Relayed {
        text: String,
        has_token: bool,
        usage: Option<Usage>,
    },
}

impl Payload {
    /// Whether it holds generated output. A chat stream sends the role before any.
    pub fn has_token(&self) -> bool {
        match self {
            Self::Chunks(chunks) => {
                chunks.iter().flat_map(|chunk| &chunk.choices).any(|choice| !choice.content.is_empty())
            }
            Self::Relayed { has_token, .. } => *has_token,
        }
    }

    pub fn get_usage(&self) -> Option<Usage> {
        match self {
            Self::Chunks(chunks) => chunks.iter().rev().find_map(|chunk| chunk.usage),
            Self::Relayed { usage, .. } => *usage,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Chunk {
    /// `None` if an upstream's chunk has no `model`.
    pub model: Option<Arc<str>>,
    pub choices: Vec<Choice>,
    pub usage: Option<Usage>,
}

#[derive(Clone, Debug)]
pub(crate) struct Choice {
    pub index: usize,
    pub content: Content,
    /// In the shape of the request's OpenAI endpoint. No other format has log probabilities.
    pub logprobs: Option<Value>,
    pub finish_reason: Option<FinishReason>,
    pub stop_reason: Option<StopReason>,
}

#[derive(Clone, Debug)]
pub(crate) enum Content {
    /// Of `/v1/completions`.
    Text(String),
    /// Opens a choice of a chat stream.
    Role,
    Delta(Message),
    Message(Message),
}

impl Content {
    pub fn is_empty(&self) -> bool {
        match self {
            Self::Text(text) => text.is_empty(),
            Self::Role => true,
            Self::Delta(message) | Self::Message(message) => {
                message.reasoning.is_empty() && message.text.is_empty() && message.tool_calls.is_empty()
            }
        }
    }
}

/// An assistant message, or an increment of one.
#[derive(Clone, Debug)]
pub(crate) struct Message {
    pub reasoning: String,
    pub text: String,
    pub tool_calls: Vec<ToolCall>,
}

/// In an upstream's delta, any of the strings may be empty and `arguments` may be a fragment.
#[derive(Clone, Debug)]
pub(crate) struct ToolCall {
    pub index: u64,
    pub id: String,
    pub name: String,
    pub arguments: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FinishReason {
    Stop,
    Length,
    ToolCalls,
    ContentFilter,
    Abort,
}

#[derive(Clone, Debug)]
pub(crate) enum StopReason {
    String(String),
    TokenId(u32),
}

/// `Deserialize` reads only the two counts that are metered.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Usage {
    pub prompt_tokens: u64,
    pub completion_tokens: u64,
    #[serde(skip)]
    pub cached_tokens: u64,
    #[serde(skip)]
    pub reasoning_tokens: u64,
}
