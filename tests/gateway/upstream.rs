//! Proxying to upstreams, including malformed responses and failures.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use axum::extract::ConnectInfo;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use crate::blocking_upstream::{OpenStream, switch_model};
use crate::http::wait_until;
use crate::loopback::Site;
use crate::support::{
    CHAT, DONE, Gateway, MockUpstream, build_chat, chunk, content_event, event, events, format_table, get_content,
    get_prompt, text_response,
};

fn is_ready(gateway: &Gateway) -> bool {
    gateway.client.get("/v1/health").json()["ready"] == true
}

/// Streams `first`, and the rest once `blocker` has a permit.
fn blocked_stream(blocker: &Arc<Semaphore>) -> Response {
    let blocker = blocker.clone();
    let rest = stream::once(async move {
        blocker.acquire().await.unwrap().forget();
        content_event("second") + DONE
    });
    events(stream::iter([content_event("first")]).chain(rest))
}

#[test]
fn rewrites_model_name_and_sends_only_upstream_key() {
    let upstream = MockUpstream::with_text("/models/模型", r#"a "model":"/models/模型" b"#);
    let config = format!("[models.mother]\nurl = \"{}/v1/\"\napi_key_env = \"THEIRS\"", upstream.url);
    let gateway = Gateway::start_with_env(&config, &[("THEIRS", "their-key"), ("METAINFER_API_KEY", "our-key")]);
    let post = |body: Value| {
        let headers = [("authorization", "Bearer our-key"), ("x-api-key", "our-key"), ("cookie", "our-key")];
        gateway.client.send("POST", CHAT, &headers, body.to_string().as_bytes())
    };
    let response = post(json!({"messages": [{"role": "user", "content": "x"}], "seed": null, "own_field": [1]}));
    assert_eq!(
        (&response.json()["model"], get_content(&response).as_str()),
        (&json!("mother"), r#"a "model":"/models/模型" b"#)
    );
    let streamed = post(build_chat("x", true));
    assert_eq!(streamed.events().iter().map(|chunk| &chunk["model"]).collect::<Vec<_>>(), ["mother"; 5]);
    assert_eq!(streamed.headers["x-accel-buffering"], "no");

    let requests = upstream.requests();
    assert_eq!(
        requests[0].body,
        json!({"model": "/models/模型", "messages": [{"role": "user", "content": "x"}], "own_field": [1]})
    );
    assert_eq!(requests[0].path, CHAT);
    assert_eq!(requests[0].headers["authorization"], "Bearer their-key");
    assert_eq!(requests[0].headers["x-request-id"], response.headers["x-request-id"]);
    assert!(!format!("{requests:?}").contains("our-key"));
}

#[test]
fn rediscovers_changed_upstream_model() {
    let name = Arc::new(Mutex::new("before"));
    let (listed, served) = (name.clone(), name.clone());
    let models = get(async move || Json(json!({"data": [{"id": *listed.lock().unwrap()}]})));
    let chat = post(async move |Json(body): Json<Value>| match body["model"] == *served.lock().unwrap() {
        true => Json(json!({"choices": [{"message": {"content": body["model"]}}]})).into_response(),
        false => (StatusCode::NOT_FOUND, Json(json!({"object": "error", "message": "no such model"}))).into_response(),
    });
    let upstream = Site::start(Router::new().route("/v1/models", models).route(CHAT, chat));
    let gateway = Gateway::start_proxy(&upstream.url, "");
    assert_eq!(get_content(&gateway.post_chat("x", false)), "before");
    *name.lock().unwrap() = "after";
    assert_eq!(get_content(&gateway.post_chat("x", false)), "after");
}

#[test]
fn outer_gateway_follows_inner_switch() {
    let (one, two) = (MockUpstream::with_text("m", "one"), MockUpstream::with_text("m", "two"));
    let inner = Gateway::start(&(format_table("a", &one.url) + &format_table("b", &two.url)));
    let outer = Gateway::start(&format!("[models.mother]\nurl = '{}'\nupstream_model = ''", inner.url()));
    assert_eq!(get_content(&outer.post_chat("x", false)), "one");
    switch_model(inner.client, "b").json();
    assert_eq!(get_content(&outer.post_chat("x", false)), "two");
}

#[test]
fn reassembles_crlf_events_split_at_every_byte() {
    let upstream = MockUpstream::start("theirs", |_| {
        let text = (": ping\n\n".to_owned() + &content_event("你好") + &content_event("error") + "data:[DONE]")
            .replace('\n', "\r\n");
        let bytes = text.into_bytes().into_iter().map(|byte| Ok::<_, String>(vec![byte]));
        axum::body::Body::from_stream(stream::iter(bytes)).into_response()
    });
    let expected = ["你好", "error"].map(|text| chunk(&json!("mother"), json!({"content": text}), None));
    assert_eq!(Gateway::start_proxy(&upstream.url, "").post_chat("x", true).events(), expected);
}

#[test]
fn failed_stream_ends_with_error_and_no_done() {
    let upstream = MockUpstream::start("theirs", |received| {
        let ending = match get_prompt(received) {
            "without [DONE]" => r#"data: {"choices": [{"del"#.to_owned(),
            "out of memory" => event(&json!({"error": {"message": "out of memory", "code": 500}})) + DONE,
            _ => format!("data: {}", "x".repeat(17 << 20)),
        };
        events(stream::iter([content_event("first"), ending]))
    });
    let gateway = Gateway::start_proxy(&upstream.url, "");
    for cause in ["without [DONE]", "out of memory", "an event of more than"] {
        let body = gateway.post_chat(cause, true).body;
        let data = body.lines().filter_map(|line| line.strip_prefix("data: "));
        let data: Vec<Value> = data.map(|data| serde_json::from_str(data).unwrap()).collect();
        assert_eq!((data.len(), &data[0]["choices"][0]["delta"]["content"]), (2, &json!("first")), "{body}");
        assert!(data[1]["error"]["message"].as_str().unwrap().contains(cause), "{body}");
    }
}

#[test]
fn upstream_crash_emits_error_event_and_fails_health() {
    let upstream = MockUpstream::start("theirs", |_| blocked_stream(&Arc::new(Semaphore::new(0))));
    let gateway = Gateway::start_proxy(&upstream.url, "");
    let stream = OpenStream::begin(gateway.client);
    wait_until("it is ready", || is_ready(&gateway));
    drop(upstream);
    let rest = stream.read_rest();
    assert!(rest.contains(r#"data: {"error""#) && !rest.contains("data: [DONE]"), "{rest}");
    assert!(!is_ready(&gateway));
    gateway.post_chat("x", true).assert_error(502, "upstream_unreachable", "cannot be reached");
}

#[test]
fn client_disconnect_closes_upstream_stream() {
    let blocker = Arc::new(Semaphore::new(0));
    let shared = blocker.clone();
    let upstream = MockUpstream::start("theirs", move |_| blocked_stream(&shared));
    let gateway = Gateway::start_proxy(&upstream.url, "");
    let stream = OpenStream::begin(gateway.client);
    assert_eq!(Arc::strong_count(&blocker), 3);
    drop(stream);
    wait_until("the upstream drops its stream", || Arc::strong_count(&blocker) == 2);
}

#[test]
fn maps_upstream_errors_to_status_and_code() {
    let upstream = MockUpstream::start("theirs", |received| {
        let long = json!({"error": {"message": "maximum context length is 8", "code": 400}});
        let quoted = json!({"detail": format!("bad {}", received.headers["authorization"].to_str().unwrap())});
        match get_prompt(received) {
            "long" => (StatusCode::BAD_REQUEST, Json(long)).into_response(),
            "long, as an event" => events(stream::iter([event(&long) + DONE])),
            "nothing" => events(stream::iter([": ping\n\n".to_owned()])),
            "page" => "<html>welcome</html>".into_response(),
            status => (status.parse::<StatusCode>().unwrap(), Json(quoted)).into_response(),
        }
    });
    let config = format!("[models.mother]\nurl = \"{}\"\napi_key_env = \"THEIRS\"", upstream.url);
    let gateway = Gateway::start_with_env(&config, &[("THEIRS", "their-key")]);
    for (text, stream, status, code, cause) in [
        ("long", false, 400, "context_length_exceeded", "is 8"),
        ("long, as an event", true, 400, "context_length_exceeded", "is 8"),
        ("422", true, 422, "invalid_value", "bad Bearer [key]"),
        ("429", false, 429, "queue_full", "HTTP 429"),
        ("500", true, 502, "upstream_error", "HTTP 500: bad"),
        ("401", false, 502, "upstream_key_refused", "refuses the key"),
        ("nothing", true, 502, "upstream_error", "without [DONE]"),
        ("page", false, 502, "upstream_error", "not a JSON object"),
        ("200", true, 502, "upstream_error", "a stream was asked for"),
    ] {
        let response = gateway.post_chat(text, stream);
        response.assert_error(status, code, cause);
        assert!(!response.body.contains("their-key"));
    }
    assert!(!gateway.log().contains("their-key"));
}

/// Responds to a connection's first request and closes it on the second, as when a keep-alive timeout expires.
fn respond_once(connection: TcpStream, reused: &AtomicUsize) -> std::io::Result<()> {
    let mut reader = BufReader::new(connection);
    let mut length = 0;
    for line in reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()) {
        length = line.strip_prefix("content-length: ").map_or(length, |length| length.parse().unwrap());
    }
    reader.read_exact(&mut vec![0; length])?;
    let body = json!({"data": [{"id": "theirs"}], "choices": [{"message": {"content": "hi"}}]}).to_string();
    write!(reader.get_mut(), "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}", body.len())?;
    if reader.fill_buf()?.starts_with(b"POST") {
        reused.fetch_add(1, Ordering::SeqCst);
    }
    Ok(())
}

#[test]
fn reuses_connections_and_retries_stale_ones() {
    static REUSED: AtomicUsize = AtomicUsize::new(0);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for connection in listener.incoming().flatten() {
            std::thread::spawn(|| respond_once(connection, &REUSED));
        }
    });
    let gateway = Gateway::start_proxy(&url, "");
    for _ in 0..10 {
        assert_eq!(get_content(&gateway.post_chat("x", false)), "hi");
    }
    assert!(REUSED.load(Ordering::SeqCst) >= 5);
}

#[test]
fn stream_connection_is_reused_when_body_ends_late() {
    let chat = post(async |ConnectInfo(peer): ConnectInfo<SocketAddr>| {
        let late = stream::once(tokio::time::sleep(std::time::Duration::from_millis(5))).map(|()| "\n".to_owned());
        events(stream::iter([content_event(&peer.to_string()) + DONE]).chain(late))
    });
    let upstream = Site::start(Router::new().route(CHAT, chat));
    let (gateway, mut peers) = (Gateway::start_proxy(&upstream.url, ""), std::collections::HashSet::new());
    assert!((0..200).any(|_| !peers.insert(gateway.post_chat("x", true).body)));
}

#[test]
fn idle_upstream_times_out_before_and_after_first_event() {
    let upstream = MockUpstream::start("theirs", |received| match get_prompt(received) {
        "before" => events(stream::pending()),
        _ => blocked_stream(&Arc::new(Semaphore::new(0))),
    });
    let gateway = Gateway::start(&format!("[models.mother]\nurl = \"{}\"\nsilence_timeout_seconds = 1", upstream.url));
    gateway.post_chat("before", true).assert_error(504, "upstream_timeout", "read timeout of 1s");
    let body = gateway.post_chat("after", true).body;
    assert!(body.contains("first") && body.contains("upstream_timeout") && !body.contains("[DONE]"), "{body}");
}

#[test]
fn reloads_endpoint_file_and_ignores_invalid_content() {
    let blocker = Arc::new(Semaphore::new(0));
    let shared = blocker.clone();
    let old = MockUpstream::start("old-model", move |_| blocked_stream(&shared));
    let new = MockUpstream::start("new-model", |received| text_response(received, "new"));
    let gateway = Gateway::start("[models.mother]\nendpoint_file = \"端点.json\"");
    let file = gateway.directory.path().join("端点.json");
    gateway.post_chat("x", false).assert_error(503, "unavailable", "端点.json");

    std::fs::write(&file, json!({"endpoint_url": old.url}).to_string()).unwrap();
    let running = OpenStream::begin(gateway.client);
    let port = new.url.rsplit(':').next().unwrap();
    std::fs::write(&file, json!({"host": "127.0.0.1", "port": port, "bearer": "new-key"}).to_string()).unwrap();
    assert_eq!(get_content(&gateway.post_chat("x", false)), "new");
    let received = &new.requests()[0];
    assert!(received.body["model"] == "new-model" && received.headers["authorization"] == "Bearer new-key");

    blocker.add_permits(1);
    let rest = running.read_rest();
    assert!(rest.contains("second") && rest.contains("data: [DONE]"), "{rest}");

    for bad in ["", r#"{"host": "127.0.0."#, r#"{"host": "127.0.0.1", "port": 0}"#] {
        std::fs::write(&file, bad).unwrap();
        assert_eq!(get_content(&gateway.post_chat("x", false)), "new");
    }
    std::fs::remove_file(&file).unwrap();
    assert_eq!(get_content(&gateway.post_chat("x", false)), "new");
    assert!(gateway.log().contains("staying with"));
}
