//! HTTP responses, over real sockets, on a tiny model whose tokens are bytes.

use metainfer_core::{Message, Request};
use serde_json::{Value, json};

use crate::support::*;

/// A request body that is valid for both routes.
fn create_body(fields: Value) -> Value {
    let messages = json!([{"role": "user", "content": "Hi"}]);
    let defaults =
        json!({"prompt": "Hi", "messages": messages, "max_tokens": 24, "temperature": 0, "ignore_eos": true});
    merge_json(defaults, fields)
}

/// A `logit_bias` that restricts sampling to the tokens of `text`.
fn restrict_to(text: &str) -> Value {
    let ids = load_model(TINY_MODEL).tokenize(text).unwrap();
    ids.into_iter().filter(|&id| id < 256).map(|id| (id.to_string(), json!(100))).collect()
}

fn select_deltas<'a>(events: &'a [Value], index: usize, pointer: &'a str) -> impl Iterator<Item = &'a Value> {
    let choices = events.iter().flat_map(|event| event["choices"].as_array().unwrap());
    choices.filter(move |choice| choice["index"] == index).filter_map(|choice| choice.pointer(pointer))
}

fn join_deltas(events: &[Value], index: usize, pointer: &str) -> String {
    select_deltas(events, index, pointer).filter_map(Value::as_str).collect()
}

#[test]
fn chat_response_matches_engine_for_any_model_name() {
    let engine = load_model(TINY_MODEL);
    let server = Running::start(&engine, |_| {});
    let mut request = Request::chat([Message::user("Hi")]);
    (request.max_tokens, request.ignore_eos, request.sampling.temperature) = (Some(24), true, Some(0.0));
    let expected = engine.generate(request).unwrap().wait().unwrap();

    for model in [Value::Null, json!("gpt-4o")] {
        let reply = server.client.post(CHAT, &create_body(json!({"model": model}))).json();
        assert_eq!((&reply["object"], &reply["model"]), (&json!("chat.completion"), &json!(engine.info().name)));
        let message = json!({"role": "assistant", "content": expected.text, "refusal": null});
        let choice = json!({"index": 0, "message": message, "logprobs": null, "finish_reason": "length"});
        assert_eq!(reply["choices"], json!([choice]));
        assert_eq!(reply["usage"]["total_tokens"], expected.finish.usage.prompt_tokens + 24);
    }
}

#[test]
fn stream_matches_full_response_and_includes_usage_only_on_request() {
    let server = Running::tiny();
    for (route, full_path, delta_path) in
        [(CHAT, "/message/content", "/delta/content"), (COMPLETIONS, "/text", "/text")]
    {
        let body = create_body(json!({"n": 2, "temperature": 1, "seed": 5}));
        let reply = server.client.post(route, &body).json();
        let body = merge_json(body, json!({"stream": true}));
        let events = server.client.post(route, &body).events();
        for index in 0..2 {
            assert_eq!(reply["choices"][index].pointer(full_path).unwrap(), &join_deltas(&events, index, delta_path));
            assert_eq!(join_deltas(&events, index, "/finish_reason"), "length");
            assert_eq!(join_deltas(&events, index, "/delta/role"), if route == CHAT { "assistant" } else { "" });
        }
        assert_ne!(join_deltas(&events, 0, delta_path), join_deltas(&events, 1, delta_path));
        assert!(events.iter().all(|event| event.get("usage").is_none() && event["id"] == events[0]["id"]));

        let body = merge_json(body, json!({"stream_options": {"include_usage": true}}));
        let mut events = server.client.post(route, &body).events();
        let last = events.pop().unwrap();
        assert_eq!((&last["choices"], &last["usage"]["completion_tokens"]), (&json!([]), &json!(48)));
        assert_eq!(last["usage"]["prompt_tokens"], reply["usage"]["prompt_tokens"]);
        assert!(events.iter().all(|event| event.get("usage") == Some(&Value::Null)));
    }
}

