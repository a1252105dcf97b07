//! `metainfer endpoint refresh`, and the workflow that runs it.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Json, Router};
use metainfer_core::server::endpoint::{self, EndpointError, PHRASE, RefreshOptions};
use serde_json::{Value, json};

use crate::loopback::Site;
use crate::support::{MockUpstream, block_on, metainfer, text_response};

const FILE: &str = "inference-endpoint.json";
const OLD: &str = r#"{"host": "127.0.0.1", "port": 1, "bearer": "old-key", "备注": "留着", "gpu": {"rack": 4}}"#;

fn start_with_health(health: impl Fn() -> Value + Clone + Send + Sync + 'static) -> MockUpstream {
    let routes = Router::new().route("/v1/health", get(async move || Json(health())));
    MockUpstream::with_routes("/models/mother", routes, |received| text_response(received, "hi"))
}

fn ready_health() -> Value {
    json!({
        "status": "ok", "ready": true, "gpu": {"name": "RTX 4090", "memory_gb": "24.0"},
        "tier": {"size_tier": "medium", "quantization": "int8"}, "model": {"name": "mother"},
    })
}

fn create_directory(content: &str) -> tempfile::TempDir {
    let directory = tempfile::Builder::new().prefix("门户 ").tempdir().unwrap();
    fs::write(directory.path().join(FILE), content).unwrap();
    directory
}

fn refresh(directory: &Path, args: &[&str]) -> Output {
    let mut command = metainfer(directory);
    command.args(["endpoint", "refresh"]).args(args).env("NEW_KEY", "new-key\r\n").env("GITHUB_RUN_ID", "42");
    command.output().unwrap()
}

fn read_file(directory: &Path) -> String {
    fs::read_to_string(directory.join(FILE)).unwrap()
}

fn read_json(directory: &Path) -> Value {
    serde_json::from_str(&read_file(directory)).unwrap()
}

#[track_caller]
fn assert_output(output: &Output, status: i32, parts: &[&str]) {
    let all = String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned();
    assert_eq!(output.status.code(), Some(status), "{all}");
    assert!(parts.iter().all(|part| String::from_utf8_lossy(&output.stdout).contains(part)), "{all}");
    assert!(!all.contains("new-key") && !all.contains("old-key"), "{all}");
}

fn create_options(directory: &Path) -> RefreshOptions {
    let mut options = RefreshOptions::default();
    (options.file, options.confirm, options.pause) = (directory.join(FILE), PHRASE.into(), Duration::ZERO);
    options
}

#[test]
fn refresh_writes_both_formats_keeps_unknown_keys_and_prints_summary() {
    let (server, directory) = (start_with_health(ready_health), create_directory(&format!("\u{feff}{OLD}\r\n")));
    let host_text = format!(" {}/v1/ ", server.url.replace(':', "：").replace('.', "。"));
    let after = "echo reloading; cp inference-endpoint.json seen.json";
    let output = refresh(
        directory.path(),
        &["--host", &host_text, "--confirm", PHRASE, "--key-env", "NEW_KEY", "--after", after],
    );
    assert_output(
        &output,
        0,
        &["已刷新", "显卡：RTX 4090", "显存：24.0 GB", "模型：mother", "原地址：http://127.0.0.1:1\n"],
    );

    let mut file = read_json(directory.path());
    assert!(file["refreshed_at"].take().as_str().unwrap().ends_with('Z'));
    let port: u16 = server.url.rsplit(':').next().unwrap().parse().unwrap();
    let expected = json!({
        "format": 1, "host": "127.0.0.1", "port": port, "scheme": "http", "bearer": "new-key", "备注": "留着",
        "endpoint_url": server.url, "refreshed_at": null, "refreshed_by_run_id": "42", "active_model": "mother",
        "gpu": {"rack": 4, "name": "RTX 4090", "memory_gb": "24.0"}, "tier": ready_health()["tier"],
    });
    assert_eq!(file, expected);
    assert_eq!(fs::read_to_string(directory.path().join("seen.json")).unwrap(), read_file(directory.path()));
    let mode = std::os::unix::fs::MetadataExt::mode(&fs::metadata(directory.path().join(FILE)).unwrap());
    assert_eq!(mode & 0o777, 0o600);
}

#[test]
fn missing_confirmation_is_a_dry_run() {
    let (server, directory) = (start_with_health(ready_health), create_directory(OLD));
    for phrase in [&[][..], &["--confirm", " "]] {
        let output = refresh(directory.path(), &[&["--host", &server.url, "--after", "touch ran"], phrase].concat());
        assert_output(&output, 0, &["演练", PHRASE, "RTX 4090"]);
    }
    assert_eq!(read_file(directory.path()), OLD);
    assert!(!directory.path().join("ran").exists());
}

