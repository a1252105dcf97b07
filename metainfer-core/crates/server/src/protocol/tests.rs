//! Properties of the translations. `tests/gateway/protocols.rs` has the examples.

use fastrand::Rng;
use futures_util::{FutureExt, StreamExt, stream};
use metainfer_util::sse;
use serde_json::json;

use super::blocks::ResponseState;
use super::body::Role;
use super::openai::decode::{decode_chunk, parse_document};
use super::output::{Batch, Chunk, Output, Payload};
use super::*;
use crate::{Body, Response};

const FORMATS: [ApiFormat; 2] = [ApiFormat::Responses, ApiFormat::Anthropic];
const ARGUMENTS: &str = r#"{"id":100000000000000000123,"list":[0.12345678901234567890123,1.10,1E+2]}"#;

fn create_chunk(document: &str) -> Chunk {
    decode_chunk(&parse_document(document).unwrap(), &"model".into()).unwrap()
}

/// One batch per document, and a last one that ends the stream.
fn create_batches(documents: impl IntoIterator<Item = String>) -> Vec<Batch> {
    let payloads = documents.into_iter().map(|document| Payload::Chunks(vec![create_chunk(&document)]));
    let last_batch = Batch { payload: Payload::Chunks(Vec::new()), end: Some(Ok(())) };
    payloads.map(|payload| Batch { payload, end: None }).chain([last_batch]).collect()
}

fn create_delta_batches(deltas: &[Value]) -> Vec<Batch> {
    create_batches(deltas.iter().map(|delta| json!({"choices": [{"delta": delta}]}).to_string()))
}

fn encode_output(format: ApiFormat, output: Output) -> String {
    let request = json!({"input": "hi", "messages": [{"role": "user", "content": "hi"}]});
    match Response::from_output(output, format.convert_request(request).unwrap().1, None).unwrap().body {
        Body::Json(text) => text,
        Body::Events(events) => events.collect::<String>().now_or_never().unwrap(),
    }
}

fn encode_events(format: ApiFormat, batches: Vec<Batch>) -> Vec<Value> {
    let text = encode_output(format, Output::Stream(stream::iter(batches).boxed()));
    text.lines().filter_map(sse::parse_data_line).map(|data| serde_json::from_str(data).unwrap()).collect()
}

fn generate_text(rng: &mut Rng) -> String {
    let pieces = ["a", " ", "\n", "\n\n", "\"", "\\", "}", "猫", "🦀", "data: [DONE]", "\r"];
    (0..rng.usize(..8)).map(|_| rng.choice(pieces).unwrap()).chain(["."]).collect()
}

fn split_randomly(rng: &mut Rng, mut text: &str) -> Vec<String> {
    let mut pieces = Vec::new();
    while !text.is_empty() {
        let (piece, rest) = text.split_at(text.floor_char_boundary(rng.usize(..6)));
        pieces.push(piece.to_owned());
        text = rest;
    }
    pieces
}

/// A complete message, and the same as deltas in which its calls are interleaved.
fn generate_message(rng: &mut Rng) -> (Value, Vec<Value>) {
    let (reasoning, content) = (if rng.bool() { generate_text(rng) } else { String::new() }, generate_text(rng));
    let mut deltas: Vec<_> =
        split_randomly(rng, &reasoning).iter().map(|piece| json!({"reasoning_content": piece})).collect();
    deltas.extend(split_randomly(rng, &content).iter().map(|piece| json!({"content": piece})));
    let (mut calls, mut unsent) = (Vec::new(), Vec::<Vec<Value>>::new());
    let count = rng.usize(..4);
    while calls.len() < count || !unsent.is_empty() {
        if calls.len() < count && (unsent.is_empty() || rng.u8(..8) == 0) {
            let (index, arguments) = (calls.len(), json!({"text": generate_text(rng)}).to_string());
            let call = |arguments: &str| json!({"index": index, "id": format!("call_{index}"), "function": {"name": "f", "arguments": arguments}});
            let piece = |piece| json!({"tool_calls": [{"index": index, "function": {"arguments": piece}}]});
            deltas.push(json!({"tool_calls": [call("")]}));
            calls.push(call(&arguments));
            unsent.push(split_randomly(rng, &arguments).into_iter().rev().map(piece).collect());
        }
        let which = rng.usize(..unsent.len());
        deltas.extend(unsent[which].pop());
        unsent.retain(|pieces| !pieces.is_empty());
    }
    (json!({"reasoning_content": reasoning, "content": content, "tool_calls": calls}), deltas)
}

