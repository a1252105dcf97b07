//! System prompt policy, default stop strings and the output token limit, as the upstream receives them.

use serde_json::{Value, json};

use crate::scripts::{context_length_error, start_weather_model};
use crate::support::{CHAT, Gateway, MockUpstream, format_table, metainfer, text_response};

fn messages(pairs: &[(&str, &str)]) -> Value {
    pairs.iter().map(|(role, content)| json!({"role": role, "content": content})).collect()
}

#[test]
fn system_policy_applies_to_every_chat_route() {
    let upstream = start_weather_model();
    let late = |role| json!({"role": role, "content": [{"type": "text", "text": "late"}]});
    let (user, first) = (json!({"role": "user", "content": "hi"}), json!({"role": "system", "content": "own"}));
    let requests = [
        (CHAT, json!({"messages": [first, user, late("developer")]})),
        ("/v1/responses", json!({"instructions": "own", "input": [user, late("developer")]})),
        ("/v1/messages", json!({"system": "own", "messages": [user, late("system")]})),
    ];
    let pair = |system, user| messages(&[("system", system), ("user", user)]);
    for (policy, on_chat, on_other_routes) in [
        ("keep", json!([first, user, late("system")]), pair("own", "hi\n\nlate")),
        ("strip", pair("", "hi"), pair("", "hi")),
        ("replace", pair("ours", "hi"), pair("ours", "hi")),
        ("prepend", pair("ours\n\nown\n\nlate", "hi"), pair("ours\n\nown", "hi\n\nlate")),
    ] {
        let gateway = Gateway::start_proxy(&upstream.url, &format!("system = '{policy}'\nsystem_prompt = 'ours'"));
        for (route, request) in &requests {
            gateway.client.post(route, request).json();
            let expected = if *route == CHAT { &on_chat } else { &on_other_routes };
            assert_eq!(&upstream.get_last_body()["messages"], expected, "{policy} on {route}");
        }
    }
}

#[test]
fn per_model_policy_applies_to_any_role_spelling() {
    let upstream = start_weather_model();
    let config = format!(
        "default_model = 'plain'\n[models.plain]\nurl = '{0}'\n[models.persona]\nurl = '{0}'\nsystem = 'strip'\n",
        upstream.url
    );
    let gateway = Gateway::start(&config);
    let sent = messages(&[(" System", "own"), ("user", "hi")]);
    for (model, expected) in [("plain", sent.clone()), ("persona", messages(&[("system", ""), ("user", "hi")]))] {
        gateway.client.post(CHAT, &json!({"model": model, "messages": sent})).json();
        assert_eq!(upstream.get_last_body()["messages"], expected);
    }
    let scalar = json!({"messages": [0]});
    gateway.client.post(CHAT, &scalar).assert_error(400, "invalid_value", "`messages[0]` must be an object");
    let nothing_left = json!({"model": "persona", "messages": messages(&[("system", "own")])});
    gateway.client.post(CHAT, &nothing_left).assert_error(400, "invalid_value", "the system policy is `strip`");
}

