//! The engine's output types: chunks, completions, logprobs, model metadata and statistics.

use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Serialize, Serializer};

use crate::{Device, Precision};

/// The output of one generated token.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Chunk {
    /// New text. It lags behind `tokens`, and may be empty, while a character is incomplete or the latest text is a
    /// prefix of a stop string.
    pub text: String,
    /// New tokens, with those that add no text: an end token, or the tokens of a stop string.
    pub tokens: Vec<Token>,
    /// Every token of the prompt, in the first chunk of a request that set `prompt_logprobs`. Otherwise empty.
    pub prompt_logprobs: Vec<Token>,
    /// Set in the last chunk.
    pub finish: Option<Finish>,
}

/// All chunks of a generation, concatenated.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Completion {
    /// The generated text, without the end token or stop string.
    pub text: String,
    /// Every generated token.
    pub tokens: Vec<Token>,
    /// Every token of the prompt, if the request set `prompt_logprobs`.
    pub prompt_logprobs: Vec<Token>,
    /// The finish reason and token counts.
    pub finish: Finish,
}

/// A token of a completion or a prompt.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Token {
    /// Its id in the vocabulary.
    pub id: u32,
    /// Its natural log probability under the model, before penalties, bias and temperature. `None` unless logprobs were
    /// requested, and for a prompt's first token.
    pub logprob: Option<f32>,
    /// The top logprobs at this position, in descending order.
    pub top: Vec<Alternative>,
}

impl Token {
    pub(crate) fn without_logprobs(id: u32) -> Self {
        Self { id, logprob: None, top: Vec::new() }
    }
}

/// One of the most probable tokens at a position.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Alternative {
    /// Its id in the vocabulary.
    pub id: u32,
    /// The natural logarithm of its probability.
    pub logprob: f32,
}

/// How a completion ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Finish {
    /// The finish reason.
    #[serde(flatten)]
    pub reason: FinishReason,
    /// The token counts.
    pub usage: Usage,
}

/// The reason that a completion ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(into = "FinishReasonFields")]
pub enum FinishReason {
    /// The model sampled one of its end tokens.
    EndToken,
    /// The text reached this stop string.
    StopString(String),
    /// The model sampled this one of the request's `stop_token_ids`.
    StopToken(u32),
    /// The completion reached `max_tokens`, or filled the context.
    Length,
}

#[derive(Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
struct FinishReasonFields {
    #[cfg_attr(feature = "schema", schemars(extend("enum" = ["end_token", "stop_string", "stop_token", "length"])))]
    reason: &'static str,
    stop_string: Option<String>,
}

impl From<FinishReason> for FinishReasonFields {
    fn from(reason: FinishReason) -> Self {
        let (reason, stop_string) = match reason {
            FinishReason::EndToken => ("end_token", None),
            FinishReason::StopString(stop_string) => ("stop_string", Some(stop_string)),
            FinishReason::StopToken(_) => ("stop_token", None),
            FinishReason::Length => ("length", None),
        };
        Self { reason, stop_string }
    }
}

/// Whether a completion starts inside a think block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(hidden)]
pub enum Thinking {
    /// The model has no think blocks, or the prompt has closed one.
    Off,
    /// The model may open one.
    Possible,
    /// The prompt has opened one.
    Open,
}

/// Token counts of one request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Usage {
    /// Tokens in the prompt.
    pub prompt_tokens: usize,
    /// Prompt tokens that were served from the prefix cache.
    pub cached_tokens: usize,
    /// Tokens generated, an end token included.
    pub completion_tokens: usize,
}

/// A loaded model, with every option resolved.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct ModelInfo {
    /// The directory or id, as passed to `load`.
    pub name: String,
    /// The directory that it was read from.
    #[serde(serialize_with = "serialize_lossy_path")]
    pub path: PathBuf,
    /// The name of its recipe.
    pub recipe: String,
    /// The weight precision. Never `Auto`.
    pub precision: Precision,
    /// The device. Never `Auto`.
    pub device: Device,
    /// The reason that [`Device::Auto`] fell back to the CPU, if it did.
    pub why_cpu: Option<String>,
    /// The name of the kernels in use.
    pub kernels: String,
    /// The number of compute threads.
    pub threads: usize,
    /// The maximum number of concurrent requests.
    pub max_batch: usize,
    /// The maximum number of tokens per request, prompt and completion together.
    pub max_seq: usize,
    /// The vocabulary size.
    pub vocabulary: usize,
    /// The memory of its matrices.
    pub weight_bytes: usize,
    /// When it became ready. Serialized as Unix seconds.
    #[serde(serialize_with = "serialize_unix_seconds")]
    #[cfg_attr(feature = "schema", schemars(with = "u64"))]
    pub loaded_at: SystemTime,
    /// The GPU and tier, for the server's health endpoint.
    #[doc(hidden)]
    #[serde(skip)]
    pub report: metainfer_gpu::Report,
}

fn serialize_lossy_path<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}

fn serialize_unix_seconds<S: Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_u64(time.duration_since(UNIX_EPOCH).map_or(0, |elapsed| elapsed.as_secs()))
}

/// Scheduler and KV cache statistics, as of the latest step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct EngineStats {
    /// Requests in the batch.
    pub running: usize,
    /// Requests waiting for admission to the batch.
    pub queued: usize,
    /// KV cache pages (blocks) referenced by running requests.
    pub pages_in_use: usize,
    /// Unreferenced pages, kept for prefix caching.
    pub pages_cached: usize,
    /// All pages.
    pub pages_total: usize,
    /// Slots of recurrent state that running requests hold. Only a model with linear attention has any.
    pub states_in_use: usize,
    /// Slots that hold a snapshot for prefix caching.
    pub states_saved: usize,
    /// All slots.
    pub states_total: usize,
    /// The memory of all pages and slots that were ever allocated.
    pub peak_cache_bytes: usize,
    /// The number of preemptions, in which a request releases its pages and is recomputed later.
    pub preemptions: u64,
    /// Draft tokens proposed by [speculative decoding](crate::EngineOptions::speculate).
    pub guessed_tokens: u64,
    /// Draft tokens that were accepted, each of which saved its request a step.
    pub accepted_tokens: u64,
}