/// Each block's text, from its deltas. It checks that one block closes before the next opens.
fn collect_block_texts(events: &[Value]) -> Vec<String> {
    let (mut texts, mut is_open) = (Vec::<String>::new(), false);
    for event in events {
        match event["type"].as_str().unwrap() {
            "content_block_start" | "response.output_item.added" => {
                assert!(!std::mem::replace(&mut is_open, true));
                texts.push(String::new());
            }
            "content_block_stop" | "response.output_item.done" => assert!(std::mem::take(&mut is_open)),
            "content_block_delta" | "response.output_text.delta" | "response.reasoning_text.delta" => assert!(is_open),
            _ => {}
        }
        if let Some(index) = event.get("index").or(event.get("output_index")) {
            assert_eq!(*index, texts.len() - 1, "{event}");
            let delta = &event["delta"];
            let pieces = [delta, &delta["text"], &delta["thinking"], &delta["partial_json"]];
            texts.last_mut().unwrap().extend(pieces.into_iter().filter_map(Value::as_str));
        }
    }
    assert!(!is_open);
    texts
}

#[test]
fn deltas_yield_the_blocks_of_the_complete_message_for_any_chunking() {
    for seed in 0..100 {
        let (message, deltas) = generate_message(&mut Rng::with_seed(seed));
        let calls = message["tool_calls"].as_array().unwrap().iter().map(|call| &call["function"]["arguments"]);
        let expected = [&message["reasoning_content"], &message["content"]].into_iter().chain(calls);
        let expected: Vec<_> = expected.filter_map(Value::as_str).filter(|text| !text.is_empty()).collect();
        for format in FORMATS {
            assert_eq!(
                collect_block_texts(&encode_events(format, create_delta_batches(&deltas))),
                expected,
                "seed {seed}"
            );
            let batches = create_batches([json!({"choices": [{"message": message}]}).to_string()]);
            assert_eq!(collect_block_texts(&encode_events(format, batches)), expected, "seed {seed}");
        }
    }
}

#[test]
fn truncated_stream_ends_with_an_error_event() {
    for seed in 0..6 {
        let deltas = generate_message(&mut Rng::with_seed(seed)).1;
        for length in 0..=deltas.len() {
            for (format, last) in FORMATS.into_iter().zip(["response.failed", "error"]) {
                let batches = create_delta_batches(&deltas[..length]).into_iter().take(length).collect();
                assert_eq!(encode_events(format, batches).last().unwrap()["type"], last, "seed {seed}");
            }
        }
    }
}

