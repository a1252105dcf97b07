//! Loading and unloading local models, and load failures. Each model is a child process that locks the file `gpu`, so a
//! second concurrent one fails, as if out of GPU memory.

use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;

use serde_json::json;

use crate::blocking_upstream::{BlockingUpstream, OpenStream, chat_request, get_metric, get_responder, switch_model};
use crate::http::{Client, wait_until};
use crate::program::write_program;
use crate::support::{CHAT, Gateway, SetOnDrop, metainfer};

/// `model NAME PORT` runs a second gateway in front of a mock upstream.
const MODEL_SCRIPT: &str = concat!(
    "echo $1 >> starts\nif [ -e $1.broken ]; then echo no such weights >&2; exit 1; fi\n",
    "exec flock --no-fork --nonblock ${LOCK:-gpu} '",
    env!("CARGO_BIN_EXE_metainfer"),
    "' serve --config $1.toml --port $2\n"
);

fn prepare(directory: &Path, models: &[(&str, &BlockingUpstream)]) {
    write_program(&directory.join("model"), MODEL_SCRIPT);
    for (name, model) in models {
        let config = format!("shutdown_grace_seconds = 0\n{}", model.table(name));
        std::fs::write(directory.join(format!("{name}.toml")), config).unwrap();
    }
}

fn child_config(name: &str) -> String {
    format!("[models.{name}]\ncommand = {}\n", json!(["sh", "model", name, "{port}"]))
}

/// A gateway with the children `a` and `b`, and `a` active.
fn start_pair(top: &str) -> (Gateway, BlockingUpstream, BlockingUpstream) {
    let (a, b) = (BlockingUpstream::start("a"), BlockingUpstream::start("b"));
    let config = format!("{top}\n{}{}", child_config("a"), child_config("b"));
    (Gateway::start_with(&config, |directory, _| prepare(directory, &[("a", &a), ("b", &b)])), a, b)
}

fn read_start_log(gateway: &Gateway) -> String {
    std::fs::read_to_string(gateway.directory.path().join("starts")).unwrap().replace('\n', "")
}

fn wait_for_waiters(client: Client, model: &str, count: usize) {
    let series = format!("requests_waiting{{model=\"{model}\"}}");
    wait_until("requests wait", || get_metric(client, &series) == Some(count as f64));
}

#[test]
fn switch_drains_streams_and_queues_new_requests() {
    let (gateway, a, _b) = start_pair("");
    let client = gateway.client;
    let running = OpenStream::begin(client);
    thread::scope(|scope| {
        let switching = scope.spawn(|| switch_model(client, "b").json());
        wait_until("the switch has begun", || client.get("/v1/health").json()["status"] == "loading");
        let waiting = scope.spawn(|| get_responder(client, None));
        assert_eq!(
            (read_start_log(&gateway).as_str(), &client.get("/v1/current-model").json()["model"]),
            ("a", &json!("a"))
        );
        a.release();
        assert!(running.ends_with_done());
        assert_eq!(waiting.join().unwrap(), "b");
        assert_eq!(switching.join().unwrap()["model"], "b");
    });
    assert_eq!(client.get("/v1/current-model").json(), json!({"model": "b", "backend": "command"}));
}

#[test]
fn failed_load_restores_old_model_and_is_not_retried_per_request() {
    let (gateway, _a, _b) = start_pair("");
    let (client, broken) = (gateway.client, gateway.directory.path().join("b.broken"));
    std::fs::write(&broken, "").unwrap();
    switch_model(client, "b").assert_error(500, "switch_failed", "no such weights");
    let health = client.get("/v1/health").json();
    assert!(health["ready"] == true && health["model"]["name"] == "a" && health["model"]["ready"] == true, "{health}");
    client.post(CHAT, &chat_request(Some("b"))).assert_error(503, "unavailable", "no such weights");
    assert_eq!((get_responder(client, None).as_str(), read_start_log(&gateway).as_str()), ("a", "aba"));

    std::fs::remove_file(broken).unwrap();
    assert_eq!(switch_model(client, "b").json()["ok"], true);
}

#[test]
fn fallback_stays_loaded_until_switch() {
    let (a, b) = (BlockingUpstream::start("a"), BlockingUpstream::start("b"));
    let gateway =
        Gateway::start_with(&format!("{}fallback = 'b'\n{}", child_config("a"), child_config("b")), |directory, _| {
            prepare(directory, &[("a", &a), ("b", &b)]);
            std::fs::write(directory.join("a.broken"), "").unwrap();
        });
    assert_eq!([0; 2].map(|_| get_responder(gateway.client, None)), ["b"; 2]);
    // Only the first request asked for `a`.
    assert_eq!((get_metric(gateway.client, "failovers_total"), read_start_log(&gateway).as_str()), (Some(1.0), "ab"));
    std::fs::remove_file(gateway.directory.path().join("a.broken")).unwrap();
    switch_model(gateway.client, "a").json();
    assert_eq!(get_responder(gateway.client, None), "a");
}

