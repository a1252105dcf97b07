//! Translation of `/v1/responses` and `/v1/messages` to and from chat completions.

use std::sync::{Arc, Mutex};

use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use crate::http::{HttpResponse, wait_until};
use crate::scripts::{Turn, start_weather_model};
use crate::support::{Gateway, MESSAGES, MockUpstream, RESPONSES, content_event, events, format_table, merge_fields};

fn responses_request() -> Value {
    serde_json::from_str(include_str!("../fixtures/requests/responses.json")).unwrap()
}

fn messages_request() -> Value {
    serde_json::from_str(include_str!("../fixtures/requests/messages.json")).unwrap()
}

/// A request that both routes accept.
fn text_request(text: &str, stream: bool) -> Value {
    json!({"input": text, "messages": [{"role": "user", "content": text}], "stream": stream})
}

#[track_caller]
fn parse_events(response: &HttpResponse) -> Vec<Value> {
    assert_eq!(response.headers["content-type"], "text/event-stream", "{}", response.body);
    let parse = |event: &str| {
        let (name, data) = event.strip_prefix("event: ").unwrap().split_once("\ndata: ").unwrap();
        let data: Value = serde_json::from_str(data).unwrap();
        assert_eq!(data["type"], name);
        data
    };
    response.body.split_terminator("\n\n").filter(|event| !event.starts_with(':')).map(parse).collect()
}

/// The event types, with consecutive duplicates removed.
fn event_types(events: &[Value]) -> String {
    let mut types: Vec<_> = events.iter().map(|event| event["type"].as_str().unwrap()).collect();
    types.dedup();
    types.join(" ").replace("response.", "")
}

fn tool_call(id: &str, name: &str, arguments: &str) -> Value {
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
}

fn tool_names(chat: &Value) -> Value {
    chat["tools"].as_array().unwrap().iter().map(|tool| tool["function"]["name"].clone()).collect()
}