#[test]
fn no_part_of_a_stop_string_is_streamed() {
    let server = Running::tiny();
    let body = create_body(json!({"logit_bias": restrict_to("abcd"), "temperature": 2, "seed": 1, "max_tokens": 64}));
    let reply = server.client.post(COMPLETIONS, &body).json();
    let text = reply["choices"][0]["text"].as_str().unwrap();
    let stop = &text[40..46];
    for stops in [json!(stop), json!(["never", stop])] {
        let body = merge_json(body.clone(), json!({"stop": stops, "stream": true}));
        let events = server.client.post(COMPLETIONS, &body).events();
        assert_eq!(join_deltas(&events, 0, "/text"), text[..text.find(stop).unwrap()]);
        assert_eq!(join_deltas(&events, 0, "/finish_reason"), "stop");
    }
}

#[test]
fn multi_token_character_is_streamed_intact_with_byte_logprobs() {
    let server = Running::tiny();
    let fields = json!({"logit_bias": restrict_to("é"), "temperature": 5, "seed": 1, "logprobs": true, "stream": true});
    let events = server.client.post(CHAT, &create_body(merge_json(fields, json!({"max_tokens": 64})))).events();
    let tokens: Vec<_> =
        select_deltas(&events, 0, "/logprobs/content").flat_map(|list| list.as_array().unwrap()).collect();
    let bytes: Vec<_> = tokens.iter().map(|token| token["bytes"][0].as_u64().unwrap() as u8).collect();
    let text = join_deltas(&events, 0, "/delta/content");
    assert!(text.contains('é'));
    assert_eq!(text, String::from_utf8_lossy(&bytes));
    assert!(tokens.iter().any(|token| token["token"] == "bytes:\\xc3"));
}

#[test]
fn accepts_text_or_token_prompts_single_or_batched() {
    let engine = load_model(TINY_MODEL);
    let server = Running::start(&engine, |_| {});
    let complete =
        |prompt: Value, n| server.client.post(COMPLETIONS, &create_body(json!({"prompt": prompt, "n": n}))).json();
    let texts = |reply: &Value| collect_field(&reply["choices"], "/text");
    let ids = ["one", "three"].map(|text| engine.tokenize(text).unwrap());
    let [one, three] = [json!("one"), json!(ids[1])].map(|prompt| texts(&complete(prompt, 1)).remove(0));
    for list in [json!(["one", "three"]), json!(ids)] {
        let reply = complete(list, 2);
        assert_eq!(texts(&reply), [one.clone(), one.clone(), three.clone(), three.clone()]);
        assert_eq!(reply["usage"]["prompt_tokens"], ids[0].len() + ids[1].len());
    }
}

#[test]
fn echo_logprobs_match_generation_logprobs() {
    let engine = load_model(TINY_MODEL);
    let server = Running::start(&engine, |_| {});
    let get_logprobs = |fields| {
        let body = create_body(merge_json(json!({"logprobs": 3, "return_tokens_as_token_ids": true}), fields));
        server.client.post(COMPLETIONS, &body).json()["choices"][0]["logprobs"].take()
    };
    let generated = get_logprobs(json!({"prompt": [5, 6]}));
    let mut ids = vec![5, 6];
    for (label, top) in
        generated["tokens"].as_array().unwrap().iter().zip(generated["top_logprobs"].as_array().unwrap())
    {
        assert_eq!(top.as_object().unwrap().len(), 3);
        ids.push(label.as_str().unwrap().strip_prefix("token_id:").unwrap().parse().unwrap());
    }
    let echoed = get_logprobs(json!({"prompt": ids, "echo": true, "max_tokens": 0}));
    assert_eq!(echoed["tokens"].as_array().unwrap().len(), 26);
    assert!(echoed["token_logprobs"][0].is_null() && echoed["top_logprobs"][0].is_null());
    for step in 0..24 {
        let [original, rescored] = [&generated["token_logprobs"][step], &echoed["token_logprobs"][step + 2]];
        assert!((original.as_f64().unwrap() - rescored.as_f64().unwrap()).abs() < 1e-3, "{original} and {rescored}");
    }
}

