//! Switching between upstreams, routing by model name, and fallback.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::Duration;

use axum::http::StatusCode;
use axum::response::IntoResponse;
use futures_util::{StreamExt, stream};
use metainfer_core::server::{self, Config, SwitchError};
use serde_json::{Value, json};

use crate::blocking_upstream::{BlockingUpstream, OpenStream, chat_request, get_metric, get_responder, switch_model};
use crate::http::{Client, wait_until};
use crate::support::{CHAT, DONE, Gateway, MockUpstream, SetOnDrop, content_event, events, text_response};

const WORD_COUNT: usize = 8;

/// Each chunk of a stream contains the upstream's name, the request ID and the chunk index.
fn start_numbering_upstream(name: &'static str) -> MockUpstream {
    MockUpstream::start(name, move |received| {
        if received.body["stream"] != true {
            return text_response(received, name);
        }
        let request = received.body["user"].as_str().unwrap().to_owned();
        let words = stream::iter(0..WORD_COUNT).then(move |index| {
            let word = content_event(&format!("{name} {request} {index}"));
            async {
                tokio::time::sleep(Duration::from_millis(50)).await;
                word
            }
        });
        events(words.chain(stream::iter([DONE.to_owned()])))
    })
}

fn assert_complete_stream(client: Client, request: &str) {
    let mut body = chat_request(None);
    (body["stream"], body["user"]) = (true.into(), request.into());
    let chunks = client.post(CHAT, &body).events();
    let words: Vec<_> = chunks.iter().map(|chunk| chunk["choices"][0]["delta"]["content"].as_str().unwrap()).collect();
    let source = &words[0][..1];
    assert_eq!(words, (0..WORD_COUNT).map(|index| format!("{source} {request} {index}")).collect::<Vec<_>>());
    let model = if matches!(source, "c" | "d") { "rented" } else { source };
    assert!(chunks.iter().all(|chunk| chunk["model"] == model), "{chunks:?}");
}

#[test]
fn concurrent_streams_survive_switches_and_endpoint_changes() {
    let [a, b, c, d] = ["a", "b", "c", "d"].map(start_numbering_upstream);
    let tables = format!("[models.a]\nurl = {:?}\n[models.b]\nurl = {:?}\n", a.url, b.url);
    // The fallback must never be used.
    let gateway = Gateway::start(&format!("{tables}[models.rented]\nendpoint_file = 'endpoint.json'\nfallback = 'b'"));
    let (client, directory) = (gateway.client, gateway.directory.path());
    let (is_done, switches, overlap_count) = (&AtomicBool::new(false), &AtomicUsize::new(0), &AtomicUsize::new(0));
    thread::scope(|scope| {
        for reader in 0..16 {
            scope.spawn(move || {
                for request in (0..).take_while(|_| !is_done.load(SeqCst)) {
                    let before = switches.load(SeqCst);
                    assert_complete_stream(client, &format!("{reader}-{request}"));
                    overlap_count.fetch_add((switches.load(SeqCst) > before).into(), SeqCst);
                }
            });
        }
        let _guard = SetOnDrop(is_done);
        for round in 0..200 {
            let (endpoint, server) = if round % 4 < 2 { ("c", &c) } else { ("d", &d) };
            let point_at = |server: &MockUpstream| {
                std::fs::write(directory.join("draft"), json!({"endpoint_url": server.url}).to_string()).unwrap();
                std::fs::rename(directory.join("draft"), directory.join("endpoint.json")).unwrap();
            };
            point_at(if endpoint == "c" { &d } else { &c });
            let name = ["rented", "b", "rented", "a"][round % 4];
            assert_eq!(switch_model(client, name).json()["noop"], false);
            switches.fetch_add(1, SeqCst);
            point_at(server);
            assert_eq!(get_responder(client, None), if name == "rented" { endpoint } else { name }, "round {round}");
            // The readers start simultaneously, and on a fast machine could miss a server in every round.
            if let Some(active) = [&c, &b, &d, &a].get(round) {
                wait_until("a stream reaches it", || {
                    active.requests().iter().any(|received| received.body["stream"] == true)
                });
            }
        }
    });
    assert!(overlap_count.load(SeqCst) >= 16, "the streams did not run across the switches");
    assert_eq!(get_metric(client, "switches_total{outcome=\"ok\"}"), Some(200.0));
}

