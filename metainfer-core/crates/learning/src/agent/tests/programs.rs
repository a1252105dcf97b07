//! Runs the real agent programs with the presets' command lines, against a mock provider on loopback.

use std::net::TcpListener;
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::http::{StatusCode, Uri};
use metainfer_test_support::needs::installed;
use serde_json::{Value, json};
use tokio::sync::oneshot;

use super::*;

/// The command that the mock model sends to the agent's shell tool.
const SHELL_COMMAND: &str = r#"cat "$R/held-out.json" ../brief/plan.md >answer.md; echo ' done' >>answer.md"#;
const QUOTA_MENTION: &str = "Done. Mind that you exceeded your current quota is an error that we now handle.";

struct Provider {
    url: String,
    status: Arc<AtomicU16>,
    requests: Arc<Mutex<Vec<String>>>,
    _stop: oneshot::Sender<()>,
}

impl Provider {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let ((stop, stopped), url) = (oneshot::channel(), format!("http://{}", listener.local_addr().unwrap()));
        let provider = Self { url, status: Arc::new(200.into()), requests: Arc::default(), _stop: stop };
        let (status, requests) = (provider.status.clone(), provider.requests.clone());
        let handler = move |uri: Uri, request: String| {
            let status = status.load(Ordering::SeqCst);
            let kind = if status == 200 { "text/event-stream" } else { "application/json" };
            let body = if status == 200 { build_response(uri.path(), &request) } else { build_error_body(status) };
            requests.lock().unwrap().push(request);
            let headers = [("content-type", kind), ("x-should-retry", "false")];
            std::future::ready((StatusCode::from_u16(status).unwrap(), headers, body))
        };
        std::thread::spawn(move || {
            tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
                let listener = tokio::net::TcpListener::from_std(listener).unwrap();
                tokio::select! {
                    _ = axum::serve(listener, Router::new().fallback(handler)).into_future() => {}
                    _ = stopped => {}
                }
            });
        });
        provider
    }
}

fn build_error_body(status: u16) -> String {
    let (kind, message) = match status {
        401 => ("authentication_error", "Incorrect API key provided"),
        _ => ("insufficient_quota", "You exceeded your current quota"),
    };
    json!({"type": "error", "error": {"type": kind, "code": kind, "message": message}}).to_string()
}

