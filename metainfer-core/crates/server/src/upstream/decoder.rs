//! Turns an upstream's JSON documents into a [`Payload`]. A document is parsed only if it must be translated, changed or
//! metered. Otherwise its bytes pass through, with our name for the model.

use std::sync::Arc;

use metainfer_util::exact_number;
use serde::Deserialize;
use serde_json::Value;

use super::rename::push_renamed;
use super::stop_strings::StopFilter;
use crate::protocol::ApiFormat;
use crate::protocol::error::ApiError;
use crate::protocol::openai::REASONING_FIELDS;
use crate::protocol::openai::decode::{decode_chunk, decode_usage, find_string, parse_document};
use crate::protocol::output::{Batch, Payload, Usage};
use crate::protocol::request::{Endpoint, InferenceRequest};

/// Reads a document's usage without allocating.
#[derive(Deserialize)]
struct UsageField {
    usage: Option<Usage>,
}

/// llama.cpp ends a stream with its token counts even without `include_usage`. The gateway never adds that option, since
/// it changes other chunks too: vLLM moves `system_fingerprint`, llama.cpp `timings`, and OpenAI adds `usage: null`.
#[derive(Deserialize)]
struct TimingsField {
    timings: Timings,
}

#[derive(Deserialize)]
struct Timings {
    #[serde(default)]
    cache_n: u64,
    /// Excludes the cached tokens.
    prompt_n: u64,
    predicted_n: u64,
}

pub(crate) struct Decoder {
    /// Our name for the model. `None` unless the output is translated.
    translated_model: Option<Arc<str>>,
    /// The same name as a JSON value, and serialized.
    model: Value,
    model_json: String,
    is_chat: bool,
    is_streamed: bool,
    stop_filter: Option<StopFilter>,
    is_awaiting_token: bool,
    /// Its `end` is set if the stream ends ahead of the upstream's.
    batch: Batch,
}

impl Decoder {
    pub fn new(request: &InferenceRequest, stop_filter: Option<StopFilter>) -> Self {
        let is_translated = !matches!(request.format, ApiFormat::OpenAi(_));
        let model = Value::from(request.model.as_str());
        Self {
            translated_model: is_translated.then(|| request.model.as_str().into()),
            model_json: model.to_string(),
            model,
            is_chat: request.endpoint == Endpoint::Chat,
            is_streamed: request.body.is_streamed(),
            stop_filter,
            is_awaiting_token: request.body.is_streamed() && !is_translated,
            batch: create_empty_batch(is_translated),
        }
    }

    /// Adds the data of one event, or a non-streaming body.
    pub fn push_document(&mut self, text: &str) {
        if self.batch.end.is_none()
            && let Err(error) = self.decode_document(text)
        {
            self.batch.end = Some(Err(error));
        }
    }

    pub fn take_batch(&mut self) -> Batch {
        std::mem::replace(&mut self.batch, create_empty_batch(self.translated_model.is_some()))
    }

    fn decode_document(&mut self, text: &str) -> Result<(), ApiError> {
        let has_reasoning = self.is_chat && text.contains("\"reasoning");
        let mut document = if self.translated_model.is_some() {
            parse_document(text)?
        } else if (self.stop_filter.is_some() || self.is_awaiting_token || has_reasoning)
            && let Ok(document) = parse_document(text)
        {
            document
        } else {
            let field = text.contains("\"completion_tokens\"").then(|| serde_json::from_str::<UsageField>(text).ok());
            self.append_text(text, true, field.flatten().and_then(|field| field.usage));
            return Ok(());
        };
        match self.stop_filter.as_mut().filter(|_| document["choices"][0].is_object()) {
            None => self.append_document(document, Some(text)),
            Some(filter) if !self.is_streamed => {
                filter.filter_choices(&mut document, true);
                self.append_document(document, None)
            }
            Some(filter) => {
                let (chunks, is_done) = filter.filter_chunk(document);
                self.batch.end = is_done.then_some(Ok(()));
                chunks.into_iter().flatten().try_for_each(|chunk| self.append_document(chunk, None))
            }
        }
    }

