//! Stop strings beyond an upstream's limit. vLLM and OpenAI accept four, so the rest are applied to the response here.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use serde_json::{Value, json};

use super::Upstream;
use super::relay::{RelayError, relay_request};
use super::target::Target;
use crate::protocol::body::{RequestBody, Stop};
use crate::protocol::output::Output;
use crate::protocol::request::{InferenceRequest, MAX_STOP_BYTES};

const UPSTREAM_LIMIT: usize = 4;
/// Bounds the time spent on each chunk.
const MAX_STOPS: usize = 96;
/// These need token boundaries, which only the upstream has. With them, its rejection is passed on.
const TOKEN_LEVEL_FIELDS: [&str; 4] = ["logprobs", "echo", "min_tokens", "include_stop_str_in_output"];
/// In the order in which a model generates them.
const TEXT_FIELDS: [&str; 4] = ["reasoning_content", "reasoning", "content", "text"];

pub(super) async fn relay_with_stops(
    upstream: &Upstream,
    target: Arc<Target>,
    request: &InferenceRequest,
) -> Result<Output, RelayError> {
    let Some(mut stops) = get_stops_over_limit(&request.body) else {
        return relay_request(upstream, target, request, None).await;
    };
    if !target.has_stop_limit.load(Relaxed) {
        match relay_request(upstream, target.clone(), request, None).await {
            Err(failure) if failure.rejected.stop_strings => {}
            result => return result,
        }
    }
    let mut request = request.clone();
    request.body.stop = Some(Stop::List(stops.drain(..UPSTREAM_LIMIT).collect()));
    let filter = StopFilter::new(stops, &request.body);
    if let Some(options) = request.body.stream_options.as_mut().filter(|_| filter.includes_usage && target.is_vllm()) {
        // With usage in every chunk, the stream can be cancelled at the stop string.
        options.extra["continuous_usage_stats"] = true.into();
    }
    let output = relay_request(upstream, target.clone(), &request, Some(filter)).await?;
    target.has_stop_limit.store(true, Relaxed);
    Ok(output)
}

fn get_stops_over_limit(body: &RequestBody) -> Option<Vec<String>> {
    let stops = body.stop.as_ref()?.as_slice();
    let is_set = |field: &&str| match &body.extra[field] {
        Value::Null | Value::Bool(false) => false,
        value => *field == "logprobs" || value != 0,
    };
    let can_filter = (UPSTREAM_LIMIT + 1..=MAX_STOPS).contains(&stops.len())
        && !TOKEN_LEVEL_FIELDS.iter().any(is_set)
        && stops.iter().all(|stop| (1..=MAX_STOP_BYTES).contains(&stop.len()));
    can_filter.then(|| stops.to_vec())
}

pub(crate) struct StopFilter {
    stops: Vec<String>,
    choice_count: usize,
    includes_usage: bool,
    choices: BTreeMap<u64, ChoiceState>,
}

#[derive(Default)]
struct ChoiceState {
    /// For each of [`TEXT_FIELDS`], the suffix that may be the start of a stop string.
    buffers: [String; 4],
    is_finished: bool,
    is_truncated: bool,
}

impl StopFilter {
    fn new(stops: Vec<String>, body: &RequestBody) -> Self {
        let prompts = body.extra["prompt"].as_array().filter(|prompts| !prompts.iter().any(Value::is_number));
        let choices_per_prompt = body.extra["n"].as_u64().unwrap_or(1) as usize;
        Self {
            stops,
            choice_count: prompts.map_or(1, Vec::len).saturating_mul(choices_per_prompt),
            includes_usage: body.is_streamed() && body.includes_usage(),
            choices: BTreeMap::new(),
        }
    }

    /// The chunks to send for `chunk`, and whether the stream ends here, ahead of the upstream's.
    pub fn filter_chunk(&mut self, mut chunk: Value) -> ([Option<Value>; 2], bool) {
        let usage = chunk.get_mut("usage").map(Value::take).unwrap_or_default();
        self.filter_choices(&mut chunk, false);
        let is_complete = self.choices.values().filter(|choice| choice.is_finished).count() >= self.choice_count;
        let is_truncated = self.choices.values().any(|choice| choice.is_truncated);
        // A chunk's usage covers one choice. Without a total, the stream is drained up to the upstream's own.
        let is_done =
            is_complete && is_truncated && (!self.includes_usage || usage.is_object() && self.choice_count == 1);
        let usage_chunk = (is_done && self.includes_usage).then(|| {
            let mut usage_chunk = chunk.clone();
            (usage_chunk["choices"], usage_chunk["usage"]) = (json!([]), usage);
            usage_chunk
        });
        ([Some(chunk).filter(|chunk| chunk["choices"][0].is_object()), usage_chunk], is_done)
    }