#[test]
fn nonstandard_tool_call_deltas_are_normalized() {
    let call = |call: Value| json!({"tool_calls": [call]});
    let deltas = [
        json!({"reasoning": "hm", "content": "\n\n"}),
        // The name comes late and then again, and there is no id.
        call(json!({"index": 0, "function": {"arguments": "{\"a\""}})),
        call(json!({"index": 0, "function": {"name": "f", "arguments": ":"}})),
        call(json!({"index": 0, "function": {"name": "f", "arguments": "1}"}})),
        json!({"content": "\n"}),
        // The index is used again, or missing; the arguments are parsed, or missing.
        call(json!({"index": 0, "id": "second", "function": {"name": "g", "arguments": {"b": 2}}})),
        call(json!({"id": "third", "function": {"name": "h"}})),
    ];
    for format in FORMATS {
        assert_eq!(
            collect_block_texts(&encode_events(format, create_delta_batches(&deltas))),
            ["hm", r#"{"a":1}"#, r#"{"b":2}"#, "{}"]
        );
    }
}

#[test]
fn rejects_output_over_the_size_limit() {
    let chunk = create_chunk(&json!({"choices": [{"delta": {"content": "x".repeat(1 << 20)}}]}).to_string());
    let mut state = ResponseState::new("");
    let error = (0..20).find_map(|_| state.push_chunk(chunk.clone()).err()).unwrap();
    assert!(error.message.contains("over 16777216 bytes"), "{error:?}");
}

#[test]
fn mutated_request_is_rejected_by_field_name_or_translates_to_a_valid_chat() {
    let seeds = [
        include_str!("../../../../../tests/fixtures/requests/responses.json"),
        include_str!("../../../../../tests/fixtures/requests/messages.json"),
    ];
    let replacements = json!([null, true, -1, 0.5, "", "system", "text", [], [null], [[]], {}, {"type": "text"}]);
    for (format, seed) in FORMATS.into_iter().zip(seeds) {
        let request: Value = serde_json::from_str(seed).unwrap();
        let (mut pointers, mut rejection_count) = (vec![String::new()], 0);
        while let Some(pointer) = pointers.pop() {
            match request.pointer(&pointer).unwrap() {
                Value::Array(items) => pointers.extend((0..items.len()).map(|index| format!("{pointer}/{index}"))),
                Value::Object(fields) => pointers.extend(fields.keys().map(|key| format!("{pointer}/{key}"))),
                _ => {}
            }
            for replacement in replacements.as_array().unwrap() {
                let mut changed = request.clone();
                *changed.pointer_mut(&pointer).unwrap() = replacement.clone();
                match format.convert_request(changed) {
                    Ok((request, _)) => {
                        let messages = request.body.messages.unwrap();
                        assert!(messages[1..].iter().all(|message| message.role != Some(Role::System)), "{pointer}");
                    }
                    Err(error) => {
                        assert!(error.status == 400 && error.param.is_some(), "{pointer}: {error:?}");
                        rejection_count += 1;
                    }
                }
            }
        }
        assert!(rejection_count > 300, "{rejection_count}");
    }
}

#[test]
fn request_preserves_digits_of_tool_call_arguments() {
    let chat_turn =
        json!({"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "@"}}]});
    let anthropic_turn =
        json!({"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": "@"}]});
    for (format, turn) in [(ApiFormat::OpenAi(Endpoint::Chat), chat_turn), (ApiFormat::Anthropic, anthropic_turn)] {
        let body =
            json!({"messages": [turn, {"role": "user", "content": "Hi"}]}).to_string().replace("\"@\"", ARGUMENTS);
        let (request, _) = format.parse_request(body.as_bytes(), String::new()).unwrap();
        let call = &json!(request.body)["messages"][0]["tool_calls"][0];
        assert_eq!(call["function"]["arguments"], ARGUMENTS, "{format:?}");
    }
}

#[test]
fn chat_body_keeps_unknown_and_mistyped_fields_and_the_key_order_of_messages_and_tools() {
    let call = json!({"function": {"arguments": {"a": 1}, "name": "f"}, "index": 0, "id": 7});
    let expected = json!({
        "messages": [
            {"content": [{"text": "a", "cache": 1, "type": "text"}, "b", null], "role": "ipython"},
            {"tool_calls": [call, 1], "content": null, "role": "assistant"},
            "text",
        ],
        "tools": [{"function": {"strict": "yes", "parameters": {"b": 1, "a": 2}, "name": "f"}, "type": "function"}],
        "tool_choice": "any", "stop": ["a", 1], "stream_options": {"own": 1}, "temperature": 1, "seed": 5.0, "own": [],
    });
    let actual = json!(RequestBody::new(Endpoint::Chat, expected.clone()));
    assert_eq!(actual, expected);
    for key in ["messages", "tools"] {
        assert_eq!(actual[key].to_string(), expected[key].to_string());
    }
}

#[test]
fn response_preserves_digits_of_tool_call_arguments() {
    let quoted = Value::from(ARGUMENTS).to_string();
    let message = json!({"tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "@"}}]});
    let template = json!({"choices": [{"message": message, "finish_reason": "tool_calls"}]}).to_string();
    for (format, is_streamed, expected) in [
        (ApiFormat::Anthropic, false, ARGUMENTS),
        (ApiFormat::Anthropic, true, &quoted),
        (ApiFormat::Responses, false, &quoted),
        (ApiFormat::Responses, true, &quoted),
    ] {
        for document in [ARGUMENTS, &quoted].map(|arguments| template.replace("\"@\"", arguments)) {
            let output = match is_streamed {
                true => Output::Stream(stream::iter(create_batches([document])).boxed()),
                false => Output::Complete(Payload::Chunks(vec![create_chunk(&document)])),
            };
            let text = encode_output(format, output);
            assert!(text.contains(expected), "{format:?}: {text}");
        }
    }
}
