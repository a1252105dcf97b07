//! Model-independent behaviour: config, flags, API keys, CORS, request IDs, heartbeats, metrics, limits and shutdown.

use std::io::Write;
use std::net::TcpStream;
use std::process::{Command, Stdio};
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use crate::blocking_upstream::{BlockingUpstream, OpenStream, chat_request, get_metric, get_responder};
use crate::http::{Process, read_all, wait_until};
use crate::support::{CHAT, DONE, Gateway, MockUpstream, chunk, content_event, event, events, merge_fields, metainfer};

#[test]
fn config_error_names_file_line_and_key() {
    let directory = tempfile::tempdir().unwrap();
    let model = "[models.a]\nurl = \"http://127.0.0.1:1\"\n";
    for (text, cause) in [
        (
            format!("\u{feff}{model}\r\nupstream_modle = \"x\"").into_bytes(),
            "配置.toml, line 4: unknown key `upstream_modle`",
        ),
        (format!("system = \"replace\"\n{model}").into_bytes(), "needs a `system_prompt`"),
        (format!("listen = \"0.0.0.0:0\"\n{model}").into_bytes(), "needs a key"),
        (b"\xff\xfe[\0".to_vec(), "UTF-8"),
        ([model.as_bytes(), b"# \xc4\xa3\xd0\xcd"].concat(), "line 3 is not UTF-8"),
        (format!("{model}system = “strip”").into_bytes(), "line 3: `system`: `“` only looks like `\"`"),
    ] {
        std::fs::write(directory.path().join("配置.toml"), text).unwrap();
        let output = metainfer(directory.path()).args(["serve", "--config", "配置.toml"]).output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(1) && log.contains(cause), "{log}");
    }
    for args in [&["serve"][..], &["serve", "model", "--config", "配置.toml"]] {
        assert_eq!(metainfer(directory.path()).args(args).output().unwrap().status.code(), Some(2));
    }
}

#[test]
fn flags_override_config_and_either_auth_header_works() {
    let a = BlockingUpstream::start("a");
    let config = format!("api_key_env = \"UNSET\"\n{}system = \"strip\"\nmax_output_tokens = 9", a.table("a"));
    let gateway = Gateway::start_with(&config, |_, command| {
        command.args(["--api-key", "s3cret", "--system", "replace", "--system-prompt", "P", "--stop", "x:", "-v"]);
    });
    let send =
        |path, headers: &[_]| gateway.client.send("POST", path, headers, chat_request(None).to_string().as_bytes());
    assert_eq!(send(CHAT, &[("x-api-key", "s3cret"), ("authorization", "Bearer other")]).status, 200);
    let received = &a.server.requests()[0].body;
    assert_eq!((&received["messages"][0]["content"], &received["stop"]), (&json!("P"), &json!(["x:"])));
    assert_eq!(received["max_tokens"], 9);

    send("/v1/switch-model", &[("x-api-key", "guess")]).assert_error(401, "invalid_api_key", "wrong");
    let rejection: Value = serde_json::from_str(&send("/v1/messages", &[]).body).unwrap();
    assert_eq!((&rejection["type"], &rejection["error"]["type"]), (&json!("error"), &json!("authentication_error")));
    assert_eq!(gateway.client.get("/metrics").status, 401);
    assert_eq!(gateway.client.get("/v1/health").json(), json!({"status": "ok", "ready": true}));
    assert!(!gateway.log().contains("s3cret"));
}

#[test]
fn cors_is_off_by_default_and_allows_only_listed_origins() {
    let (a, allowed_origin) = (BlockingUpstream::start("a"), "https://portal.example");
    let preflight = |gateway: &Gateway, origin| {
        let headers = [("access-control-request-method", "POST"), ("access-control-request-headers", "authorization")];
        gateway.client.send("OPTIONS", CHAT, &[&headers[..], &[("origin", origin)]].concat(), b"")
    };
    let post = |gateway: &Gateway, origin| {
        gateway.client.send("POST", CHAT, &[("origin", origin)], chat_request(None).to_string().as_bytes())
    };
    let closed = Gateway::start(&a.table("a"));
    assert!(!preflight(&closed, allowed_origin).headers.contains_key("access-control-allow-origin"));
    assert_eq!(post(&closed, allowed_origin).status, 403);

    let listed = Gateway::start(&format!("cors = [\"https://Portal.example:443/\"]\n{}", a.table("a")));
    let response = post(&listed, allowed_origin);
    assert_eq!(
        (response.status, response.headers["access-control-allow-origin"].as_bytes()),
        (200, allowed_origin.as_bytes())
    );
    assert!(!preflight(&listed, "https://other.example").headers.contains_key("access-control-allow-origin"));
    assert_eq!(post(&listed, "https://other.example").status, 403);

    let keyed = Gateway::start_with(&a.table("a"), |_, command| {
        command.args(["--cors", "*", "--api-key", "k"]);
    });
    let (allowed, rejected) = (preflight(&keyed, allowed_origin), post(&keyed, allowed_origin));
    assert_eq!(
        (allowed.status, allowed.headers["access-control-allow-headers"].as_bytes()),
        (200, &b"authorization"[..])
    );
    assert_eq!((rejected.status, rejected.headers["access-control-allow-origin"].as_bytes()), (401, &b"*"[..]));
}

