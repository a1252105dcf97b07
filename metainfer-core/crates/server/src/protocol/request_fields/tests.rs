use std::fmt::Write;

use serde_json::{Value, json};

use super::table::{ALL_ROUTES, ALL_SERVERS, LLAMA_CPP, SGLANG, VLLM};
use super::*;
use crate::protocol::INFERENCE_ROUTES;
use crate::protocol::body::RequestBody;
use crate::protocol::fields::parse;

/// In the order of `INFERENCE_ROUTES`.
const ROUTES: [(u8, &str); 4] =
    [(CHAT, "chat"), (COMPLETIONS, "completions"), (RESPONSES, "responses"), (MESSAGES, "messages")];
const SERVERS: [(u8, &str); 3] = [(VLLM, "vLLM"), (SGLANG, "SGLang"), (LLAMA_CPP, "llama.cpp")];
const TABLES_HEADING: &str = "## Honored\n";

fn format_bits(bits: u8, all_bits: u8, names: &[(u8, &str)]) -> String {
    let selected: Vec<_> = names.iter().filter(|(bit, _)| bits & bit != 0).map(|&(_, name)| name).collect();
    match bits {
        0 => "none".to_owned(),
        _ if bits == all_bits => "all".to_owned(),
        _ => selected.join(", "),
    }
}

fn format_tables() -> String {
    let [mut honored, mut refused, mut ignored] = [
        "## Honored\n\n| Field | Routes | Meaning | Upstreams |\n|---|---|---|---|\n",
        "## Refused\n\n| Field | Routes | Asks for | Neutral values | Upstreams |\n|---|---|---|---|---|\n",
        "## Ignored\n\n| Field | Reason |\n|---|---|\n",
    ]
    .map(str::to_owned);
    for rule in RULES {
        let names = rule.list_names().map(|(name, _)| format!("`{name}`")).collect::<Vec<_>>().join(", ");
        let (routes, description) = (format_bits(rule.routes, ALL_ROUTES, &ROUTES), rule.description);
        let mut servers = rule.list_names().fold(0, |all, (_, servers)| all | servers);
        if rule.has_name("guided_json") || rule.has_name("enable_thinking") || rule.has_name("thinking.type") {
            // These are rewritten as `response_format` or `chat_template_kwargs`.
            servers = ALL_SERVERS;
        }
        let servers = format_bits(servers, ALL_SERVERS, &SERVERS);
        let neutral = if rule.neutral_values.is_empty() { String::new() } else { format!("`{}`", rule.neutral_values) };
        match rule.handling {
            Handling::Refused => writeln!(refused, "| {names} | {routes} | {description} | {neutral} | {servers} |"),
            Handling::Ignored => writeln!(ignored, "| {names} | {description} |"),
            _ => writeln!(honored, "| {names} | {routes} | {description} | {servers} |"),
        }
        .unwrap();
    }
    [honored, refused, ignored].join("\n")
}

#[test]
fn documented_tables_match_rules() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../docs/reference/request-fields.md");
    let document = std::fs::read_to_string(path).unwrap();
    let expected = document.split(TABLES_HEADING).next().unwrap().to_owned() + &format_tables();
    if std::env::var_os("METAINFER_UPDATE_DOCS").is_some() {
        return std::fs::write(path, expected).unwrap();
    }
    assert!(
        document == expected,
        "docs/reference/request-fields.md is stale; run this test with METAINFER_UPDATE_DOCS=1"
    );
}

#[test]
fn each_name_has_one_rule_for_a_route_and_valid_neutral_values() {
    for rule in RULES {
        assert!(serde_json::from_str::<Value>(&format!("[{}]", rule.neutral_values)).is_ok(), "{rule:?}");
        for (name, _) in rule.list_names() {
            let rules = RULES.iter().filter(|other| other.has_name(name) && other.routes & rule.routes != 0);
            assert_eq!(rules.count(), 1, "{name}");
        }
    }
}

fn create_body(name: &str, value: Value) -> Vec<u8> {
    let mut body = json!({"input": "Hi", "messages": [{"role": "user", "content": "Hi"}]});
    set_nested(&mut body, name, value);
    body.to_string().into()
}

#[test]
#[cfg(feature = "engine")]
fn rejects_refused_field_on_every_route_unless_neutral() {
    for rule in RULES.iter().filter(|rule| rule.handling == Handling::Refused) {
        for ((name, _), (index, (path, route))) in
            rule.list_names().flat_map(|name| std::iter::repeat(name).zip(INFERENCE_ROUTES.into_iter().enumerate()))
        {
            // `prompt` and `echo` mean something else on other routes.
            if rule.routes & ROUTES[index].0 == 0 && ["prompt", "echo"].contains(&name) {
                continue;
            }
            let check = |value: Value| {
                let (request, _) = route.parse_request(&create_body(name, value), String::new())?;
                check_built_in(&Field::root(&request.body.extra), request.endpoint)
            };
            let error = check(json!(7)).expect_err(name);
            assert_eq!((error.status, error.code), (400, "unsupported_parameter"), "{name} on {path}");
            assert_eq!(error.param.as_deref(), Some(name), "{path}");
            let neutral: Vec<Value> = serde_json::from_str(&format!("[{}]", rule.neutral_values)).unwrap();
            for value in neutral.into_iter().chain([Value::Null]) {
                assert_eq!(check(value), Ok(()), "{name} on {path}");
            }
        }
    }
}