    pub fn filter_choices(&mut self, document: &mut Value, is_final: bool) {
        let Some(choices) = document.get_mut("choices").and_then(Value::as_array_mut) else { return };
        choices.retain_mut(|choice| {
            let state = self.choices.entry(choice["index"].as_u64().unwrap_or(0)).or_default();
            let is_active = choice.is_object() && !state.is_truncated;
            if is_active {
                state.filter_choice(choice, &self.stops, is_final);
            }
            is_active
        });
    }
}

impl ChoiceState {
    fn filter_choice(&mut self, choice: &mut Value, stops: &[String], is_final: bool) {
        self.is_finished = is_final || choice["finish_reason"].is_string();
        let message = match ["message", "delta"].into_iter().find(|&key| choice[key].is_object()) {
            Some(key) => &mut choice[key],
            None => &mut *choice,
        };
        let has_text = |message: &Value, field: &str| message[field].as_str().is_some_and(|text| !text.is_empty());
        let (has_content, has_calls) = (has_text(message, "content"), message["tool_calls"][0].is_object());
        let mut matched = None;
        for (field, buffer) in TEXT_FIELDS.into_iter().zip(&mut self.buffers) {
            let is_reasoning = field.starts_with("reasoning");
            *buffer += message[field].as_str().unwrap_or_default();
            if buffer.is_empty() {
                continue;
            }
            let end = match find_stop(buffer, stops) {
                _ if matched.is_some() && !is_reasoning => 0,
                Some((start, stop)) => {
                    matched = Some(stop);
                    start
                }
                None if self.is_finished || has_calls || is_reasoning && has_content => buffer.len(),
                None => find_partial_stop(buffer, stops),
            };
            message[field] = buffer.drain(..end).collect::<String>().into();
        }
        if let Some(stop) = matched {
            if let Some(message) = message.as_object_mut() {
                message.shift_remove("tool_calls");
            }
            (choice["finish_reason"], choice["stop_reason"]) = ("stop".into(), stop.into());
            (self.is_finished, self.is_truncated) = (true, true);
        }
    }
}

/// The match that ends first, so that the result does not depend on chunk boundaries.
fn find_stop<'a>(text: &str, stops: &'a [String]) -> Option<(usize, &'a str)> {
    let matches = stops.iter().filter_map(|stop| Some((text.find(stop)?, stop.as_str())));
    matches.min_by_key(|&(start, stop)| (start + stop.len(), start))
}

/// The offset of the longest suffix that is a prefix of a stop string.
fn find_partial_stop(text: &str, stops: &[String]) -> usize {
    let is_prefix = |&start: &usize| stops.iter().any(|stop| stop.starts_with(&text[start..]));
    text.char_indices().map(|(start, _)| start).find(is_prefix).unwrap_or(text.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn streamed_text_equals_the_truncated_text_for_any_chunk_boundaries() {
        let mut truncated_count = 0;
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut generate_text = |lengths| -> String {
                (0..random.usize(lengths)).map(|_| ['a', 'b', '好'][random.usize(..3)]).collect()
            };
            let stops = vec![generate_text(2..5), generate_text(3..6)];
            let deltas: Vec<_> = (0..5).map(|_| generate_text(0..5)).collect();
            let (mut expected, mut expected_reason) = (String::new(), "length");
            for character in deltas.concat().chars() {
                expected.push(character);
                if let Some(length) = stops.iter().filter(|stop| expected.ends_with(*stop)).map(String::len).max() {
                    expected.truncate(expected.len() - length);
                    (expected_reason, truncated_count) = ("stop", truncated_count + 1);
                    break;
                }
            }

            let choices = deltas.iter().map(|delta| json!({"delta": {"content": delta}}));
            let choices = choices.chain([json!({"delta": {}, "finish_reason": "length"})]);
            let mut filter = StopFilter::new(stops, &RequestBody::default());
            let chunks = choices.flat_map(|choice| filter.filter_chunk(json!({"choices": [choice]})).0).flatten();
            let choices: Vec<_> = chunks.map(|chunk| chunk["choices"][0].clone()).collect();
            let text: String = choices.iter().filter_map(|choice| choice["delta"]["content"].as_str()).collect();
            assert_eq!(text, expected, "seed {seed}");
            assert_eq!(choices.last().unwrap()["finish_reason"], expected_reason, "seed {seed}");
        }
        assert!((50..250).contains(&truncated_count));
    }

    #[test]
    fn a_stop_in_the_reasoning_drops_what_follows_in_that_choice_only() {
        let message = |reasoning| json!({"reasoning_content": reasoning, "content": "Yes", "tool_calls": [{}]});
        let choice = |index, reasoning| json!({"index": index, "message": message(reasoning)});
        let mut document = json!({"choices": [choice(0, "Hm END more"), choice(1, "Hm EN")]});
        StopFilter::new(vec!["END".into()], &json!({"n": 2}).into()).filter_choices(&mut document, true);
        assert_eq!(document["choices"][0]["message"], json!({"reasoning_content": "Hm ", "content": ""}));
        assert_eq!(document["choices"][1], choice(1, "Hm EN"));
    }
}