#[test]
fn request_id_is_kept_or_generated_and_forwarded() {
    let a = BlockingUpstream::start("a");
    let gateway = Gateway::start(&a.table("a"));
    for (request_id, start) in [("trace-7", "trace-7"), ("two words", "req_"), (&"x".repeat(129), "req_")] {
        let body = chat_request(None).to_string();
        let response = gateway.client.send("POST", CHAT, &[("x-request-id", request_id)], body.as_bytes());
        assert!(response.headers["x-request-id"].to_str().unwrap().starts_with(start));
        assert_eq!(a.server.requests().pop().unwrap().headers["x-request-id"], response.headers["x-request-id"]);
    }
    let [first, second] = [(); 2].map(|()| gateway.client.get("/nowhere").headers["x-request-id"].clone());
    assert_ne!(first, second);
}

#[test]
fn idle_stream_sends_heartbeats_on_every_route() {
    let steps = Arc::new(Semaphore::new(0));
    let waiting = steps.clone();
    let slow = MockUpstream::start("slow", move |received| {
        let word = event(&chunk(&json!("slow"), json!({"content": "word"}), Some("stop")));
        let fails = received.body["max_tokens"] == 1;
        let fragments =
            if fails { vec![event(&json!({"error": {"message": "no room"}}))] } else { vec![word, DONE.into()] };
        let waiting = waiting.clone();
        events(stream::iter(fragments).then(move |piece| {
            let step = waiting.clone().acquire_owned();
            async {
                step.await.unwrap().forget();
                piece
            }
        }))
    });
    let gateway = Gateway::start(&format!("heartbeat_seconds = 0.02\n[models.slow]\nurl = {:?}", slow.url));
    for (path, max_tokens, expected) in [
        (CHAT, 9, &["word", "[DONE]"][..]),
        (CHAT, 1, &["no room"]),
        ("/v1/messages", 9, &["word", "event: message_stop"]),
        ("/v1/messages", 1, &["event: error"]),
        ("/v1/responses", 9, &["word", "event: response.completed"]),
    ] {
        let mut body = chat_request(Some("slow"));
        (body["stream"], body["max_tokens"], body["input"]) = (true.into(), max_tokens.into(), "Hi".into());
        let mut lines = gateway.stream_lines(path, &body);
        assert!(lines.any(|line| line == "x-accel-buffering: no"));
        for text in expected {
            assert!(lines.any(|line| line == ": keep-alive"), "{path} before {text}");
            steps.add_permits(1);
            assert!(lines.any(|line| line.contains(text)), "{path} {text}");
        }
    }
}

#[test]
fn metrics_count_outcomes_with_bounded_labels() {
    let (a, chat_model) = (BlockingUpstream::start("a"), MockUpstream::with_text("talker", "one two three"));
    let gateway = Gateway::start(&format!("{}[models.talker]\nurl = {:?}", a.table("a"), chat_model.url));
    let client = gateway.client;
    let mut streamed = chat_request(Some("talker"));
    (streamed["stream"], streamed["stream_options"]) = (true.into(), json!({"include_usage": true}));
    client.post(CHAT, &streamed).events();
    get_responder(client, Some("talker"));
    get_responder(client, None);
    assert_eq!(client.post(CHAT, &chat_request(Some("invented"))).status, 404);
    client.get("/invented");
    let open_stream = OpenStream::begin(client);
    for (series, value) in [
        ("requests_total{route=\"/v1/chat/completions\",status=\"200\"}", 3.0),
        ("requests_total{route=\"other\",status=\"404\"}", 1.0),
        ("answers_total{model=\"talker\",outcome=\"ok\"}", 2.0),
        ("prompt_tokens_total{model=\"talker\"}", 14.0),
        ("completion_tokens_total{model=\"talker\"}", 6.0),
        ("first_token_seconds_count{model=\"talker\"}", 1.0),
        ("answer_seconds_count{model=\"talker\"}", 2.0),
        ("requests_running{model=\"a\"}", 1.0),
        ("model_active{model=\"talker\"}", 0.0),
    ] {
        assert_eq!(get_metric(client, series), Some(value), "{series}\n{}", client.get("/metrics").body);
    }
    drop(open_stream);
    wait_until("it is counted", || get_metric(client, "answers_total{model=\"a\",outcome=\"cancelled\"}") == Some(1.0));
    let text = client.get("/metrics").body;
    assert!(text.ends_with("# EOF\n") && !text.contains("invented"), "{text}");
}

