//! Request fields and reply shapes with an upstream, and what Codex needs of `/v1/responses`.

use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use crate::loopback::Site;
use crate::support::{
    CHAT, DONE, Gateway, MESSAGES, MockUpstream, RESPONSES, chunk, content_event, event, events, merge_fields,
    text_response,
};

/// A request that all three chat routes accept.
fn create_request(fields: Value) -> Value {
    merge_fields(json!({"input": "Hi", "messages": [{"role": "user", "content": "Hi"}]}), fields)
}

#[test]
fn translates_vllm_fields_and_rejects_ignored_ones() {
    let echo_request = post(async |Json(body): Json<Value>| {
        let text = format!("choice={} penalty={}", body["structured_outputs"]["choice"][0], body["repetition_penalty"]);
        Json(json!({"choices": [{"message": {"content": text}, "finish_reason": "stop"}]}))
    });
    let listing = Json(json!({"data": [{"id": "qwen", "owned_by": "vllm"}]}));
    let upstream = Site::start(Router::new().route("/v1/models", get(listing)).route(CHAT, echo_request));
    let gateway = Gateway::start_proxy(&upstream.url, "");
    for route in [CHAT, RESPONSES, MESSAGES] {
        let request = create_request(json!({"guided_choice": ["a"], "repeat_penalty": 1.5, "mirostat": 0}));
        let reply = gateway.client.post(route, &request).json().to_string();
        assert!(reply.contains(r#"choice=\"a\" penalty=1.5"#), "{reply}");
        let response = gateway.client.post(route, &create_request(json!({"mirostat": 2})));
        assert!(response.status == 400 && response.body.contains("`mirostat`"), "{}", response.body);
    }
}

#[test]
fn retries_request_rejected_by_upstream_template() {
    let upstream = MockUpstream::start("qwen", |request| {
        let (effort, messages) = (&request.body["reasoning_effort"], request.body["messages"].as_array().unwrap());
        let message = match effort.as_str() {
            _ if messages[1..].iter().any(|message| message["role"] == "system") => "System message must be first.",
            _ if messages[0]["content"] == "reject" => "Invalid reasoning_effort or system message.",
            Some("xhigh" | "medium" | "low") => return text_response(request, "Fine."),
            _ => "Unexpected reasoning effort.",
        };
        (StatusCode::BAD_REQUEST, Json(json!({"error": {"message": message}}))).into_response()
    });
    let gateway = Gateway::start_proxy(&upstream.url, "");
    let send = |route, fields| {
        assert!(gateway.client.post(route, &create_request(fields)).json().to_string().contains("Fine."));
        upstream.get_last_body()
    };
    assert_eq!(send(RESPONSES, json!({"reasoning": {"effort": "high"}}))["reasoning_effort"], "xhigh");
    assert_eq!(send(MESSAGES, json!({"output_config": {"effort": "max"}}))["reasoning_effort"], "xhigh");

    let messages = json!([{"role": "user", "content": "a"}, {"role": "system", "content": "b"}]);
    let body = send(CHAT, json!({"reasoning_effort": "none", "messages": messages}));
    assert_eq!(body["messages"], json!([{"role": "user", "content": "a\n\nb"}]));
    assert_eq!(body["chat_template_kwargs"], json!({"enable_thinking": false}));

    let request = json!({"reasoning_effort": "low", "messages": [{"role": "user", "content": "reject"}]});
    gateway.client.post(CHAT, &request).assert_error(400, "invalid_value", "Invalid reasoning_effort");
}

#[test]
fn reasoning_is_returned_under_both_field_names() {
    let upstream = MockUpstream::start("qwen", |request| {
        let message = json!({request.body["user"].as_str().unwrap(): "Hm.", "content": "4"});
        match request.body["stream"] == true {
            true => events(stream::iter([event(&chunk(&json!("qwen"), message, Some("stop"))) + DONE])),
            false => Json(json!({"choices": [{"message": message, "finish_reason": "stop"}]})).into_response(),
        }
    });
    let gateway = Gateway::start_proxy(&upstream.url, "");
    let expected = json!({"reasoning": "Hm.", "reasoning_content": "Hm.", "content": "4"});
    for name in ["reasoning", "reasoning_content"] {
        let send = |stream| gateway.client.post(CHAT, &create_request(json!({"user": name, "stream": stream})));
        assert_eq!(send(false).json()["choices"][0]["message"], expected);
        assert_eq!(send(true).events()[0]["choices"][0]["delta"], expected);
    }
}

#[test]
fn idle_stream_sends_heartbeat_events_on_responses_and_messages() {
    let upstream = MockUpstream::start("qwen", |request| match request.body["seed"] == 1 {
        true => events(stream::iter([content_event("a")]).chain(stream::pending())),
        false => events(stream::pending()),
    });
    let gateway = Gateway::start_proxy(&upstream.url, "heartbeat_seconds = 0.02");
    // With seed 0 the upstream is silent from the start, and with seed 1 after its first token.
    for (route, seed) in [(RESPONSES, 0), (RESPONSES, 1), (MESSAGES, 0), (MESSAGES, 1)] {
        let lines = gateway.stream_lines(route, &create_request(json!({"stream": true, "seed": seed})));
        let heartbeat_type = if route == RESPONSES { "response.in_progress" } else { "ping" };
        let (mut has_text, mut heartbeat_count) = (seed == 0, 0);
        let events = lines.filter_map(|line| serde_json::from_str::<Value>(line.strip_prefix("data: ")?).ok());
        for (index, event) in events.enumerate() {
            if route == RESPONSES {
                assert_eq!(event["sequence_number"], index);
                assert_eq!(event["type"] == "response.created", index == 0);
            }
            has_text |= event.get("delta").is_some();
            heartbeat_count += usize::from(has_text && event["type"] == heartbeat_type);
            if heartbeat_count == 3 {
                break;
            }
        }
        assert_eq!(heartbeat_count, 3, "{route} with seed {seed}");
    }
}

#[test]
fn codex_items_without_a_chat_equivalent_become_user_text() {
    let upstream = MockUpstream::with_text("qwen", "Fine.");
    let gateway = Gateway::start_proxy(&upstream.url, "");
    let content =
        json!([{"type": "input_text", "text": "Payload:"}, {"type": "encrypted_content", "encrypted_content": "Go"}]);
    let input = json!([
        {"type": "agent_message", "author": "parent", "recipient": "child", "content": content},
        {"type": "configuration_update", "reasoning": {"effort": "low"}},
        {"type": "function_call_output", "namespace": "files", "name": "read", "output": "text"},
    ]);
    gateway.client.post(RESPONSES, &json!({"input": input, "reasoning": {"effort": "none"}})).json();
    let body = upstream.requests().remove(0).body;
    assert_eq!(
        body["messages"],
        json!([{"role": "user", "content": "Payload:\n\nGo\n\nOutput of files__read:\n\ntext"}])
    );
    assert_eq!(body["reasoning_effort"], "low");
    assert_eq!(body["chat_template_kwargs"]["enable_thinking"], true);
}

#[test]
fn no_field_removes_the_operators_system_prompt_or_lifts_the_output_limit() {
    let upstream = MockUpstream::with_text("qwen", "Fine.");
    let gateway =
        Gateway::start_proxy(&upstream.url, "system = 'prepend'\nsystem_prompt = 'Ours'\nmax_output_tokens = 9");
    for (name, value) in
        [("truncate_prompt_tokens", json!(3)), ("chat_template", json!("x")), ("input_ids", json!([1]))]
    {
        gateway.client.post(CHAT, &create_request(json!({name: value}))).assert_error(400, "invalid_value", name);
    }
    for (fields, expected) in
        [(json!({"max_tokens": -1}), 9), (json!({"n_predict": 99}), 9), (json!({"n_predict": 4}), 4)]
    {
        gateway.client.post(CHAT, &create_request(fields)).json();
        assert_eq!(upstream.get_last_body()["max_tokens"], expected);
    }
}