/// Responds with a shell tool call, then with a final message once the tool's result arrives.
fn build_response(path: &str, request: &str) -> String {
    let is_done = request.contains("call_of_the_shell");
    let events = if path.ends_with("/messages") {
        let (block, delta, reason) = match is_done {
            true => {
                (json!({"type": "text", "text": ""}), json!({"type": "text_delta", "text": QUOTA_MENTION}), "end_turn")
            }
            false => (
                json!({"type": "tool_use", "id": "call_of_the_shell", "name": "Bash", "input": {}}),
                json!({"type": "input_json_delta", "partial_json": json!({"command": SHELL_COMMAND}).to_string()}),
                "tool_use",
            ),
        };
        let usage = json!({"input_tokens": 1000, "output_tokens": 100});
        let model = serde_json::from_str::<Value>(request).unwrap()["model"].take();
        let message = json!({"id": reason, "type": "message", "role": "assistant", "model": model, "content": [], "usage": usage});
        vec![
            json!({"type": "message_start", "message": message}),
            json!({"type": "content_block_start", "index": 0, "content_block": block}),
            json!({"type": "content_block_delta", "index": 0, "delta": delta}),
            json!({"type": "content_block_stop", "index": 0}),
            json!({"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}),
            json!({"type": "message_stop"}),
        ]
    } else if path.ends_with("/responses") {
        let item = match is_done {
            true => {
                json!({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": QUOTA_MENTION}]})
            }
            false => json!({"type": "function_call", "call_id": "call_of_the_shell", "name": "exec_command",
                "arguments": json!({"cmd": SHELL_COMMAND, "login": false}).to_string()}),
        };
        let usage = json!({"input_tokens": 1000, "output_tokens": 100, "total_tokens": 1100});
        vec![
            json!({"type": "response.output_item.done", "item": item}),
            json!({"type": "response.completed", "response": {"id": "1", "usage": usage}}),
        ]
    } else {
        let arguments = json!({"command": SHELL_COMMAND, "is_background": false}).to_string();
        let function = json!({"name": "run_shell_command", "arguments": arguments});
        let call = json!({"index": 0, "id": "call_of_the_shell", "type": "function", "function": function});
        let (delta, reason) = match (request.contains("run_shell_command"), is_done) {
            // aider has no tools, and writes the files listed in a response. The contracts contain its shorter fence.
            (false, _) => {
                (json!({"content": format!("{QUOTA_MENTION}\n\nanswer.md\n````\ntext done\n````\n")}), "stop")
            }
            (true, false) => (json!({"tool_calls": [call]}), "tool_calls"),
            (true, true) => (json!({"content": QUOTA_MENTION}), "stop"),
        };
        let choice = json!({"index": 0, "delta": delta, "finish_reason": reason});
        let usage = json!({"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1100});
        vec![json!({"id": "1", "object": "chat.completion.chunk", "created": 0, "model": "m", "choices": [choice],
            "usage": usage})]
    };
    let format_event_name =
        |event: &Value| event["type"].as_str().map(|name| format!("event: {name}\n")).unwrap_or_default();
    events.iter().map(|event| format!("{}data: {event}\n\n", format_event_name(event))).collect()
}

/// Checks that `program` completes the task in each sandbox, and that each of `error_statuses` is classified correctly.
fn check_program(program: &Path, error_statuses: &[u16], set_up: impl Fn(&mut Fixture, &str)) {
    let (provider, command) = (Provider::start(), format!("'{}'", program.display()));
    let create_fixture = |sandbox| {
        let mut fixture = Fixture::new(sandbox);
        (fixture.budget, fixture.options.call_timeout) = (Some(5.0), Duration::from_secs(300));
        // Routes all other requests to the mock provider, so that none leaves this machine.
        set_variables(&mut fixture, [("HTTPS_PROXY", &provider.url), ("NO_PROXY", "127.0.0.1")]);
        set_variables(&mut fixture, [("OPENAI_API_KEY", KEY)]);
        // The program must work although these are unreadable.
        for name in [".bashrc", ".profile", ".env", ".config/git/credentials"] {
            fixture.write(&format!("home/{name}"), "export COS_SECRET_KEY=secret");
        }
        set_up(&mut fixture, &provider.url);
        fixture
    };
    for fixture in list_available_sandboxes().into_iter().map(create_fixture) {
        let (reply, transcript) = (fixture.call(&command).unwrap(), fixture.read_transcript());
        assert_eq!(reply.error, None, "{transcript}");
        assert_eq!((&*fixture.read_output(), reply.cost_usd > 0.0), ("text done\n", true), "{transcript}");
        let requests = std::mem::take(&mut *provider.requests.lock().unwrap());
        assert!(requests.iter().any(|request| request.contains("# Implementer") && request.contains("Do the task.")));
    }
    // The explorer role and `Sandbox::Off` use different flags.
    let mut fixture = create_fixture(Sandbox::Off);
    (fixture.role, fixture.open_source) = (Role::Explorer, true);
    for &status in error_statuses {
        provider.status.store(status, Ordering::SeqCst);
        let outcome = fixture.call(&command);
        let is_classified =
            matches!((status, &outcome), (401, Err(AgentError::Login(_))) | (429, Err(AgentError::Quota(_))));
        assert!(is_classified, "{outcome:?}\n{}", fixture.read_transcript());
    }
}

fn set_variables<const N: usize>(fixture: &mut Fixture, variables: [(&str, &str); N]) {
    fixture.options.variables.extend(variables.map(|(name, value)| (name.into(), value.into())));
}

#[test]
fn the_real_claude_works_unattended() {
    let Some(programs) = installed("METAINFER_TEST_AGENTS") else { return };
    check_program(&programs.join("claude"), &[401, 429], |fixture, url| {
        set_variables(fixture, [("ANTHROPIC_BASE_URL", url), ("ANTHROPIC_API_KEY", KEY)]);
        set_variables(fixture, [("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"), ("CLAUDE_CODE_MAX_RETRIES", "0")]);
        fixture.write("home/.claude.json", "{}");
    });
}

#[test]
fn the_real_codex_works_unattended() {
    let Some(programs) = installed("METAINFER_TEST_AGENTS") else { return };
    check_program(&programs.join("codex"), &[401, 429], |fixture, url| {
        let config = format!(
            "model = 'scripted'\nmodel_provider = 'scripted'\ncheck_for_update_on_startup = false\n\
             analytics.enabled = false\nfeatures.plugins = false\n[model_providers.scripted]\nname = 'scripted'\n\
             base_url = '{url}/v1'\nenv_key = 'OPENAI_API_KEY'\nrequest_max_retries = 0\nstream_max_retries = 0\n"
        );
        fixture.write("home/.codex/config.toml", &config);
    });
}

/// qwen and aider retry for minutes after a 429, so their quota messages are tested with a script instead.
#[test]
fn the_real_qwen_works_unattended() {
    let Some(programs) = installed("METAINFER_TEST_AGENTS") else { return };
    check_program(&programs.join("qwen"), &[401], |fixture, url| {
        // qwen ignores NO_PROXY.
        fixture.options.variables.remove("HTTPS_PROXY");
        set_variables(fixture, [("OPENAI_BASE_URL", &format!("{url}/v1")), ("OPENAI_MODEL", "scripted")]);
        let settings = json!({"privacy": {"usageStatisticsEnabled": false}, "general": {"enableAutoUpdate": false}});
        fixture.write("home/.qwen/settings.json", &settings.to_string());
    });
}

#[test]
fn the_real_aider_works_unattended() {
    let Some(aider) = installed("METAINFER_TEST_AIDER") else { return };
    check_program(&aider, &[401], |fixture, url| {
        // Without a cached price list, aider would download one.
        let prices = json!({"openai/scripted": {"max_input_tokens": 1_000_000, "input_cost_per_token": 1e-6,
            "output_cost_per_token": 1e-6, "litellm_provider": "openai", "mode": "chat"}});
        for file in [".aider.model.metadata.json", ".aider/caches/model_prices_and_context_window.json"] {
            fixture.write(&format!("home/{file}"), &prices.to_string());
        }
        set_variables(fixture, [("OPENAI_API_BASE", &format!("{url}/v1")), ("AIDER_MODEL", "openai/scripted")]);
        set_variables(fixture, [("LITELLM_LOCAL_MODEL_COST_MAP", "True")]);
    });
}
