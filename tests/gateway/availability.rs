//! The active model keeps serving through a SIGHUP and through another model's download.

use crate::blocking_upstream::{BlockingUpstream, OpenStream, get_responder};
use crate::http::wait_until;
use crate::support::Gateway;

#[test]
fn sighup_is_logged_and_interrupts_no_stream() {
    let model = BlockingUpstream::start("a");
    let gateway = Gateway::start(&model.table("a"));
    let stream = OpenStream::begin(gateway.client);
    gateway.process.signal("HUP");
    wait_until("the signal is logged", || gateway.log().contains("ignoring SIGHUP"));
    assert_eq!(get_responder(gateway.client, None), "a");
    model.release();
    assert!(stream.ends_with_done());
}

#[cfg(feature = "learn")]
#[test]
fn a_download_delays_neither_the_active_model_nor_another_load() {
    use std::sync::Arc;
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::SeqCst;

    use axum::http::StatusCode;
    use serde_json::json;
    use tokio::sync::Semaphore;

    use crate::blocking_upstream::switch_model;
    use crate::loopback::Site;

    // The hub blocks every request until the semaphore is closed.
    let (request_count, blocker) = (Arc::new(AtomicUsize::new(0)), Arc::new(Semaphore::new(0)));
    let shared = (request_count.clone(), blocker.clone());
    let hub = Site::start(axum::Router::new().fallback(async move || {
        shared.0.fetch_add(1, SeqCst);
        let _ = shared.1.acquire().await;
        StatusCode::NOT_FOUND
    }));
    let (active, tiny) =
        (BlockingUpstream::start("a"), concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/models/llama"));
    let remote = "[models.switched]\npath = 'owner/first'\n[models.named]\npath = 'owner/second'\n";
    let config = format!("{}{remote}[models.local]\npath = {tiny:?}\nthreads = 1\ndevice = 'cpu'", active.table("a"));
    let gateway = Gateway::start_with(&config, |directory, command| {
        command.env("HF_ENDPOINT", &hub.url).env("HF_HOME", directory).env("no_proxy", "127.0.0.1");
        command.env_remove("HF_HUB_OFFLINE").env_remove("HF_TOKEN");
    });
    let client = gateway.client;
    let complete = |model| client.post("/v1/completions", &json!({"model": model, "prompt": "Hi", "max_tokens": 1}));
    std::thread::scope(|scope| {
        let switching = scope.spawn(|| switch_model(client, "switched"));
        wait_until("the switch downloads", || request_count.load(SeqCst) > 0);
        let requesting = scope.spawn(|| complete("named"));
        wait_until("the request waits", || {
            crate::blocking_upstream::get_metric(client, "requests_waiting{model=\"named\"}") == Some(1.0)
        });
        assert_eq!(get_responder(client, None), "a");
        assert_eq!(complete("local").json()["model"], "local");
        assert_eq!(client.get("/v1/health").json()["status"], "ok");
        assert!(!switching.is_finished() && !requesting.is_finished());
        blocker.close();
        switching.join().unwrap().assert_error(500, "switch_failed", "owner/first");
        requesting.join().unwrap().assert_error(503, "unavailable", "owner/second");
    });
}