#[test]
fn echo_prepends_prompt_and_offsets_count_characters() {
    let server = Running::tiny();
    let body = create_body(json!({"prompt": "né!", "echo": true, "max_tokens": 2, "logit_bias": restrict_to("x")}));
    let events = server.client.post(COMPLETIONS, &merge_json(body.clone(), json!({"stream": true}))).events();
    assert_eq!(join_deltas(&events, 0, "/text"), "né!xx");
    let reply = server.client.post(COMPLETIONS, &merge_json(body, json!({"logprobs": 0}))).json();
    assert_eq!(reply["choices"][0]["text"], "né!xx");
    let offsets = reply["choices"][0]["logprobs"]["text_offset"].as_array().unwrap();
    assert!(offsets.ends_with(&[0, 1, 2, 2, 3, 4].map(Value::from)), "{offsets:?}");
}

#[test]
fn rejects_oversized_prompt_with_length_and_limit_before_streaming() {
    let server = Running::tiny();
    let response = server.client.post(COMPLETIONS, &create_body(json!({"prompt": vec![7; 1500], "stream": true})));
    response.assert_error(400, "context_length_exceeded", "1500");
    assert!(response.body.contains("1024"));
}

#[test]
fn validation_errors_name_the_request_field() {
    let server = Running::tiny();
    for (field, value) in [
        ("temperature", json!(-1)),
        ("top_p", json!(2)),
        ("logit_bias", json!({"9999": 1})),
        ("prompt", json!([1, 9999])),
    ] {
        server.client.post(COMPLETIONS, &create_body(json!({field: value}))).assert_error(400, "invalid_value", field);
    }
}

#[test]
fn template_receives_kwargs_and_its_exception_reaches_the_client() {
    let template = "{% if fail %}{{ raise_exception('template rejected') }}{% endif %}{{ messages[0].content }}";
    let directory = copy_tiny_with_file("chat_template.jinja", template);
    let server = Running::from_model(&directory);
    let chat =
        |should_raise| server.client.post(CHAT, &create_body(json!({"chat_template_kwargs": {"fail": should_raise}})));
    chat(true).assert_error(400, "invalid_value", "template rejected");
    assert_eq!(chat(false).status, 200);
}

#[test]
fn engine_failure_ends_stream_with_error_event() {
    let directory = copy_tiny_with_bytes("model.safetensors", |bytes| {
        let header = u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
        // Every weight becomes about 2e17: finite, so it loads, but attention overflows.
        bytes[8 + header..].fill(0x5c);
    });
    let server = Running::from_model(&directory);
    server.client.post(CHAT, &create_body(json!({}))).assert_error(500, "internal_error", "NaN");
    let stream = server.client.post(CHAT, &create_body(json!({"stream": true}))).body;
    let last: Value = serde_json::from_str(stream.rsplit("data: ").next().unwrap()).unwrap();
    assert_eq!(last["error"]["type"], "server_error");
    assert_eq!(server.client.get("/v1/health").status, 200);
}

#[test]
fn models_and_health_describe_the_model() {
    let server = Running::tiny();
    let models = server.client.get("/v1/models").json();
    assert_eq!((&models["object"], &models["data"][0]["id"]), (&json!("list"), &json!(TINY_MODEL)));
    assert_eq!(server.client.get("/v1/models/owner/name").json(), models["data"][0]);

    let health = server.client.get("/v1/health").json();
    let model =
        json!({"name": TINY_MODEL, "path": TINY_MODEL, "loaded_at": models["data"][0]["created"], "ready": true});
    let (id, gpu, tier) = (health["server_id"].as_str().unwrap(), &health["gpu"], &health["tier"]);
    let expected = json!({
        "status": "ok", "ready": true, "server_id": id, "gpu": gpu, "tier": tier, "model": model, "system_policy": "keep",
    });
    assert_eq!(health, expected);
    assert!(gpu["memory_gb"].is_string() && tier["quantization"] == "fp32" && tier["max_seq"] == 1024, "{health}");
}
