//! A response never comes from another model than the one that was named.

use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};

use crate::blocking_upstream::{BlockingUpstream, chat_request, get_responder, switch_model};
use crate::http::wait_until;
use crate::loopback::Site;
use crate::support::{CHAT, Gateway};

#[test]
fn unknown_model_returns_404_with_model_list() {
    let (mother, coder) = (BlockingUpstream::start("mother"), BlockingUpstream::start("coder"));
    let gateway = Gateway::start(&(mother.table("mother") + &coder.table("coder")));
    let messages = json!([{"role": "user", "content": "Hi"}]);
    for (route, mut request) in [
        (CHAT, json!({"messages": messages})),
        ("/v1/completions", json!({"prompt": "Hi"})),
        ("/v1/responses", json!({"input": "Hi"})),
        ("/v1/messages", json!({"messages": messages, "max_tokens": 5})),
    ] {
        for is_streamed in [false, true] {
            (request["model"], request["stream"]) = ("codr".into(), is_streamed.into());
            let response = gateway.client.post(route, &request);
            assert!(response.status == 404 && response.body.contains("mother, coder"), "{route}: {}", response.body);
        }
    }
    gateway.client.get("/v1/models/codr").assert_error(404, "model_not_found", "mother, coder");
    let request = json!({"model": ["coder"], "messages": messages});
    gateway.client.post(CHAT, &request).assert_error(400, "invalid_value", "`model`");
    assert!(mother.server.requests().is_empty());

    let names = [Some("openai/Coder"), Some(""), None];
    assert_eq!(names.map(|name| get_responder(gateway.client, name)), ["coder", "mother", "mother"]);
    assert_eq!(gateway.client.get("/v1/models/openai/coder").json()["id"], "coder");
    assert_eq!(get_responder(Gateway::start(&mother.table("only")).client, Some("codr")), "mother");
}

#[test]
fn selects_matching_upstream_model() {
    let models =
        json!({"data": [{"id": "base", "max_model_len": 8}, {"id": "sql"}, {"id": "Coder", "max_model_len": 9}]});
    let chat =
        post(async |Json(body): Json<Value>| Json(json!({"choices": [{"message": {"content": body["model"]}}]})));
    let upstream = Site::start(Router::new().route("/v1/models", get(Json(models))).route(CHAT, chat));
    let table = |name| format!("[models.{name}]\nurl = '{}'\n", upstream.url);
    let gateway = Gateway::start(&(["coder", "writer", "query"].map(table).concat() + "upstream_model = 'sql'"));
    let client = gateway.client;
    assert_eq!(["coder", "query"].map(|name| get_responder(client, Some(name))), ["Coder", "sql"]);
    wait_until("the context length is that of `Coder`", || client.get("/v1/models/coder").json()["max_model_len"] == 9);
    client.post(CHAT, &chat_request(Some("writer"))).assert_error(502, "upstream_model_not_found", "base, sql, Coder");
    switch_model(client, "writer").assert_error(500, "switch_failed", "base, sql, Coder");
}

#[test]
fn chained_gateway_without_on_demand_rejects_inactive_model() {
    let (mother, coder) = (BlockingUpstream::start("mother"), BlockingUpstream::start("coder"));
    let inner = Gateway::start(&format!("on_demand = false\n{}{}", mother.table("mother"), coder.table("coder")));
    let outer = Gateway::start(&format!("[models.coder]\nurl = '{}'", inner.url()));
    outer.client.post(CHAT, &chat_request(None)).assert_error(502, "upstream_error", "`mother` is active");
    switch_model(inner.client, "coder").json();
    assert_eq!(get_responder(outer.client, None), "coder");
}
