//! More stop strings than an upstream accepts.

use axum::Json;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use futures_util::{StreamExt, stream};
use serde_json::json;

use crate::scripts::Turn;
use crate::support::{CHAT, Gateway, MockUpstream, content_event, events, get_content};

fn start_upstream_with_limit() -> MockUpstream {
    MockUpstream::start("qwen", |received| match received.body["stop"].as_array().map_or(0, Vec::len) {
        5.. => {
            let error = json!({"message": "Too many stop strings: 6. The max number is 4.", "param": "stop"});
            (StatusCode::BAD_REQUEST, Json(json!({"error": error}))).into_response()
        }
        _ if received.body["user"] == "endless" => {
            events(stream::iter([content_event("a\nUser: b")]).chain(stream::pending()))
        }
        _ => Turn { text: "Use 你好.\nUser: next", ..Turn::default() }.respond(received),
    })
}

#[test]
fn stop_strings_beyond_the_upstreams_limit_are_applied_in_the_gateway() {
    let upstream = start_upstream_with_limit();
    let gateway = Gateway::start_proxy(&upstream.url, r#"stop = ["\nUser:"]"#);
    let (messages, stops) = (json!([{"role": "user", "content": "Hi"}]), json!(["1", "2", "3", "4", "Used"]));
    let mut request = json!({"messages": messages, "stop": stops});
    assert_eq!(get_content(&gateway.client.post(CHAT, &request)), "Use 你好.");

    (request["stream"], request["stream_options"]) = (true.into(), json!({"include_usage": true}));
    let chunks = gateway.client.post(CHAT, &request).events();
    let text: String = chunks.iter().filter_map(|chunk| chunk["choices"][0]["delta"]["content"].as_str()).collect();
    let reasons: Vec<_> = chunks.iter().filter_map(|chunk| chunk["choices"][0]["finish_reason"].as_str()).collect();
    assert_eq!((text.as_str(), reasons), ("Use 你好.", vec!["stop"]));
    assert_eq!(chunks.last().unwrap()["usage"]["prompt_tokens"], 30);

    let request = json!({"messages": messages, "stop_sequences": ["1", "2", "3", "4", "好"], "max_tokens": 99});
    let response = gateway.client.post("/v1/messages", &request).json();
    assert_eq!([&response["content"][0]["text"], &response["stop_sequence"]], ["Use 你", "好"]);
    let stop_counts = upstream.requests().into_iter().map(|received| received.body["stop"].as_array().unwrap().len());
    assert_eq!(stop_counts.collect::<Vec<_>>(), [6, 4, 4, 4]);

    let request = json!({"messages": messages, "stop": stops, "stream": true, "user": "endless"});
    assert_eq!(gateway.client.post(CHAT, &request).events()[0]["choices"][0]["delta"]["content"], "a");
    let request = json!({"messages": messages, "stop": stops, "logprobs": true});
    gateway.client.post(CHAT, &request).assert_error(400, "invalid_value", "Too many stop strings");
}
