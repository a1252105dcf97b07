//! Log probabilities, in the chat and completions formats.

use metainfer_engine::{Engine, Token};
use serde_json::{Map, Value, json};

use crate::protocol::error::ApiError;

/// OpenAI's substitute for negative infinity, which JSON cannot represent.
const MIN_LOGPROB: f32 = -9999.0;

/// Per non-streaming response. Each entry uses up to 800 bytes until the response is written.
const MAX_ENTRIES: usize = 1 << 20;

pub(super) fn check_count(entries: usize) -> Result<(), ApiError> {
    if entries <= MAX_ENTRIES {
        return Ok(());
    }
    let message = format!(
        "the reply could hold {entries} log probabilities, and the limit is {MAX_ENTRIES}: \
         lower `max_tokens`, `n` or the alternatives, or ask for a stream"
    );
    Err(ApiError::invalid_value("logprobs", message))
}

pub(super) struct LogprobsEncoder<'a> {
    pub engine: &'a Engine,
    pub as_ids: bool,
}

impl LogprobsEncoder<'_> {
    pub fn encode_chat(&self, tokens: &[Token]) -> Value {
        let entry = |id, logprob| json!({"token": self.format_token(id), "logprob": to_json(logprob), "bytes": self.engine.token_bytes(id)});
        let content = tokens.iter().map(|token| {
            let mut sampled = entry(token.id, token.logprob.unwrap_or(MIN_LOGPROB));
            sampled["top_logprobs"] = token.top.iter().map(|other| entry(other.id, other.logprob)).collect();
            sampled
        });
        json!({"content": content.collect::<Value>(), "refusal": null})
    }

    pub fn encode_completion(&self, tokens: &[Token], text_offsets: &[usize]) -> Value {
        json!({
            "tokens": tokens.iter().map(|token| self.format_token(token.id)).collect::<Value>(),
            "token_logprobs": tokens.iter().map(|token| token.logprob.map(to_json)).collect::<Value>(),
            "top_logprobs": tokens.iter().map(|token| self.collect_top(token)).collect::<Value>(),
            "text_offset": text_offsets,
        })
    }

    /// The character offset of each token, starting at `position`, which is advanced.
    pub fn compute_offsets(&self, tokens: &[Token], position: &mut usize) -> Vec<usize> {
        let characters = |id| self.engine.token_bytes(id).iter().filter(|&&byte| !is_continuation(byte)).count();
        tokens.iter().map(|token| std::mem::replace(position, *position + characters(token.id))).collect()
    }

    /// The top tokens, and the sampled one even if it is not among them.
    fn collect_top(&self, token: &Token) -> Option<Map<String, Value>> {
        let sampled = (token.id, token.logprob?);
        let mut alternatives = Map::new();
        for (id, logprob) in token.top.iter().map(|other| (other.id, other.logprob)).chain([sampled]) {
            alternatives.entry(self.format_token(id)).or_insert(to_json(logprob));
        }
        Some(alternatives)
    }

    /// The result is used as a map key, so tokens that are empty or invalid UTF-8 need distinct strings.
    fn format_token(&self, id: u32) -> String {
        let bytes = if self.as_ids { Vec::new() } else { self.engine.token_bytes(id) };
        match String::from_utf8(bytes) {
            Ok(text) if text.is_empty() => format!("token_id:{id}"),
            Ok(text) => text,
            Err(part) => {
                part.as_bytes().iter().fold("bytes:".to_owned(), |label, byte| format!("{label}\\x{byte:02x}"))
            }
        }
    }
}

fn is_continuation(byte: u8) -> bool {
    byte & 0b1100_0000 == 0b1000_0000
}

fn to_json(logprob: f32) -> Value {
    logprob.max(MIN_LOGPROB).into()
}