#[test]
fn upstream_switch_is_immediate_and_visible_on_every_route() {
    let (a, b) = (BlockingUpstream::start("a"), BlockingUpstream::start("b"));
    let gateway = Gateway::start(&(a.table("mother") + &b.table("Coder")));
    let client = gateway.client;
    let running = OpenStream::begin(client);
    let switched = client.post("/v1/switch-model", &json!({"name": null, "model": " cODER\u{3000}"})).json();
    assert_eq!(switched, json!({"ok": true, "message": "switched to `Coder`", "model": "Coder", "noop": false}));
    assert_eq!(switch_model(client, "coder").json()["noop"], true);
    assert_eq!(get_responder(client, None), "b");

    let (health, active) = (client.get("/v1/health").json(), client.get("/v1/active-model").json());
    assert_eq!((&health["status"], &health["model"]["name"]), (&json!("ok"), &json!("Coder")));
    assert!(health["gpu"]["memory_gb"].is_string() && health["tier"].get("max_seq").is_some(), "{health}");
    assert_eq!(
        active,
        json!({"name": "Coder", "since": active["since"].as_u64(), "ready": true, "gpu": health["gpu"]})
    );
    assert_eq!(client.get("/v1/current-model").json(), json!({"model": "Coder", "backend": "url"}));
    let listed = client.get("/v1/models").json()["data"].clone();
    assert_eq!([&listed[0]["id"], &listed[1]["id"], &listed[2]], [&json!("Coder"), &json!("mother"), &Value::Null]);
    assert_eq!(client.get("/v1/models/mother").json(), listed[1]);
    a.release();
    assert!(running.ends_with_done());
}

#[test]
fn failed_switch_reports_reason_and_keeps_old_model() {
    let (a, gone) = (BlockingUpstream::start("a"), BlockingUpstream::start("gone"));
    let gateway = Gateway::start(&(a.table("a") + &gone.table("gone")));
    drop(gone);
    for (body, status, code, cause) in [
        ("{\"name\": \"gone\"}", 500, "switch_failed", "`gone` is not ready"),
        ("{\"name\": \"nobody\"}", 404, "model_not_found", "there are: a, gone"),
        ("{\"name\": \" \"}", 400, "invalid_value", "`name` or `model`"),
        ("{\"model\": 7}", 400, "invalid_value", "must be a string"),
        ("gone", 400, "invalid_json", "not valid JSON"),
    ] {
        let response = gateway.client.send("POST", "/v1/switch-model", &[], body.as_bytes());
        response.assert_error(status, code, cause);
        assert!(serde_json::from_str::<Value>(&response.body).unwrap()["detail"].as_str().unwrap().contains(cause));
        assert_eq!(get_responder(gateway.client, None), "a");
    }
}

#[test]
fn routes_by_model_name_unless_on_demand_is_off() {
    let (a, b) = (BlockingUpstream::start("a"), BlockingUpstream::start("b"));
    for (on_demand, named) in [(true, "a"), (false, "b")] {
        let config = format!("on_demand = {on_demand}\ndefault_model = \"b\"\n{}{}", a.table("a"), b.table("b"));
        let gateway = Gateway::start(&config);
        assert_eq!([Some("A "), None].map(|model| get_responder(gateway.client, model)), [named, "b"]);
        assert_eq!(gateway.client.post(CHAT, &chat_request(Some("gpt-4o"))).status, if on_demand { 404 } else { 200 });
    }
}

#[test]
fn fallback_handles_server_errors_but_not_bad_requests() {
    let fallback = BlockingUpstream::start("backup");
    let main = MockUpstream::start("main", |received| {
        let status = StatusCode::from_u16(received.body["seed"].as_u64().unwrap_or(500) as u16).unwrap();
        (status, "{\"error\": {\"message\": \"no\"}}").into_response()
    });
    let table = format!("[models.main]\nurl = {:?}\nfallback = \"backup\"\nstop = [\"main:\"]\n", main.url);
    let gateway =
        Gateway::start(&format!("{table}{}stop = [\"backup:\"]\nfallback = \"main\"", fallback.table("backup")));
    let client = gateway.client;
    let mut bad = chat_request(None);
    bad["seed"] = 400.into();
    assert_eq!((client.post(CHAT, &bad).status, fallback.server.requests().len()), (400, 0));
    assert_eq!(client.post(CHAT, &chat_request(None)).json()["model"], "backup");
    assert_eq!(fallback.server.requests()[0].body["stop"], json!(["backup:"]));
    assert_eq!(get_metric(client, "answers_total{model=\"main\",outcome=\"failed\"}"), Some(1.0));
    assert_eq!(get_metric(client, "failovers_total"), Some(1.0));

    drop(main);
    assert_eq!(get_responder(client, None), "backup");
    wait_until("health names the fallback model", || client.get("/v1/health").json()["spare"] == "backup");
    let health = client.get("/v1/health").json();
    assert!(health["ready"] == true && health["model"]["ready"] == false && health["problem"].is_string(), "{health}");
    drop(fallback);
    assert_eq!(client.post(CHAT, &chat_request(None)).status, 502);
    assert_eq!(client.get("/v1/health").json()["status"], "unavailable");
}