#[test]
fn wrong_confirmation_is_a_usage_error_and_sends_no_request() {
    let ((server, received_keys), directory) = (start_key_recorder(), create_directory(OLD));
    let output = refresh(directory.path(), &["--host", &server.url, "--confirm", "刷新", "--after", "touch ran"]);
    assert_output(&output, 2, &["确认短语有误", PHRASE]);
    assert!(received_keys.lock().unwrap().is_empty() && !directory.path().join("ran").exists());
    assert_eq!(read_file(directory.path()), OLD);
}

/// A server that requires a key, and the `Authorization` header of each request to it.
fn start_key_recorder() -> (Site, Arc<Mutex<Vec<String>>>) {
    let received_keys = Arc::<Mutex<Vec<String>>>::default();
    let recorded = received_keys.clone();
    let server = Site::start(Router::new().fallback(async move |request: Request| {
        let key = request.headers().get("authorization").map_or("", |key| key.to_str().unwrap());
        recorded.lock().unwrap().push(key.to_owned());
        match request.uri().path() {
            "/v1/models" if key.is_empty() => StatusCode::UNAUTHORIZED.into_response(),
            _ => Json(ready_health()).into_response(),
        }
    }));
    (server, received_keys)
}

#[test]
fn dry_run_sends_stored_key_only_to_stored_address() {
    let ((server, received_keys), directory) = (start_key_recorder(), create_directory(OLD));
    let take_keys = || std::mem::take(&mut *received_keys.lock().unwrap());
    assert_output(&refresh(directory.path(), &["--host", &server.url]), 0, &["演练", "密钥：未验证"]);
    assert_eq!(take_keys(), ["", ""]);
    assert_eq!(run_workflow(directory.path(), [&server.url, "", "http", ""]).0, Some(0));
    assert_eq!(take_keys(), ["", ""]);

    assert_output(&refresh(directory.path(), &["--host", &server.url, "--confirm", PHRASE]), 0, &["已刷新"]);
    assert_output(&refresh(directory.path(), &["--host", &server.url]), 0, &["演练", "RTX 4090"]);
    assert_eq!(take_keys(), ["Bearer old-key"; 4]);
}

#[test]
fn accepts_server_without_health_and_keeps_key_through_symlink() {
    let (server, directory) = (MockUpstream::with_text("/models/coder", "hi"), create_directory(OLD));
    std::os::unix::fs::symlink(FILE, directory.path().join("link")).unwrap();
    let output = refresh(directory.path(), &["--host", &server.url, "--confirm", PHRASE, "--file", "link", "--json"]);
    assert_output(&output, 0, &["显卡：未知"]);
    assert_eq!(serde_json::from_slice::<Value>(&output.stdout).unwrap()["written"], true);
    let file = read_json(directory.path());
    assert_eq!((&file["active_model"], &file["bearer"]), (&json!("/models/coder"), &json!("old-key")));
}

#[test]
fn https_key_is_not_sent_over_http() {
    let (server, directory) = (
        start_with_health(ready_health),
        create_directory(&OLD.replace("\"port\"", "\"scheme\": \"https\", \"port\"")),
    );
    assert_output(&refresh(directory.path(), &["--host", &format!("【{}】", server.url)]), 1, &["kept for HTTPS"]);
    assert_output(&refresh(directory.path(), &["--host", &server.url, "--key-env", "NEW_KEY"]), 0, &["演练"]);
}