#[test]
fn translates_responses_request_to_chat() {
    let upstream = start_weather_model();
    let gateway = Gateway::start_proxy(&upstream.url, "");
    gateway.client.post(RESPONSES, &responses_request()).json();
    let mut chat = upstream.requests().remove(0).body;

    assert_eq!(tool_names(&chat), json!(["weather", "patch", "files__read", "late"]));
    let tools = chat.as_object_mut().unwrap().remove("tools").unwrap();
    let weather =
        json!({"name": "weather", "description": "Tells it.", "parameters": {"type": "object"}, "strict": true});
    assert_eq!(tools[0], json!({"type": "function", "function": weather}));
    assert!(tools[1]["function"]["parameters"]["properties"]["input"]["description"].to_string().contains("[+-].*"));
    assert_eq!(tools[2]["function"]["description"], "Files.\n\nReads.");
    let expected = json!({
        "model": "/models/qwen",
        "messages": [
            {"role": "system", "content": "Be brief.\n\nUse tools."},
            {"role": "user", "content": [
                {"type": "text", "text": "Look"},
                {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}},
            ]},
            {"role": "assistant", "content": "Looking.", "reasoning_content": "Hm.", "tool_calls": [
                tool_call("a", "files__read", r#"{"path": "猫"}"#),
                tool_call("b", "patch", r#"{"input":"+ \"x\"\n"}"#),
                tool_call("c", "weather", r#"{"malformed_arguments":"{\"ci"}"#),
            ]},
            {"role": "tool", "tool_call_id": "a", "content": "[The tool returned an image, which cannot be shown here.]"},
            {"role": "tool", "tool_call_id": "b", "content": "Patched."},
            {"role": "tool", "tool_call_id": "c", "content": "Bad JSON."},
            {"role": "user", "content": "Hurry."},
        ],
        "tool_choice": {"type": "function", "function": {"name": "patch"}},
        "parallel_tool_calls": false,
        "max_tokens": 50,
        "temperature": 0.5,
        "reasoning_effort": "none",
        "chat_template_kwargs": {"enable_thinking": false},
        "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "object"}, "strict": true}},
    });
    assert_eq!(chat, expected);

    let choice = json!({"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "late"}]});
    gateway.client.post(RESPONSES, &merge_fields(responses_request(), json!({"tool_choice": choice}))).json();
    let chat = upstream.requests().remove(1).body;
    assert_eq!((tool_names(&chat), &chat["tool_choice"]), (json!(["late"]), &json!("required")));
}

#[test]
fn translates_messages_request_to_chat() {
    let upstream = start_weather_model();
    let gateway = Gateway::start_proxy(&upstream.url, "");
    gateway.client.post("/v1/messages?beta=true", &messages_request()).json();
    let mut chat = upstream.requests().remove(0).body;

    assert_eq!(tool_names(&chat), json!(["weather", "found", "late"]));
    let tools = chat.as_object_mut().unwrap().remove("tools").unwrap();
    let weather = json!({"name": "weather", "description": "Tells it.", "parameters": {"type": "object"}});
    assert_eq!(tools[0], json!({"type": "function", "function": weather}));
    let expected = json!({
        "model": "/models/qwen",
        "messages": [
            {"role": "system", "content": "Be brief.\n\nUse tools."},
            {"role": "user", "content": [
                {"type": "text", "text": "Notes\n\n猫"},
                {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}},
            ]},
            {"role": "assistant", "content": "Looking.", "reasoning_content": "Hm.", "tool_calls": [
                tool_call("a", "weather", r#"{"city":"Oslo"}"#),
                tool_call("b", "search", "{}"),
            ]},
            {"role": "tool", "tool_call_id": "a", "content": "Error:\nNo such city."},
            {"role": "tool", "tool_call_id": "b", "content": "The tool found can now be called."},
            {"role": "user", "content": "Go on.\n\nHurry."},
        ],
        "tool_choice": "required",
        "parallel_tool_calls": false,
        "max_tokens": 50,
        "top_k": 5,
        "stop": ["END"],
        "chat_template_kwargs": {"enable_thinking": true},
        "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"type": "object"}}},
    });
    assert_eq!(chat, expected);
}

#[test]
fn responses_restores_tool_call_types_and_emits_every_event() {
    let calls = [("files__read", r#"{"path": "猫"}"#), ("patch", r#"{"input": "+ \"x\"\n"}"#)];
    let upstream = MockUpstream::start("qwen", move |received| {
        Turn { reasoning: "Hm, so.", text: "Looking.", calls: &calls, ..Turn::default() }.respond(received)
    });
    let gateway = Gateway::start_proxy(&upstream.url, "");
    let unstreamed = gateway.client.post(RESPONSES, &responses_request()).json();
    let events =
        parse_events(&gateway.client.post(RESPONSES, &merge_fields(responses_request(), json!({"stream": true}))));

    assert_eq!(
        event_types(&events),
        "created in_progress \
         output_item.added content_part.added reasoning_text.delta reasoning_text.done content_part.done output_item.done \
         output_item.added content_part.added output_text.delta output_text.done content_part.done output_item.done \
         output_item.added function_call_arguments.delta function_call_arguments.done output_item.done \
         output_item.added custom_tool_call_input.delta custom_tool_call_input.done output_item.done \
         completed"
    );
    assert!(events.iter().enumerate().all(|(number, event)| event["sequence_number"] == number));
    let streamed = events.last().unwrap()["response"].clone();
    let done = events.iter().filter(|event| event["type"] == "response.output_item.done");
    assert_eq!(done.map(|event| event["item"].clone()).collect::<Value>(), streamed["output"]);

    for mut response in [unstreamed, streamed] {
        for item in response["output"].as_array_mut().unwrap() {
            let item = item.as_object_mut().unwrap();
            assert!(item.remove("id").unwrap().is_string() && item.remove("status").unwrap() == "completed");
        }
        let text = json!({"type": "output_text", "text": "Looking.", "annotations": [], "logprobs": []});
        let output = json!([
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm, so."}]},
            {"type": "message", "role": "assistant", "content": [text]},
            {"type": "function_call", "call_id": "call_7_0", "namespace": "files", "name": "read", "arguments": calls[0].1},
            {"type": "custom_tool_call", "call_id": "call_7_1", "name": "patch", "input": "+ \"x\"\n"},
        ]);
        assert_eq!(response["output"], output);
        assert_eq!((&response["model"], &response["store"]), (&json!("mother"), &json!(false)));
        assert_eq!(response["usage"]["input_tokens_details"]["cached_tokens"], 16);
    }
}

#[test]
fn truncated_tool_call_is_reported_as_incomplete() {
    let upstream = MockUpstream::start("qwen", |received| {
        Turn { calls: &[("weather", r#"{"ci"#)], finish_reason: Some("length"), ..Turn::default() }.respond(received)
    });
    let gateway = Gateway::start_proxy(&upstream.url, "");
    let message = gateway.client.post(MESSAGES, &text_request("hi", false)).json();
    assert_eq!(message["content"], json!([{"type": "text", "text": "weather({\"ci)"}]));
    assert_eq!(message["stop_reason"], "max_tokens");

    let last = parse_events(&gateway.client.post(RESPONSES, &text_request("hi", true))).pop().unwrap();
    assert_eq!(last["type"], "response.incomplete");
    assert_eq!(last["response"]["output"][0]["status"], "incomplete");
    assert_eq!(last["response"]["incomplete_details"]["reason"], "max_output_tokens");
}

#[test]
fn upstream_disconnect_ends_both_streams_with_error() {
    let upstream = start_weather_model();
    let gateway = Gateway::start_proxy(&upstream.url, "");
    let event_types = |route| event_types(&parse_events(&gateway.client.post(route, &text_request("die", true))));
    assert_eq!(event_types(MESSAGES), "message_start content_block_start content_block_delta error");
    assert_eq!(
        event_types(RESPONSES),
        "created in_progress output_item.added content_part.added output_text.delta error failed"
    );
}

#[test]
fn streams_incrementally_and_client_disconnect_cancels_upstream() {
    let streams = Arc::new(Mutex::new(Vec::new()));
    let record = streams.clone();
    let upstream = MockUpstream::start("qwen", move |_| {
        let alive = Arc::new(());
        record.lock().unwrap().push(Arc::downgrade(&alive));
        let first = content_event("Early");
        events(stream::iter([first]).chain(stream::pending()).inspect(move |_| drop(alive.clone())))
    });
    let gateway = Gateway::start_proxy(&upstream.url, "");
    for route in [RESPONSES, MESSAGES] {
        assert!(gateway.stream_lines(route, &text_request("hi", true)).any(|line| line.contains("Early")));
    }
    wait_until("both streams are dropped", || streams.lock().unwrap().iter().all(|alive| alive.strong_count() == 0));
}

#[test]
fn responses_rejects_unsupported_fields_by_name() {
    let upstream = start_weather_model();
    let gateway = Gateway::start_proxy(&upstream.url, "");
    let (unsupported, invalid) = ("unsupported_parameter", "invalid_value");
    let colliding_tools = json!([
        {"type": "function", "name": "a__b"},
        {"type": "namespace", "name": "a", "tools": [{"type": "function", "name": "b"}]},
    ]);
    for (change, code, cause) in [
        (json!({"previous_response_id": "resp_1"}), unsupported, "`previous_response_id`"),
        (json!({"background": true}), unsupported, "`background`"),
        (
            json!({"tools": [{"type": "file_search"}]}),
            unsupported,
            "`tools[0]` asks for the built-in tool `file_search`",
        ),
        (json!({"input": [{"type": "item_reference", "id": "1"}]}), unsupported, "`input[0]`"),
        (
            json!({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}),
            unsupported,
            "`input[0].content[0]`",
        ),
        (json!({"input": null}), invalid, "`input` is required"),
        (json!({"input": []}), invalid, "at least one message"),
        (json!({"tool_choice": "required"}), invalid, "there are no tools"),
        (json!({"tool_choice": {"type": "function", "name": "f"}}), invalid, "not in `tools`"),
        (json!({"tools": colliding_tools}), invalid, "would both be called \"a__b\""),
        (json!({"max_output_tokens": -2}), invalid, "`max_output_tokens`"),
    ] {
        gateway.client.post(RESPONSES, &merge_fields(text_request("hi", true), change)).assert_error(400, code, cause);
    }
    assert!(upstream.requests().is_empty());
    let overflow = text_request("overflow", true);
    gateway.client.post(RESPONSES, &overflow).assert_error(400, "context_length_exceeded", "8 tokens");
}

#[test]
fn messages_errors_use_anthropic_format() {
    let upstream = start_weather_model();
    let config = format_table("mother", &upstream.url);
    let gateway = Gateway::start_with_env(&config, &[("METAINFER_API_KEY", "sesame")]);
    let check = |key: &str, body: &str, status: u16, kind: &str, cause: &str| {
        let response = gateway.client.send("POST", MESSAGES, &[("x-api-key", key)], body.as_bytes());
        let body: Value = serde_json::from_str(&response.body).unwrap();
        assert_eq!(
            (response.status, &body["type"], &body["error"]["type"]),
            (status, &json!("error"), &json!(kind)),
            "{body}"
        );
        assert!(body["error"]["message"].as_str().unwrap().contains(cause), "{body}");
    };
    let pdf = json!({"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": ""}});
    for (change, cause) in [
        (json!({"messages": [{"role": "tool", "content": ""}]}), "`messages[0].role`"),
        (json!({"messages": [{"role": "user", "content": [pdf]}]}), "`messages[0].content[0]`"),
        (json!({"container": "c"}), "`container`"),
        (json!({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}), "`web_search_20250305`"),
        (json!({"tools": [{"name": "f"}]}), "`tools[0].input_schema` is required"),
        (json!({"stop_sequences": "END"}), "`stop_sequences` must be a list"),
        (text_request("overflow", true), "prompt is too long: the context holds 8 tokens"),
    ] {
        check(
            "sesame",
            &merge_fields(text_request("hi", true), change).to_string(),
            400,
            "invalid_request_error",
            cause,
        );
    }
    check("sesame", "{", 400, "invalid_request_error", "not valid JSON");
    check("wrong", "{}", 401, "authentication_error", "key");
}
