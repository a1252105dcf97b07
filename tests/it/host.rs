//! The host API that the bindings are built on. Their own tests cover each operation's conversions.

use std::task::Poll;

use metainfer_core::host::{self, Error, Event, Handle, Task};
use serde_json::{Value, json};

use crate::support::*;

fn next_event(task: &Task) -> Option<Event> {
    let Poll::Ready(event) = task.next_with_timeout(DEFAULT_TIMEOUT) else { panic!("the task hangs") };
    event
}

type TaskResult = Result<(Value, Option<Handle>), Error>;

/// Returns the remaining items and the result. `handle_role` replies to role calls.
fn drain(task: &Task, mut handle_role: impl FnMut(Value) -> Value) -> (Vec<Value>, TaskResult) {
    let mut items = Vec::new();
    let result = loop {
        match next_event(task).expect("a task ends with a result or an error") {
            Event::Item(item) => items.push(item),
            Event::RoleCall(role_call) => task.reply(Ok(handle_role(role_call))),
            Event::Done(value, handle) => break Ok((value, handle)),
            Event::Failed(error) => break Err(error),
        }
    };
    assert!(next_event(task).is_none());
    (items, result)
}

fn wait_for_result(task: &Task) -> TaskResult {
    drain(task, |role_call| panic!("unexpected role call {role_call}")).1
}

pub fn run_operation(operation: &str, handle: &Handle, arguments: Value) -> Result<Value, Error> {
    wait_for_result(&start(operation, handle, arguments)).map(|(value, _)| value)
}

fn start(operation: &str, handle: &Handle, arguments: Value) -> Task {
    host::start(operation, std::slice::from_ref(handle), arguments)
}

pub fn load_engine(options: Value) -> Result<Handle, Error> {
    let arguments =
        merge_json(json!({"model": TINY_MODEL, "device": "cpu", "threads": 1, "workspace": false}), options);
    wait_for_result(&host::start("engine.load", &[], arguments)).map(|(_, handle)| handle.unwrap())
}

fn respond(engine: &Handle, path: &str, body: Value) -> Vec<Value> {
    drain(&start("engine.respond", engine, json!({"path": path, "body": body})), |_| Value::Null).0
}

#[test]
fn request_options_reach_the_engine() {
    let engine = load_engine(json!({})).unwrap();
    let options = json!({
        "prompt": "abcdef", "allowed_token_ids": [70, 71], "logit_bias": {"70": 100}, "stop_token_ids": [70],
        "min_tokens": 2, "truncate_prompt_tokens": 3, "truncation_side": "right",
    });
    let completion = run_operation("engine.complete", &engine, options).unwrap();
    assert_eq!(collect_field(&completion["tokens"], "/id"), [71, 71, 70]);
    assert_eq!(completion["finish"]["reason"], "stop_token");
    assert_eq!(completion["finish"]["usage"]["prompt_tokens"], 3);
}

/// Starts a stream of 100,000 tokens and waits for its response head.
fn start_long_stream(engine: &Handle) -> Task {
    let body = json!({"prompt": "a", "n": 100, "max_tokens": 1000, "ignore_eos": true, "stream": true});
    let task = start("engine.respond", engine, json!({"path": "/v1/completions", "body": body}));
    assert!(matches!(next_event(&task), Some(Event::Item(head)) if head["status"] == 200));
    task
}

fn create_workspace(directory: &std::path::Path) -> Handle {
    let remote = directory.join("remote.git");
    wait_for_result(&host::start("knowledge.init", &[], json!({"remote": remote}))).unwrap();
    let arguments = json!({"remote": remote, "folder": directory.join("workspace"), "machine_id": "1"});
    wait_for_result(&host::start("workspace.join", &[], arguments)).unwrap().1.unwrap()
}

#[test]
fn stream_completion_and_openai_response_agree() {
    let engine = load_engine(json!({})).unwrap();
    let request = json!({"prompt": "Hello", "max_tokens": 12, "temperature": 0, "logit_bias": {"7": -100}});
    let completion = run_operation("engine.complete", &engine, request.clone()).unwrap();
    let (chunks, result) = drain(&start("engine.stream", &engine, request.clone()), |_| Value::Null);
    assert_eq!(result.unwrap().0, Value::Null);
    assert_eq!(chunks.iter().map(|chunk| chunk["text"].as_str().unwrap()).collect::<String>(), completion["text"]);
    assert_eq!(chunks.last().unwrap()["finish"], completion["finish"]);

    let [head] = &respond(&engine, "/v1/completions", request.clone())[..] else { panic!("a reply is one item") };
    let reply: Value = serde_json::from_str(head["body"].as_str().unwrap()).unwrap();
    assert_eq!(reply["choices"][0]["text"], completion["text"]);
    let events = respond(&engine, "/v1/completions", merge_json(request, json!({"stream": true})));
    assert_eq!(events[0]["headers"]["content-type"], "text/event-stream");
    assert_eq!(events.last().unwrap(), "data: [DONE]\n\n");
    assert_eq!(respond(&engine, "/v1/completions", json!("{"))[0]["status"], 400);
    assert_eq!(respond(&engine, "/v1/nothing", json!({}))[0]["status"], 404);
}