#[test]
fn failure_prints_summary_and_keeps_old_file() {
    // As on a real server, health is unauthenticated, so only the model list detects a wrong key.
    let server = Site::start(Router::new().fallback(async |request: Request| match request.uri().path() {
        "/v1/health" => Json(ready_health()).into_response(),
        _ => StatusCode::UNAUTHORIZED.into_response(),
    }));
    let directory = create_directory(OLD);
    for (args, parts) in [
        (&["--host", &server.url][..], ["密钥有误", "HTTP 401"]),
        (&["--host", &server.url, "--key-env", "NO_SUCH_VARIABLE"], ["密钥有误", "not set"]),
        (&["--host", "127.0.0.1", "--port", "八千"], ["地址无法识别", "八千"]),
        (&["--host", &server.url, "--file", "nowhere/e.json"], ["端点文件无法读写", "does not exist"]),
    ] {
        let output = refresh(directory.path(), &[args, &["--confirm", PHRASE, "--after", "touch ran"]].concat());
        assert_output(&output, 1, &parts);
    }
    assert_eq!(read_file(directory.path()), OLD);
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);

    let broken = create_directory(r#"{"备注": "留着","#);
    assert_output(&refresh(broken.path(), &["--host", &server.url, "--confirm", PHRASE]), 1, &["not JSON"]);
    assert_eq!(read_file(broken.path()), r#"{"备注": "留着","#);
}

#[test]
fn after_command_failure_reports_updated_file() {
    let (server, directory) = (start_with_health(ready_health), create_directory(""));
    let output = refresh(directory.path(), &["--host", &server.url, "--confirm", PHRASE, "--after", "exit 7"]);
    assert_output(&output, 1, &["已刷新", "后续命令：失败"]);
    assert_eq!(read_json(directory.path())["endpoint_url"], server.url);
}

#[test]
fn readiness_check_makes_three_attempts() {
    static REQUEST_COUNT: AtomicU32 = AtomicU32::new(0);
    let server = start_with_health(|| match REQUEST_COUNT.fetch_add(1, Ordering::SeqCst) {
        0..5 => json!({"status": "loading", "ready": false}),
        _ => ready_health(),
    });
    let directory = create_directory(OLD);
    let run = || block_on(endpoint::refresh(&server.url.parse().unwrap(), &create_options(directory.path())));
    assert!(matches!(run(), Err(EndpointError::NotReady(reason)) if reason.contains("loading")));
    assert_eq!((REQUEST_COUNT.load(Ordering::SeqCst), read_file(directory.path()).as_str()), (3, OLD));
    assert!(run().unwrap().written);
}

#[test]
fn rejects_unresponsive_port_and_html_page() {
    let (idle_listener, directory) = (std::net::TcpListener::bind("127.0.0.1:0").unwrap(), create_directory(OLD));
    let mut options = create_options(directory.path());
    let page = Site::start(Router::new().fallback(async || "<html>welcome</html>"));
    let result = block_on(endpoint::refresh(&page.url.parse().unwrap(), &options));
    assert!(matches!(result, Err(EndpointError::NotReady(reason)) if reason.contains("neither")));

    options.timeout = Duration::from_millis(50);
    let result =
        block_on(endpoint::refresh(&idle_listener.local_addr().unwrap().to_string().parse().unwrap(), &options));
    assert!(matches!(result, Err(EndpointError::Unreachable(reason)) if reason.contains("read timeout")));
    assert_eq!(read_file(directory.path()), OLD);
}

const WORKFLOW: &str = include_str!("../../examples/refresh-endpoint.yml");

/// Runs the first step as a GitHub runner would, and returns its exit status and step summary.
fn run_workflow(directory: &Path, [host, port, scheme, confirm]: [&str; 4]) -> (Option<i32>, String) {
    let (head, rest) = WORKFLOW.split_once("run: |\n").unwrap();
    let script = rest.split("\n\n").next().unwrap();
    assert!(!script.contains("${{"), "an expression would be interpolated into the script");
    let programs = Path::new(env!("CARGO_BIN_EXE_metainfer")).parent().unwrap();
    let mut bash = Command::new("bash");
    bash.args(["--noprofile", "--norc", "-eo", "pipefail", "-c", script]).current_dir(directory);
    bash.env("PATH", format!("{}:{}", programs.display(), std::env::var("PATH").unwrap()));
    for (name, expression) in head.lines().filter_map(|line| line.trim().strip_suffix(" }}")?.split_once(": ${{ ")) {
        let value = match expression {
            "inputs.host" => host,
            "inputs.port" => port,
            "inputs.scheme" => scheme,
            "inputs.confirm" => confirm,
            "vars.ENDPOINT_FILE" => FILE,
            "secrets.INFERENCE_API_KEY" => "new-key",
            _ => "",
        };
        bash.env(name, value);
    }
    let run = tempfile::tempdir().unwrap();
    let output = bash.env("RUNNER_TEMP", run.path()).env("GITHUB_STEP_SUMMARY", run.path().join("summary")).output();
    let summary = fs::read_to_string(run.path().join("summary")).unwrap();
    assert_eq!(fs::read_to_string(run.path().join("receipt.md")).unwrap(), summary);
    assert!(summary.lines().all(|line| line.starts_with("    ")), "{summary}");
    (output.unwrap().status.code(), summary)
}

#[test]
fn workflow_posts_summary_and_prevents_shell_injection() {
    let (server, directory) = (start_with_health(ready_health), create_directory(OLD));
    let (host, port) = server.url.strip_prefix("http://").unwrap().split_once(':').unwrap();
    for text in ["$(touch ran)", "`touch ran`", "\"; touch ran; \"", "'; touch ran #", "x\ntouch ran", "--after=>ran"] {
        for field in 0..4 {
            let mut form = [host, port, "http", PHRASE];
            form[field] = text;
            let (status, summary) = run_workflow(directory.path(), form);
            let (expected, word) = if field == 3 { (2, "确认短语有误") } else { (1, "地址无法识别") };
            assert!(status == Some(expected) && summary.contains(word), "{form:?}: {status:?} {summary}");
        }
    }
    assert_eq!(read_file(directory.path()), OLD);
    assert!(!directory.path().join("ran").exists());

    let (status, summary) = run_workflow(directory.path(), [host, port, "http", PHRASE]);
    assert!(status == Some(0) && summary.contains("已刷新") && summary.contains("RTX 4090"), "{summary}");
    assert_eq!(read_json(directory.path())["endpoint_url"], server.url);
}