#[test]
fn waiting_requests_share_one_load_without_changing_active_model() {
    let (gateway, a, _b) = start_pair("");
    let client = gateway.client;
    let running = OpenStream::begin(client);
    thread::scope(|scope| {
        for (model, count) in [("b", 1), ("a", 1), ("b", 2), ("a", 2), ("b", 3)] {
            scope.spawn(move || assert_eq!(get_responder(client, Some(model)), model));
            wait_for_waiters(client, model, count);
        }
        a.release();
    });
    assert!(running.ends_with_done());
    assert_eq!(read_start_log(&gateway), "aba");
    assert_eq!((get_responder(client, Some("b")), get_responder(client, None)), ("b".into(), "a".into()));
}

#[test]
fn exclusive_models_alternate_under_load() {
    let (gateway, _a, _b) = start_pair("");
    let (client, is_done, response_counts) = (gateway.client, &AtomicBool::new(false), &[0; 6].map(AtomicUsize::new));
    thread::scope(|scope| {
        for (count, model) in response_counts.iter().zip(["a", "a", "a", "b", "b", "b"]) {
            scope.spawn(move || {
                while !is_done.load(SeqCst) {
                    assert_eq!(get_responder(client, Some(model)), model);
                    count.fetch_add(1, SeqCst);
                }
            });
        }
        let _guard = SetOnDrop(is_done);
        let all_served = || response_counts.iter().all(|count| count.load(SeqCst) >= 2);
        wait_until("each has had its turns", || all_served() && read_start_log(&gateway).starts_with("ababa"));
    });
}

#[test]
fn drain_timeout_fails_switch_and_keeps_stream() {
    let (gateway, a, _b) = start_pair("drain_timeout_seconds = 0.2");
    let running = OpenStream::begin(gateway.client);
    switch_model(gateway.client, "b").assert_error(500, "switch_failed", "needs the memory of `a`");
    assert_eq!((get_responder(gateway.client, None).as_str(), read_start_log(&gateway).as_str()), ("a", "a"));
    a.release();
    assert!(running.ends_with_done());
}

#[test]
fn non_exclusive_switch_is_immediate_and_unloads_after_last_stream() {
    let (a, b) = (BlockingUpstream::start("a"), BlockingUpstream::start("b"));
    let second_gpu_command = json!(["env", "LOCK=gpu2", "sh", "model", "b", "{port}"]);
    let config = format!(
        "{}exclusive = false\n[models.b]\ncommand = {second_gpu_command}\nexclusive = false",
        child_config("a")
    );
    let gateway = Gateway::start_with(&config, |directory, _| prepare(directory, &[("a", &a), ("b", &b)]));
    let client = gateway.client;
    let running = OpenStream::begin(client);
    assert_eq!(switch_model(client, "b").json()["ok"], true);
    assert_eq!(
        (get_responder(client, None).as_str(), get_metric(client, "model_ready{model=\"a\"}")),
        ("b", Some(1.0))
    );
    a.release();
    assert!(running.ends_with_done());
    let memory = std::fs::File::open(gateway.directory.path().join("gpu")).unwrap();
    wait_until("its memory is free", || memory.try_lock().is_ok());
}

#[test]
fn default_model_failure_is_fatal_without_fallback() {
    let (fallback, table) =
        (BlockingUpstream::start("backup"), "[models.a]\ncommand = [\"sh\", \"-c\", \"echo no GPU; exit 1\"]\n");
    let gateway = Gateway::start(&format!("{table}fallback = \"backup\"\n{}", fallback.table("backup")));
    assert_eq!(get_responder(gateway.client, None), "backup");

    std::fs::write(gateway.directory.path().join("alone.toml"), table).unwrap();
    let output =
        metainfer(gateway.directory.path()).args(["serve", "--config", "alone.toml", "--port", "0"]).output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(1) && log.contains("`a` did not start") && log.contains("no GPU"), "{log}");
}

#[test]
fn starts_vllm_from_path_for_unsupported_model() {
    let a = BlockingUpstream::start("a");
    let config = "[models.a]\npath = \"weights\"\nengine = \"vllm\"\nvllm_args = [\"--seed\", \"1\"]";
    let gateway = Gateway::start_with(config, |directory, command| {
        prepare(directory, &[("a", &a)]);
        std::fs::create_dir(directory.join("weights")).unwrap();
        write_program(&directory.join("vllm"), "echo \"$@\" > words\nexec sh model a $6\n");
        command.env("PATH", format!("{}:{}", directory.display(), std::env::var("PATH").unwrap()));
    });
    assert_eq!(get_responder(gateway.client, None), "a");
    assert_eq!(gateway.client.get("/v1/current-model").json()["backend"], "vllm");
    let args = std::fs::read_to_string(gateway.directory.path().join("words")).unwrap();
    assert!(args.contains("/weights --host 127.0.0.1 --port ") && args.ends_with(" --seed 1\n"), "{args}");
}