    /// `original` is the upstream's text, if `document` is unchanged.
    fn append_document(&mut self, mut document: Value, original: Option<&str>) -> Result<(), ApiError> {
        match (&mut self.batch.payload, &self.translated_model) {
            (Payload::Chunks(chunks), Some(model)) => {
                chunks.push(decode_chunk(&document, model)?);
                return Ok(());
            }
            (Payload::Relayed { has_token, .. }, _) if self.is_awaiting_token && contains_token(&document) => {
                (*has_token, self.is_awaiting_token) = (true, false);
            }
            _ => {}
        }
        let is_changed = self.is_chat && add_reasoning_aliases(&mut document);
        let usage = decode_usage(&document);
        if let Some(text) = original.filter(|_| !is_changed) {
            self.append_text(text, true, usage);
        } else {
            if let Some(model @ (Value::String(_) | Value::Null)) = document.get_mut("model") {
                model.clone_from(&self.model);
            }
            self.append_text(&exact_number::unmark(document.to_string()), false, usage);
        }
        Ok(())
    }

    fn append_text(&mut self, document: &str, has_upstream_model: bool, document_usage: Option<Usage>) {
        let Payload::Relayed { text, usage, .. } = &mut self.batch.payload else { return };
        // The event is framed here so that the document is copied only once.
        let (prefix, suffix) = if self.is_streamed { ("data: ", "\n\n") } else { ("", "") };
        text.reserve(prefix.len() + document.len() + self.model_json.len() + suffix.len());
        text.push_str(prefix);
        match has_upstream_model {
            true => push_renamed(text, document, &self.model_json),
            false => text.push_str(document),
        }
        text.push_str(suffix);
        *usage = document_usage.or_else(|| read_timings(document)).or(*usage);
    }
}

fn read_timings(document: &str) -> Option<Usage> {
    let field = document.contains("\"predicted_n\"").then(|| serde_json::from_str::<TimingsField>(document))?;
    let Timings { cache_n, prompt_n, predicted_n } = field.ok()?.timings;
    Some(Usage { prompt_tokens: prompt_n.saturating_add(cache_n), completion_tokens: predicted_n, ..Usage::default() })
}

fn create_empty_batch(is_translated: bool) -> Batch {
    let relayed = Payload::Relayed { text: String::new(), has_token: false, usage: None };
    Batch { payload: if is_translated { Payload::Chunks(Vec::new()) } else { relayed }, end: None }
}

fn contains_token(chunk: &Value) -> bool {
    let choice = &chunk["choices"][0];
    let is_output = |value: &Value| value.is_array() || value.as_str().is_some_and(|text| !text.is_empty());
    let mut delta = choice["delta"].as_object().into_iter().flatten();
    is_output(&choice["text"]) || delta.any(|(key, value)| key != "role" && is_output(value))
}

/// Sets the reasoning under both names, as the built-in engine does. Returns whether `document` changed.
fn add_reasoning_aliases(document: &mut Value) -> bool {
    let mut is_changed = false;
    for choice in document.get_mut("choices").and_then(Value::as_array_mut).into_iter().flatten() {
        let key = if choice["message"].is_object() { "message" } else { "delta" };
        let Some(reasoning) = find_string(&choice[key], &REASONING_FIELDS).map(Value::from) else { continue };
        for field in REASONING_FIELDS {
            is_changed |= std::mem::replace(&mut choice[key][field], reasoning.clone()) != reasoning;
        }
    }
    is_changed
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn decode_stream(format: ApiFormat, documents: &[&str]) -> Batch {
        let request =
            InferenceRequest { model: "ours".into(), ..InferenceRequest::new(format, json!({"stream": true}).into()) };
        let mut decoder = Decoder::new(&request, None);
        documents.iter().for_each(|document| decoder.push_document(document));
        decoder.take_batch()
    }

    #[test]
    fn relays_bytes_unchanged_except_for_the_model_and_reports_token_and_usage() {
        let documents = [
            r#"{"model": "theirs", "choices": [{"delta": {"content": "a"}}], "x": 1.10}"#,
            "not JSON",
            r#"{"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 1}}"#,
        ];
        let Batch { payload, end } = decode_stream(ApiFormat::OpenAi(Endpoint::Chat), &documents);
        let Payload::Relayed { text, has_token, usage } = payload else { panic!("expected relayed text") };
        assert_eq!(text, documents.map(metainfer_util::sse::format_event).concat().replace("theirs", "ours"));
        assert_eq!(usage.map(|usage| (usage.prompt_tokens, usage.completion_tokens)), Some((3, 1)));
        assert!(has_token && end.is_none());
    }

    #[test]
    fn invalid_json_ends_a_translated_stream_after_the_preceding_chunks() {
        let Batch { payload, end } = decode_stream(ApiFormat::Responses, &["{}", "not JSON", "{}"]);
        assert!(matches!(payload, Payload::Chunks(chunks) if chunks.len() == 1));
        assert_eq!(end.unwrap().unwrap_err().code, "upstream_error");
    }
}