#[test]
fn llama_cpp_stream_without_include_usage_is_metered_and_relayed_unchanged() {
    let timings = json!({"timings": {"cache_n": 4, "prompt_n": 3, "predicted_n": 2}});
    let last = merge_fields(chunk(&json!("mother"), json!({}), Some("stop")), timings);
    let text = content_event("a") + &event(&last) + DONE;
    let upstream = MockUpstream::start("qwen", move |_| events(stream::iter([text.clone()])));
    let gateway = Gateway::start_proxy(&upstream.url, "");
    assert_eq!(gateway.post_chat("Hi", true).events()[1..], [last]);
    assert!(upstream.get_last_body().get("stream_options").is_none());
    assert_eq!(get_token_totals(&gateway), [Some(7.0), Some(2.0)]);
}

#[cfg(feature = "learn")]
#[test]
fn engine_stream_without_include_usage_is_metered_and_has_no_usage() {
    let tiny = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/models/llama");
    let gateway = Gateway::start(&format!("[models.mother]\npath = {tiny:?}\nthreads = 1\ndevice = 'cpu'"));
    let request = json!({"prompt": [1, 2, 3], "max_tokens": 5, "ignore_eos": true, "stream": true});
    let chunks = gateway.client.post("/v1/completions", &request).events();
    assert!(chunks.iter().all(|chunk| chunk.get("usage").is_none() && chunk["choices"][0].is_object()), "{chunks:?}");
    assert_eq!(get_token_totals(&gateway), [Some(3.0), Some(5.0)]);
}

fn get_token_totals(gateway: &Gateway) -> [Option<f64>; 2] {
    ["prompt", "completion"].map(|kind| get_metric(gateway.client, &format!("{kind}_tokens_total{{model=\"mother\"}}")))
}

#[test]
fn rejects_large_deep_or_slow_body_without_affecting_streams() {
    let a = BlockingUpstream::start("a");
    let limits = "max_body_mib = 1\nmax_buffered_mib = 4\nbody_timeout_seconds = 1\nheader_timeout_seconds = 1";
    let gateway = Gateway::start(&format!("{limits}\n{}", a.table("a")));
    let client = gateway.client;
    let running = OpenStream::begin(client);
    let (slow_body, slow_head) = (gateway.open_post(CHAT, 100, "{"), client.raw("POST /v1/chat"));
    assert!(read_all(gateway.open_post(CHAT, 2 << 20, "")).contains("over the limit of 1048576 bytes"));
    let send = |body: String| client.send("POST", CHAT, &[], body.as_bytes());
    send(format!("{{\"tools\": {}", "[".repeat(200))).assert_error(400, "invalid_json", "recursion limit");
    send(format!("{{\"prompt\": [{}0]}}", "0,".repeat(30_000))).assert_error(413, "body_too_large", "JSON values");
    assert!(read_all(slow_body).starts_with("HTTP/1.1 408"));
    assert_eq!(read_all(slow_head), "");
    assert_eq!(get_responder(client, None), "a");
    a.release();
    assert!(running.ends_with_done());
}

#[test]
fn full_body_budget_rejects_only_large_requests() {
    let a = BlockingUpstream::start("a");
    let gateway = Gateway::start(&format!("max_body_mib = 1\nmax_buffered_mib = 4\n{}", a.table("a")));
    let client = gateway.client;
    let mut large = chat_request(None);
    large["messages"][0]["content"] = "x".repeat(500_000).into();
    assert_eq!(client.post(CHAT, &large).status, 200);
    let mut unfinished = Vec::new();
    // A body that is still arriving may be rejected instead, so send more until the large request is rejected.
    let rejection = loop {
        assert!(unfinished.len() < 100, "the budget never filled");
        let mut connection = gateway.open_post(CHAT, 1 << 20, "");
        let _ = connection.write_all(&vec![b' '; (1 << 20) - 1]);
        unfinished.push(connection);
        let response = client.post(CHAT, &large);
        if response.status != 200 {
            break response;
        }
    };
    rejection.assert_error(503, "overloaded", "4 MiB");
    assert_eq!(get_responder(client, None), "a");
    drop(unfinished);
    wait_until("it is free again", || client.post(CHAT, &large).status == 200);
}

#[cfg(unix)]
#[test]
fn sigterm_drains_more_streams_than_the_soft_file_limit() {
    let (a, directory) = (BlockingUpstream::start("a"), tempfile::tempdir().unwrap());
    std::fs::write(directory.path().join("config.toml"), a.table("a")).unwrap();
    let mut command = Command::new("sh");
    command.args(["-c", "ulimit -Sn 64; exec \"$0\" \"$@\"", env!("CARGO_BIN_EXE_metainfer")]);
    command.args(["serve", "--config", "config.toml"]).current_dir(&directory).env_remove("METAINFER_API_KEY");
    let (mut process, client) = Process::serve(command.stdout(Stdio::piped()).stderr(Stdio::null()));
    let streams: Vec<_> = (0..80).map(|_| OpenStream::begin(client)).collect();
    process.signal("TERM");
    wait_until("the port is closed", || TcpStream::connect(client.0).is_err());
    a.release();
    assert!(streams.into_iter().all(OpenStream::ends_with_done));
    assert_eq!(process.0.wait().unwrap().code(), Some(0));
}
