//! Model switching between models that run on the built-in engine.

use std::process::Stdio;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use metainfer_core::race::{Claim, Race, RaceKind, Target};
use metainfer_core::server::{self, Body};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

fn serve(config: &str, flags: &[&str]) -> (Process, Client, TempDir) {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("config.toml");
    write_file(&path, config);
    let mut command = metainfer_in(directory.path(), &[&"serve", &"--config", &path]);
    command.args(["--threads", "1", "--device", "cpu"]);
    let (process, client) = Process::serve(command.args(flags).stderr(Stdio::null()));
    (process, client, directory)
}

fn model_config(name: &str) -> String {
    format!("[models.{name}]\npath = {:?}\nprecision = \"f32\"\n", fixture(name))
}

fn greedy_body(fields: Value) -> Value {
    let defaults = json!({
        "prompt": "Hi", "max_tokens": 12, "temperature": 0, "ignore_eos": true, "logprobs": 0,
        "return_tokens_as_token_ids": true,
    });
    merge_json(defaults, fields)
}

fn collect_tokens(chunks: &[Value]) -> Vec<Value> {
    chunks.iter().flat_map(|chunk| chunk["choices"][0]["logprobs"]["tokens"].as_array().unwrap().clone()).collect()
}

fn switch(client: Client, name: &str) -> HttpResponse {
    client.post("/v1/switch-model", &json!({"name": name}))
}

#[test]
fn streams_survive_exclusive_and_non_exclusive_switches() {
    for exclusive in [false, true] {
        let (_process, client, _directory) =
            serve(&format!("{}{}exclusive = {exclusive}", model_config("llama"), model_config("qwen2")), &[]);
        let expected = ["qwen2", "llama"]
            .map(|name| collect_tokens(&[client.post(COMPLETIONS, &greedy_body(json!({"model": name}))).json()]));
        assert_ne!(expected[0], expected[1]);
        let loaded = client.get("/metrics").body.contains("metainfer_model_ready{model=\"qwen2\"} 1");
        assert_eq!(loaded, !exclusive);

        let is_done = AtomicBool::new(false);
        let switches = thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    while !is_done.load(SeqCst) {
                        let chunks = client.post(COMPLETIONS, &greedy_body(json!({"stream": true}))).events();
                        assert_eq!(collect_tokens(&chunks), expected[usize::from(chunks[0]["model"] == "llama")]);
                    }
                });
            }
            let switches =
                ["qwen2", "llama"].repeat(5).into_iter().map(|name| switch(client, name)).collect::<Vec<_>>();
            is_done.store(true, SeqCst);
            switches
        });
        assert!(switches.iter().all(|switched| switched.json()["noop"] == false));
    }
}

#[test]
fn switch_to_corrupt_model_fails_and_unloads_nothing() {
    let truncated = copy_tiny_with_bytes("model.safetensors", |bytes| bytes.truncate(bytes.len() / 2));
    let (llama, path) = (model_config("llama"), truncated.path());
    let config = format!("{llama}max_seq = 64\nmax_batch = 3\n[models.truncated]\npath = {path:?}\nexclusive = true");
    let (_process, client, _directory) = serve(&config, &["--max-seq", "128"]);
    switch(client, "truncated").assert_error(500, "switch_failed", "model.safetensors");
    assert_eq!(client.post(COMPLETIONS, &greedy_body(json!({}))).json()["model"], "llama");
    assert!(client.get("/metrics").body.contains("metainfer_loads_total{model=\"llama\",outcome=\"ok\"} 1\n"));
    let tier = json!({"size_tier": "small", "quantization": "fp32", "max_batch": 3, "max_seq": 128});
    assert_eq!(client.get("/v1/health").json()["tier"], tier);
}

#[test]
fn unsupported_model_unloads_nothing_and_is_served_once_learned_elsewhere() {
    let (fleet, wombat) = (Fleet::new(), create_unsupported_model());
    let ours = fleet.join("ours");
    let config = format!("{}[models.wombat]\npath = {:?}", model_config("llama"), wombat.path());
    let (_process, client, _directory) = serve(&config, &["--workspace", ours.folder().to_str().unwrap()]);
    switch(client, "wombat").assert_error(500, "switch_failed", "metainfer learn");

    let theirs = fleet.join("theirs");
    let mut claim = Claim::new("claim");
    claim.recipe = Some(rename_model_type(LLAMA_RECIPE));
    Race::new(&theirs, &Target::of_model(wombat.path(), "wombat", RaceKind::Recipe).unwrap()).claim(&claim).unwrap();
    assert_eq!(switch(client, "wombat").json()["ok"], true);
    assert_eq!(client.post(COMPLETIONS, &greedy_body(json!({}))).json()["model"], "wombat");
    assert!(client.get("/metrics").body.contains("metainfer_loads_total{model=\"llama\",outcome=\"ok\"} 1\n"));
}

#[test]
fn child_start_failure_falls_back_to_built_in_engine_with_notice() {
    let [llama, qwen2] = ["llama", "qwen2"].map(model_config);
    let config = format!("{llama}command = [\"no-such-server\", \"{{path}}\"]\n{qwen2}engine = \"vllm\"");
    let (_process, client, _directory) = serve(&config, &[]);
    assert!(client.get("/v1/health").json()["notice"].as_str().unwrap().contains("no-such-server"));
    assert_eq!(client.get("/v1/current-model").json(), json!({"model": "llama", "backend": "metainfer"}));
    assert_eq!(client.post(COMPLETIONS, &greedy_body(json!({}))).json()["usage"]["completion_tokens"], 12);
    assert!(switch(client, "qwen2").json()["message"].as_str().unwrap().contains("built-in engine, since vLLM"));
}

#[test]
fn respond_uses_each_api_format_for_responses_and_errors() {
    let (engine, runtime) = (load_model(TINY_MODEL), tokio::runtime::Builder::new_current_thread().build().unwrap());
    let post = |path, body: Value| {
        let response = runtime.block_on(server::respond(&engine, path, body.to_string().as_bytes()));
        let Body::Json(text) = response.body else { panic!("no stream was asked for") };
        (response.status, serde_json::from_str::<Value>(&text).unwrap())
    };
    let messages = json!([{"role": "user", "content": "Hi"}]);
    let (status, reply) = post("/v1/messages?beta=true", json!({"messages": messages, "max_tokens": 3}));
    assert_eq!((status, &reply["type"]), (200, &json!("message")), "{reply}");
    let (status, reply) = post(RESPONSES, json!({"input": "Hi", "max_output_tokens": 3}));
    assert_eq!((status, &reply["object"]), (200, &json!("response")), "{reply}");
    // `max_tokens` is an upper bound here, and may exceed the context length.
    let stops: Vec<_> = ('0'..='9').chain('a'..='z').chain('A'..='Z').collect();
    let body = json!({"messages": messages, "max_tokens": 100_000, "temperature": 0, "stop_sequences": stops});
    let (_, reply) = post(MESSAGES, body);
    assert!(reply["stop_reason"] == "stop_sequence" && reply["stop_sequence"].is_string(), "{reply}");
    let (status, reply) = post(CHAT, json!({"messages": messages, "n": 128, "logprobs": true, "top_logprobs": 20}));
    assert_eq!((status, &reply["error"]["param"]), (400, &json!("logprobs")), "{reply}");
    let (status, reply) = post(MESSAGES, json!({"messages": [], "max_tokens": 3}));
    assert_eq!((status, &reply["type"]), (400, &json!("error")), "{reply}");
}