#[test]
fn new_endpoint_replaces_fallback_and_self_loop_is_detected() {
    let (new, fallback) = (BlockingUpstream::start("new"), BlockingUpstream::start("backup"));
    let gateway = Gateway::start(&format!(
        "[models.rented]\nendpoint_file = 'e.json'\nfallback = 'backup'\n{}",
        fallback.table("backup")
    ));
    let point_at =
        |url: &str| std::fs::write(gateway.directory.path().join("e.json"), json!({"endpoint_url": url}).to_string());
    assert_eq!(get_responder(gateway.client, None), "backup");
    point_at(&new.server.url).unwrap();
    assert_eq!(get_responder(gateway.client, None), "new");
    point_at(&gateway.url()).unwrap();
    assert_eq!(get_responder(gateway.client, None), "backup");
    assert!(gateway.log().contains("its own upstream"), "{}", gateway.log());
}

#[test]
fn chained_gateway_forwards_only_known_model_names() {
    let (a, b) = (BlockingUpstream::start("a"), BlockingUpstream::start("b"));
    let inner = Gateway::start(&(a.table("a") + &b.table("b")));
    let tables = ["a", "B", "other", "any"].map(|name| format!("[models.{name}]\nurl = '{}'\n", inner.url()));
    let outer = Gateway::start(&(tables.concat() + "upstream_model = ''"));
    outer.client.post(CHAT, &chat_request(Some("other"))).assert_error(502, "upstream_model_not_found", "one of: a, b");
    let responders = || ["a", "b", "any"].map(|name| get_responder(outer.client, Some(name)));
    assert_eq!(responders(), ["a", "b", "a"]);
    switch_model(inner.client, "b").json();
    assert_eq!(responders(), ["a", "b", "b"]);
}

#[test]
fn disconnects_client_that_stops_reading() {
    let word = content_event(&"word ".repeat(10_000));
    let endless = MockUpstream::start("m", move |_| events(stream::repeat(word.clone())));
    let gateway = Gateway::start(&format!("body_timeout_seconds = 1\n[models.m]\nurl = '{}'", endless.url));
    let _unread = OpenStream::begin(gateway.client);
    wait_until("its model is let go", || get_metric(gateway.client, "requests_running{model=\"m\"}") == Some(0.0));
}

#[test]
fn handle_controls_embedded_gateway() {
    let (a, b) = (BlockingUpstream::start("a"), BlockingUpstream::start("b"));
    let text = format!("listen = \"127.0.0.1:0\"\n{}{}", a.table("a"), b.table("b"));
    let gateway = server::Gateway::bind(&Config::from_text(&text, "", |_| None).unwrap()).unwrap();
    let (handle, client) = (gateway.handle(), Client(gateway.local_addr()));
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let running = runtime.spawn(gateway.run(async { drop(stopped.await) }));

    // This runtime has neither an I/O driver nor a timer.
    let other = tokio::runtime::Builder::new_current_thread().build().unwrap();
    assert!(other.block_on(handle.started()));
    assert_eq!(other.block_on(handle.switch("B")).unwrap().model, "b");
    assert!(matches!(other.block_on(handle.switch("c")), Err(SwitchError::Unknown { .. })));
    assert_eq!((get_responder(client, None).as_str(), handle.health()), ("b", client.get("/v1/health").json()));
    drop(stop);
    other.block_on(running).unwrap().unwrap();
    assert_eq!(other.block_on(handle.switch("a")), Err(SwitchError::Stopped));
    assert_eq!(handle.health()["status"], "unavailable");
}