#[test]
fn translation_keeps_or_rejects_every_honored_field() {
    for rule in RULES.iter().filter(|rule| rule.handling == Handling::Honored) {
        for (name, _) in rule.list_names() {
            let value = match name {
                _ if rule.has_name("reasoning_effort") => json!("low"),
                _ if rule.has_name("enable_thinking") => json!(true),
                "chat_template_kwargs" => json!({"key": 1}),
                _ => json!(7),
            };
            for (format, route) in [(ApiFormat::Responses, RESPONSES), (ApiFormat::Anthropic, MESSAGES)] {
                let translate = |value| {
                    format.parse_request(&create_body(name, value), String::new()).map(|(request, _)| request.body)
                };
                match translate(value.clone()) {
                    Ok(chat) => assert_ne!(chat, translate(Value::Null).unwrap(), "{name} on {format:?}"),
                    Err(error) => assert!(rule.routes & route == 0 && error.param.unwrap() == name, "{name}"),
                }
            }
        }
    }
}

#[test]
fn aliases_must_agree_unless_one_is_neutral() {
    let read_penalty = |body: Value| read_aliased(&Field::root(&body), "repetition_penalty", Field::number);
    assert_eq!(read_penalty(json!({"repeat_penalty": 1})), Ok(Some(1.0)));
    assert_eq!(read_penalty(json!({"repetition_penalty": 1.0, "repeat_penalty": 1.5})), Ok(Some(1.5)));
    assert_eq!(read_penalty(json!({"repetition_penalty": 1.5, "repeat_penalty": 1.5})), Ok(Some(1.5)));
    let error = read_penalty(json!({"repetition_penalty": 2, "repeat_penalty": 1.5})).unwrap_err();
    assert!(error.message.contains("`repeat_penalty` and `repetition_penalty`"), "{error:?}");
}

#[test]
fn renames_fields_for_each_upstream() {
    use ServerKind::{LlamaCpp, Sglang, Vllm};
    let create_chat = |fields: &Value| RequestBody::new(Endpoint::Chat, fields.clone());
    let schema = json!({"const": 7});
    let format = json!({"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}});
    for (server, fields, expected) in [
        (Vllm, json!({"guided_json": "{\"const\": 7}"}), json!({"structured_outputs": {"json": schema}})),
        (Sglang, json!({"structured_outputs": {"json": schema}}), json!({"response_format": format})),
        (LlamaCpp, json!({"guided_json": schema}), json!({"json_schema": schema})),
        (Sglang, json!({"guided_regex": "a+"}), json!({"regex": "a+"})),
        (LlamaCpp, json!({"ebnf": "root ::= x"}), json!({"grammar": "root ::= x"})),
        (Vllm, json!({"n_predict": 5, "repeat_penalty": 1}), json!({"max_tokens": 5, "repetition_penalty": 1})),
        (Vllm, json!({"max_tokens": -1, "mirostat": 0, "grammar": "", "unknown": 1}), json!({"unknown": 1})),
        (Sglang, json!({"include_stop_str_in_output": true}), json!({"no_stop_trim": true})),
        (LlamaCpp, json!({"thinking_token_budget": 9}), json!({"reasoning_budget_tokens": 9})),
        (Vllm, json!({"enable_thinking": false}), json!({"chat_template_kwargs": {"enable_thinking": false}})),
        (Sglang, json!({"messages": [{"reasoning": "a"}]}), json!({"messages": [{"reasoning_content": "a"}]})),
    ] {
        let mut body = create_chat(&fields);
        assert!(depends_on_server(&body, Endpoint::Chat), "{fields}");
        adapt_to_server(&mut body, Endpoint::Chat, server).unwrap();
        assert_eq!(json!(body), expected, "{server:?}");
    }
    for (server, name, value) in [
        (Vllm, "mirostat", json!(2)),
        (Sglang, "allowed_token_ids", json!([1])),
        (LlamaCpp, "stop_token_ids", json!([1])),
        (LlamaCpp, "guided_choice", json!(["a"])),
    ] {
        let error = adapt_to_server(&mut create_chat(&json!({name: value})), Endpoint::Chat, server).unwrap_err();
        assert_eq!((error.code, error.param.as_deref()), ("unsupported_parameter", Some(name)));
    }
    assert!(!depends_on_server(&create_chat(&json!({"temperature": 0, "max_tokens": 5, "user": "a"})), Endpoint::Chat));
}

#[test]
fn replaces_only_unpaired_surrogates() {
    let body = br#"{"a": "\ud83d \ud83d\ude00 \uDE00\ud83d\ud83d\ude00 \\ud83d \ud83d"}"#;
    assert_eq!(parse(body).unwrap()["a"], "\u{fffd} 😀 \u{fffd}\u{fffd}😀 \\ud83d \u{fffd}");
    assert!(parse(r#"{"a": "\ud83d\猫\"#.as_bytes()).is_err());
}
