//! Memory and time limits on request preprocessing, and its effect on concurrent requests.

use std::io::ErrorKind;

use futures_util::FutureExt;
use metainfer_core::{Request, RequestError, server};
use serde_json::{Value, json};

use crate::support::*;

fn create_arguments(item_count: usize) -> String {
    format!("{{\"a\": [{}0]}}", "0,".repeat(item_count))
}

fn create_history(arguments: &str) -> Value {
    let call = json!({"id": "a", "type": "function", "function": {"name": "save", "arguments": arguments}});
    let messages = json!([{"role": "assistant", "tool_calls": [call]}, {"role": "user", "content": "Hi"}]);
    json!({"messages": messages, "max_tokens": 1})
}

#[test]
fn json_inside_a_string_counts_against_the_memory_budget() {
    let engine = load_model(TINY_MODEL);
    let server = Running::start(&engine, |options| {
        (options.max_body_bytes, options.max_buffered_bytes) = (1 << 20, 4 << 20);
    });
    let arguments = create_arguments(30_000);
    let input = json!({"input": [{"type": "function_call", "call_id": "a", "name": "save", "arguments": arguments}]});
    for (path, body) in [(CHAT, create_history(&arguments)), (RESPONSES, input)] {
        server.client.post(path, &body).assert_error(413, "body_too_large", "too many to parse in 4 MiB");
    }

    for (item_count, cause) in
        [(3_900_000, "too many to parse in 512 MiB"), (400_000, "including those in `arguments`")]
    {
        let body = create_history(&create_arguments(item_count)).to_string();
        let response = server::respond(&engine, CHAT, body.as_bytes()).now_or_never().unwrap();
        assert!(response.status == 413 && format!("{:?}", response.body).contains(cause), "{response:?}");
    }
}

#[test]
fn each_choice_counts_as_a_copy_of_the_json() {
    let server = Running::tiny();
    let mut body = create_history("{}");
    body["chat_template_kwargs"] = json!({"unused": vec![0; 20_000]});
    assert_eq!(server.client.post(CHAT, &body).status, 200);
    body["n"] = 128.into();
    server.client.post(CHAT, &body).assert_error(413, "body_too_large", "the limit for `n` = 128");
}

#[test]
fn rejects_oversized_prompt_without_tokenizing() {
    let text = " ".repeat(8 << 20);
    let error = load_model(TINY_MODEL).generate(Request::text(&text)).unwrap_err();
    // Tokenizing even one chunk would have counted more.
    assert!(matches!(error, RequestError::ContextLength { prompt: 1025, exact: false, .. }), "{error}");
}

#[test]
fn short_request_is_not_blocked_by_tokenizing_large_prompts() {
    let directory = copy_tiny_with_config(json!({"max_position_embeddings": 1 << 19}));
    let engine = load_with(directory.path(), |options| (options.max_batch, options.cache_mib) = (Some(1), Some(512)));
    let server = Running::start(&engine, |_| {});
    // Only tokenizing most of it shows that it does not fit.
    let large = json!({"prompt": "a b ".repeat(200 << 10)});
    let connections: Vec<_> = (0..16).map(|_| server.client.begin(&large)).collect();
    assert_eq!(server.client.post(COMPLETIONS, &json!({"prompt": "Hi", "max_tokens": 1})).status, 200);
    let pending = connections.iter().filter(|connection| {
        connection.set_nonblocking(true).unwrap();
        connection.peek(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    });
    assert!(pending.count() > 8);
}
