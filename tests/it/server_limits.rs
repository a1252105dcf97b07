//! Invalid requests, access control, client disconnects, startup and shutdown.

use std::io::{BufRead, BufReader};
use std::time::Duration;

use metainfer_core::server::{ApiKey, ServerError};
use metainfer_core::{Engine, EngineOptions};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::sync::oneshot;

use crate::support::*;

fn short_request() -> Value {
    json!({"prompt": "Hi", "max_tokens": 2})
}

/// An engine whose context is so long that a request which fills it outlasts any test.
fn load_long_context(max_batch: usize) -> (Engine, TempDir) {
    let directory = copy_tiny_with_config(json!({"max_position_embeddings": 1 << 19}));
    let engine = load_with(directory.path(), |options| {
        (options.max_batch, options.max_queue, options.cache_mib) = (Some(max_batch), 0, Some(512));
    });
    (engine, directory)
}

fn endless_request(stream: bool) -> Value {
    json!({"prompt": "Hi", "max_tokens": 500_000, "ignore_eos": true, "stream": stream})
}

#[test]
fn rejects_body_that_is_not_a_json_object() {
    let server = Running::tiny();
    let send = |kind, body: &[u8]| server.client.send("POST", COMPLETIONS, &[("content-type", kind)], body);
    let deep = format!("{{\"prompt\": {}", "[".repeat(100_000));
    for (body, cause) in [
        (&b""[..], "is empty"),
        (b"{\"prompt\": ", "line 1 column"),
        (b"{\"prompt\": \"\xff\"}", "UTF-8, from byte 12"),
        (b"[1]", "not a list"),
        (deep.as_bytes(), "recursion limit"),
    ] {
        send("application/json", body).assert_error(400, "invalid_json", cause);
    }
    let form = "application/x-www-form-urlencoded";
    send(form, b"prompt=Hi").assert_error(400, "invalid_json", form);
    assert!(!send(form, b"{\"prompt\": ").body.contains(form));
    assert_eq!(send(form, format!("\u{feff}{}\r\n", short_request()).as_bytes()).status, 200);
}

#[test]
fn unknown_route_or_method_returns_openai_error() {
    let server = Running::tiny();
    server.client.post("/chat/completions", &short_request()).assert_error(404, "not_found", "/v1/chat/completions");
    let response = server.client.get(COMPLETIONS);
    response.assert_error(405, "method_not_allowed", "GET");
    assert_eq!(response.headers["allow"], "POST");
}

#[test]
fn rejects_oversized_body_whether_declared_sent_or_chunked() {
    let server = Running::start(&load_model(TINY_MODEL), |options| options.max_body_bytes = 100);
    server.client.send("POST", COMPLETIONS, &[], &vec![b' '; 8 << 20]).assert_error(413, "body_too_large", "100 bytes");
    let chunked = format!("transfer-encoding: chunked\r\n\r\nff\r\n{}\r\n", " ".repeat(255));
    for rest in ["content-length: 999999999999\r\n\r\n", &chunked] {
        let response =
            read_all(server.client.raw(&format!("POST {COMPLETIONS} HTTP/1.1\r\nhost: localhost\r\n{rest}")));
        assert!(response.starts_with("HTTP/1.1 413"), "{response}");
    }
    assert_eq!(server.client.post(COMPLETIONS, &short_request()).status, 200);
}

#[test]
fn stalled_headers_or_body_time_out() {
    let engine = load_model(TINY_MODEL);
    let server = Running::start(&engine, |options| options.header_timeout = Duration::from_millis(50));
    assert_eq!(read_all(server.client.raw("POST /v1/completions HTTP/1.1\r\nhost: loc")), "");
    let server = Running::start(&engine, |options| options.body_timeout = Duration::from_millis(50));
    let response = read_all(server.client.raw("POST /v1/completions HTTP/1.1\r\ncontent-length: 9\r\n\r\n{"));
    assert!(response.starts_with("HTTP/1.1 408"), "{response}");
}

#[test]
fn rejects_connections_over_the_limit_until_one_closes() {
    let server = Running::start(&load_model(TINY_MODEL), |options| options.max_connections = 1);
    let first = server.client.raw("");
    server.client.get("/v1/models").assert_error(503, "too_many_connections", "limit of 1");
    drop(first);
    wait_until("a connection is accepted", || server.client.get("/v1/models").status == 200);
}