#[test]
fn invalid_option_error_names_the_option_not_the_cli_flag() {
    for (options, expected) in [
        (json!({"max_bach": 2}), "unknown option `max_bach`; expected one of `model`, `precision`"),
        (json!({"max_batch": "two"}), "invalid `max_batch`: expected a non-negative integer, not string \"two\""),
        (json!({"precision": "fp8"}), "invalid `precision`: expected auto"),
        (json!({"model": null}), "`model` is required"),
    ] {
        let error = load_engine(options).unwrap_err();
        assert!(error.message.contains(expected), "{error}");
        assert_eq!((error.kind, &*error.code, error.status), ("invalid_request", "invalid_argument", 400));
    }
    let error = run_operation("server.start", &load_engine(json!({})).unwrap(), json!({"host": "0.0.0.0", "port": 0}))
        .unwrap_err();
    assert!(error.code == "key_required" && !error.message.contains("--"), "{error}");
}

#[test]
fn panic_becomes_error() {
    assert_eq!(host::call("test.panic", &[], Value::Null).unwrap_err().code, "panic");
    assert_eq!(wait_for_result(&host::start("test.panic", &[], Value::Null)).unwrap_err().code, "panic");
}

#[test]
fn cancelling_or_dropping_task_frees_the_engine() {
    let engine = load_engine(json!({})).unwrap();
    let (cancelled, dropped) = (start_long_stream(&engine), start_long_stream(&engine));
    cancelled.cancel();
    drop(dropped);
    assert!(matches!(next_event(&cancelled), Some(Event::Failed(error)) if error.code == "cancelled"));
    let stats = || host::call("engine.stats", std::slice::from_ref(&engine), Value::Null).unwrap();
    assert_eq!(stats()["queued"], 0);
    wait_until("the engine is idle", || stats()["running"] == 0);
}

#[test]
fn closing_engine_stops_its_streams_and_servers() {
    let engine = load_engine(json!({})).unwrap();
    let (address, server) = wait_for_result(&start("server.start", &engine, json!({"port": 0}))).unwrap();
    assert!(ureq::get(format!("{}/v1/health", address["url"].as_str().unwrap())).call().is_ok());
    let waiting = start("server.wait", &server.unwrap(), Value::Null);
    let stream = start_long_stream(&engine);

    let closing = start("close", &engine, Value::Null);
    assert_eq!(run_operation("engine.tokenize", &engine, json!({"text": "a"})).unwrap_err().code, "closed");
    wait_for_result(&closing).unwrap();
    wait_for_result(&waiting).unwrap();
    let (events, _) = drain(&stream, |_| Value::Null);
    assert!(events.last().unwrap().as_str().unwrap().contains("the engine was closed"));
    assert_eq!(respond(&engine, "/v1/health", Value::Null)[0]["status"], 503);
    run_operation("close", &engine, Value::Null).unwrap();
}

#[test]
fn host_handles_role_calls_and_can_cancel_during_one() {
    let directory = tempfile::tempdir().unwrap();
    let workspace = create_workspace(directory.path());
    let arguments = json!({"model": TINY_MODEL, "kind": "server", "roles": ["implement"], "caps": {"rounds": 1}});
    let start_until_role_call = || {
        let task = start("learn", &workspace, arguments.clone());
        while !matches!(next_event(&task).expect("a role is asked before the end"), Event::RoleCall(_)) {}
        task
    };

    let task = start_until_role_call();
    assert!(task.is_reply_awaited());
    task.cancel();
    assert!(!task.is_reply_awaited());
    assert_eq!(wait_for_result(&task).unwrap_err().code, "cancelled");

    let task = start_until_role_call();
    task.reply(Ok(json!({"recipy": ""})));
    assert_eq!(wait_for_result(&task).unwrap_err().code, "role_failed");

    let (items, result) = drain(&start("learn", &workspace, arguments.clone()), |role_call| {
        assert_eq!((&role_call["role"], &role_call["brief"]["machine"]), (&json!("implement"), &json!("1")));
        json!({"cause": "no idea", "spend": 0.5})
    });
    assert_eq!(result.unwrap().0["outcome"], "gave_up");
    assert!(items.iter().any(|item| item["event"] == "decided" && item["text"].is_string()));
    assert_eq!(run_operation("workspace.status", &workspace, Value::Null).unwrap()["learning"]["spend"], 0.5);
}

#[test]
fn learn_state_round_trips_through_json() {
    let mut state = host::call("learn.state", &[], json!({"target_model": "m"})).unwrap();
    let mut event = json!({"type": "start"});
    for _ in 0..20 {
        let stepped = host::call("learn.step", &[], json!({"state": state, "event": event})).unwrap();
        state = stepped["state"].clone();
        event = match stepped["actions"].as_array().unwrap().last().and_then(|action| action["type"].as_str()) {
            Some("pull") => json!({"type": "open", "knowledge": "a commit"}),
            Some("attempt") => json!({"type": "passed", "seconds": 1}),
            Some("claim") => json!({"type": "won", "machine": "1"}),
            Some("finish") => json!({"type": "finished"}),
            _ => break,
        };
    }
    assert_eq!(state["outcome"], "won");
}