#[test]
fn merges_default_stops_and_warns_on_bare_word() {
    let upstream = MockUpstream::with_text("qwen", "ok");
    let gateway = Gateway::start_proxy(&upstream.url, r#"stop = ["\nUser:", "user"]"#);
    let hi = messages(&[("user", "hi")]);
    for (route, request, expected) in [
        (CHAT, json!({"messages": hi, "stop": null}), json!(["\nUser:", "user"])),
        (CHAT, json!({"messages": hi, "stop": ["user", "", "END"]}), json!(["END", "\nUser:", "user"])),
        ("/v1/completions", json!({"prompt": "hi", "stop": "END"}), json!(["END", "\nUser:", "user"])),
        ("/v1/messages", json!({"messages": hi, "stop_sequences": ["END"]}), json!(["END", "\nUser:", "user"])),
        ("/v1/responses", json!({"input": "hi"}), json!(["\nUser:", "user"])),
    ] {
        gateway.client.post(route, &request).json();
        assert_eq!(upstream.get_last_body()["stop"], expected, "{request}");
    }
    gateway.client.post(CHAT, &json!({"messages": hi, "stop": 7})).assert_error(400, "invalid_value", "`stop`");
    let log = gateway.log();
    assert!(log.contains(r#"the stop "user" is a bare word"#) && log.matches("bare word").count() == 1, "{log}");
}

#[test]
fn output_limit_applies_to_every_max_tokens_alias() {
    let upstream = MockUpstream::with_text("qwen", "ok");
    let gateway = Gateway::start_proxy(&upstream.url, "max_output_tokens = 100");
    let hi = messages(&[("user", "hi")]);
    for (route, request, expected) in [
        (CHAT, json!({"messages": hi}), 100),
        (CHAT, json!({"messages": hi, "max_tokens": 5}), 5),
        (CHAT, json!({"messages": hi, "max_tokens": 5, "max_completion_tokens": 500}), 100),
        (CHAT, json!({"messages": hi, "n_predict": -1}), 100),
        ("/v1/completions", json!({"prompt": "hi"}), 16),
        ("/v1/completions", json!({"prompt": "hi", "max_tokens": 500}), 100),
        ("/v1/messages", json!({"messages": hi, "max_tokens": 32000}), 100),
        ("/v1/responses", json!({"input": "hi", "max_output_tokens": 500}), 100),
    ] {
        gateway.client.post(route, &request).json();
        let body = upstream.get_last_body();
        assert_eq!(body["max_tokens"], expected, "{request}");
        assert!(body.get("max_completion_tokens").or(body.get("n_predict")).is_none(), "{body}");
    }
    let negative = json!({"messages": hi, "max_tokens": -2});
    gateway.client.post(CHAT, &negative).assert_error(400, "invalid_value", "max_tokens");
}

#[test]
fn merges_leading_system_messages() {
    let upstream = MockUpstream::with_text("qwen", "ok");
    let sent = messages(&[("system", "one"), ("developer", "two"), ("user", "hi")]);
    Gateway::start_proxy(&upstream.url, "").client.post(CHAT, &json!({"messages": sent})).json();
    assert_eq!(upstream.requests()[0].body["messages"], messages(&[("system", "one\n\ntwo"), ("user", "hi")]));
}

#[test]
fn implicit_max_tokens_causes_no_context_length_error() {
    let upstream = MockUpstream::start("qwen", |received| match received.body["max_tokens"].as_u64() {
        Some(50..) => context_length_error(),
        _ => text_response(received, "ok"),
    });
    let hi = messages(&[("user", "hi")]);
    let capped = Gateway::start_proxy(&upstream.url, "max_output_tokens = 100");
    capped.client.post(CHAT, &json!({"messages": hi})).json();
    let explicit = json!({"messages": hi, "max_tokens": 60});
    capped.client.post(CHAT, &explicit).assert_error(400, "context_length_exceeded", "");
    let open = Gateway::start_proxy(&upstream.url, "");
    open.client.post("/v1/messages", &json!({"messages": hi, "max_tokens": 32000})).json();
}

#[test]
fn invalid_policy_fails_at_startup() {
    let directory = tempfile::tempdir().unwrap();
    let upstream = MockUpstream::with_text("qwen", "ok");
    for (settings, cause) in [
        ("system = 'replace'", "`replace` needs a `system_prompt`"),
        ("system = 'drop'", "prepend"),
        ("stop = ['']", "a `stop` must have 1 to 1024 bytes"),
        ("max_output_tokens = 0", "must be more than 0"),
    ] {
        let config = format!("{settings}\n{}", format_table("mother", &upstream.url));
        std::fs::write(directory.path().join("bad.toml"), config).unwrap();
        let output =
            metainfer(directory.path()).args(["serve", "--config", "bad.toml", "--port", "0"]).output().unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && log.contains(cause), "{log}");
    }
}
