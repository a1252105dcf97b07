//! Parses a response into one type: streamed or not, completion or chat, with log-probabilities in the format of OpenAI
//! and vLLM or of llama.cpp.

use metainfer_util::sse;
use serde_json::Value;

use super::{ClientError, parse};
use crate::reference::cases::Step;

pub(super) const NON_FINITE_LOGPROB: &str = "a log-probability is not a finite number";
const MISSING_TOKEN_IDS: &str = "the log-probabilities do not name tokens by id";

#[derive(Debug, Default)]
pub(crate) struct CompletionResponse {
    pub(crate) text: String,
    pub(crate) finish_reason: Option<String>,
    pub(crate) prompt_tokens: Option<u64>,
    pub(crate) completion_tokens: Option<u64>,
    /// Empty unless log-probabilities were requested. No step is empty.
    pub(crate) steps: Vec<Step>,
    /// The steps came as `logprobs.content`, which has no entry for a token that ends inside a character.
    pub(crate) merges_characters: bool,
}

impl CompletionResponse {
    pub(super) fn from_json(document: &Value) -> Result<Self, ClientError> {
        if extract_text(&document["choices"][0]).is_none() {
            return Err(ClientError::malformed("the reply has no choice with a text", document));
        }
        let mut response = Self::default();
        response.merge_chunk(document)?;
        Ok(response)
    }

    pub(super) fn from_events(events: impl Iterator<Item = Result<String, ClientError>>) -> Result<Self, ClientError> {
        let mut response = Self::default();
        for event in events {
            match event?.as_str() {
                sse::DONE => return Ok(response),
                data => response.merge_chunk(&parse(data)?)?,
            }
        }
        Err(ClientError::malformed("the stream ended without [DONE]", format!("{:?}", response.text)))
    }

    fn merge_chunk(&mut self, document: &Value) -> Result<(), ClientError> {
        if !document["error"].is_null() {
            return Err(ClientError::malformed("the response was interrupted by an error", &document["error"]));
        }
        let (choice, usage) = (&document["choices"][0], &document["usage"]);
        self.text += &extract_text(choice).unwrap_or_default();
        self.finish_reason = choice["finish_reason"].as_str().map(String::from).or(self.finish_reason.take());
        self.prompt_tokens = usage["prompt_tokens"].as_u64().or(self.prompt_tokens);
        self.completion_tokens = usage["completion_tokens"].as_u64().or(self.completion_tokens);

        let logprobs = &choice["logprobs"];
        self.merges_characters |= logprobs["content"].is_array();
        let token_count = as_slice_or_empty(&logprobs["tokens"]).len();
        let steps = match logprobs["content"].as_array() {
            Some(entries) => entries.iter().map(parse_entry_step).collect::<Result<Vec<_>, _>>(),
            None => (0..token_count).map(|index| parse_column_step(logprobs, index)).collect(),
        };
        self.steps.extend(steps.map_err(|summary| ClientError::malformed(summary, logprobs))?);
        Ok(())
    }
}

fn extract_text(choice: &Value) -> Option<String> {
    if let Some(text) = choice["text"].as_str() {
        return Some(text.into());
    }
    let message = choice.get("message").or_else(|| choice.get("delta"))?;
    // Some servers return reasoning in a separate field.
    Some(["reasoning_content", "content"].iter().filter_map(|key| message[key].as_str()).collect())
}

fn as_slice_or_empty(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn parse_token_logprob(id: Option<u32>, logprob: &Value) -> Result<(u32, f32), &'static str> {
    let logprob = logprob.as_f64().map(|logprob| logprob as f32).filter(|logprob| logprob.is_finite());
    Ok((id.ok_or(MISSING_TOKEN_IDS)?, logprob.ok_or(NON_FINITE_LOGPROB)?))
}

fn parse_token_id(label: &str) -> Option<u32> {
    label.strip_prefix("token_id:")?.parse().ok()
}

fn parse_column_step(logprobs: &Value, index: usize) -> Result<Step, &'static str> {
    let id = logprobs["tokens"][index].as_str().and_then(parse_token_id);
    let chosen = parse_token_logprob(id, &logprobs["token_logprobs"][index])?;
    let others = logprobs["top_logprobs"][index].as_object().into_iter().flatten();
    build_step(chosen, others.map(|(label, logprob)| parse_token_logprob(parse_token_id(label), logprob)))
}

fn parse_entry_step(entry: &Value) -> Result<Step, &'static str> {
    let read = |entry: &Value| {
        let id = entry["id"].as_u64().and_then(|id| u32::try_from(id).ok());
        parse_token_logprob(id.or_else(|| entry["token"].as_str().and_then(parse_token_id)), &entry["logprob"])
    };
    build_step(read(entry)?, as_slice_or_empty(&entry["top_logprobs"]).iter().map(read))
}

/// The chosen token, then the distinct alternatives by descending log-probability.
fn build_step(
    chosen: (u32, f32),
    others: impl Iterator<Item = Result<(u32, f32), &'static str>>,
) -> Result<Step, &'static str> {
    let mut step = vec![chosen];
    for other in others.take(100) {
        let other = other?;
        if step.iter().all(|&(id, _)| id != other.0) {
            step.push(other);
        }
    }
    step[1..].sort_by(|left, right| right.1.total_cmp(&left.1));
    Ok(step)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(logprobs: Value) -> Result<CompletionResponse, ClientError> {
        CompletionResponse::from_json(&json!({"choices": [{"text": "a", "logprobs": logprobs}]}))
    }

    #[test]
    fn both_logprob_formats_parse_identically() {
        let columns = read(json!({"tokens": ["token_id:7"], "token_logprobs": [-1.0],
            "top_logprobs": [{"token_id:2": -3.0, "token_id:7": -1.0, "token_id:4": -2.0}]}));
        let entries = read(json!({"content": [{"id": 7, "token": "a", "logprob": -1.0,
            "top_logprobs": [{"id": 7, "logprob": -1.0}, {"id": 4, "logprob": -2.0}, {"id": 2, "logprob": -3.0}]}]}));
        let (columns, entries) = (columns.unwrap(), entries.unwrap());
        assert_eq!(columns.steps, [[(7, -1.0), (4, -2.0), (2, -3.0)]]);
        assert_eq!(entries.steps, columns.steps);
        assert!(entries.merges_characters && !columns.merges_characters);
    }

    #[test]
    fn rejects_missing_ids_and_non_finite_logprobs() {
        let summarize =
            |token, logprob| read(json!({"tokens": [token], "token_logprobs": [logprob]})).unwrap_err().summarize();
        assert_eq!(summarize("a", json!(-1.0)), MISSING_TOKEN_IDS);
        assert_eq!(summarize("token_id:1", json!(null)), NON_FINITE_LOGPROB);
        assert_eq!(summarize("token_id:1", json!(-1e300)), NON_FINITE_LOGPROB);
        assert_eq!(parse(r#"{"token_logprobs": [NaN]}"#).unwrap_err().summarize(), NON_FINITE_LOGPROB);
    }
}