#[test]
fn api_key_protects_everything_but_minimal_health() {
    let server = Running::start(&load_model(TINY_MODEL), |options| options.api_key = Some(ApiKey::new("secret")));
    let with_key = |path, header| server.client.send("GET", path, &[("authorization", header)], b"");
    server.client.post(COMPLETIONS, &short_request()).assert_error(401, "invalid_api_key", "Bearer");
    server.client.get("/anything").assert_error(401, "invalid_api_key", "Bearer");
    with_key("/v1/models", "Bearer guess").assert_error(401, "invalid_api_key", "wrong");
    assert_eq!(server.client.get("/v1/health").json(), json!({"status": "ok", "ready": true}));
    assert_eq!(with_key("/v1/health", "Bearer secret").json()["model"]["ready"], true);
}

#[test]
fn keyless_server_rejects_origins_and_hosts_not_allowed() {
    let server = Running::start(&load_model(TINY_MODEL), |options| options.allowed_hosts = vec!["ours.example".into()]);
    let send = |header| server.client.send("POST", COMPLETIONS, &[header], short_request().to_string().as_bytes());
    send(("origin", "https://theirs.example")).assert_error(403, "origin_not_allowed", "theirs.example");
    send(("host", "theirs.example:8000")).assert_error(403, "host_not_allowed", "--allow-host");
    assert_eq!(send(("origin", "https://ours.example")).status, 200);
    assert_eq!(send(("host", "ours.example:8000")).status, 200);
}

#[test]
fn full_queue_returns_429_until_running_client_disconnects() {
    let (engine, _directory) = load_long_context(1);
    let server = Running::start(&engine, |_| {});
    for stream in [true, false] {
        let endless_prefill = json!({"prompt": vec![7; 500_000], "stream": stream});
        for body in [endless_request(stream), endless_prefill] {
            let connection = server.client.begin(&body);
            wait_until("the request runs", || engine.stats().running == 1);
            let rejection = server.client.post(COMPLETIONS, &short_request());
            rejection.assert_error(429, "queue_full", "queue is full");
            assert_eq!(rejection.headers["retry-after"], "1");

            drop(connection);
            wait_until("its pages are free", || engine.stats().pages_in_use == 0);
            assert_eq!(server.client.post(COMPLETIONS, &short_request()).status, 200);
            wait_until("the engine is idle", || engine.stats().running == 0);
        }
    }
}

#[test]
fn slow_reader_does_not_block_other_clients() {
    let (engine, _directory) = load_long_context(2);
    let server = Running::start(&engine, |_| {});
    let _unread = server.client.begin(&merge_json(endless_request(true), json!({"logprobs": 20})));
    wait_until("the stream runs", || engine.stats().running == 1);
    let long = json!({"prompt": "Hi", "max_tokens": 1000, "ignore_eos": true});
    assert_eq!(server.client.post(COMPLETIONS, &long).json()["usage"]["completion_tokens"], 1000);
}

#[test]
fn health_reports_loading_and_requests_wait_for_the_model() {
    let (send, loaded) = oneshot::channel();
    let server = Running::loading(async { loaded.await.unwrap() }, |_| {});
    let waiting = server.client.begin(&short_request());
    let health = server.client.get("/v1/health").json();
    assert_json_includes(&health, &json!({"status": "loading", "ready": false}));
    assert_eq!(health["model"], Value::Null);
    send.send(Ok(load_model(TINY_MODEL))).unwrap();
    assert!(read_all(waiting).starts_with("HTTP/1.1 200"));
}

#[test]
fn failed_load_fails_pending_requests_and_stops_the_server() {
    let (send, loaded) = oneshot::channel();
    let server = Running::loading(async { loaded.await.unwrap() }, |_| {});
    let waiting = server.client.begin(&short_request());
    assert_eq!(server.client.get("/v1/health").status, 200);
    let empty = tempfile::tempdir().unwrap();
    send.send(Engine::load(empty.path().to_str().unwrap(), &EngineOptions::default())).unwrap();
    assert!(read_all(waiting).starts_with("HTTP/1.1 503"));
    assert!(matches!(server.shut_down(), Err(ServerError::Load(_))));
}

#[test]
fn shutdown_drains_streams_within_grace_period_then_aborts_them() {
    let (engine, _directory) = load_long_context(1);
    for (tokens, grace, finishes) in [(200, Duration::MAX, true), (500_000, Duration::ZERO, false)] {
        let server = Running::start(&engine, |options| options.shutdown_grace = grace);
        let _idle = server.client.raw("");
        let mut stream =
            BufReader::new(server.client.begin(&merge_json(endless_request(true), json!({"max_tokens": tokens}))));
        stream.read_line(&mut String::new()).unwrap();
        let reader = std::thread::spawn(|| read_all(stream));
        server.shut_down().unwrap();
        assert_eq!(reader.join().unwrap().contains("[DONE]"), finishes);
    }
    wait_until("the aborted stream is cancelled", || engine.stats().pages_in_use == 0);
}
