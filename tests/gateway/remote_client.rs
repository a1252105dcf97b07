//! The library's client for a remote server.

use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use metainfer_core::server::endpoint::Endpoint;
use metainfer_core::server::{Client, ClientError};
use serde_json::{Value, json};

use crate::support::{
    Gateway, MockUpstream, block_on, build_chat, content_event, event, events, format_table, get_prompt,
};

#[test]
fn client_from_endpoint_file_supports_health_switch_and_chat() {
    let (one, two) = (MockUpstream::with_text("m", "from one"), MockUpstream::with_text("m", "from two"));
    let config = format_table("a", &one.url) + &format_table("b", &two.url);
    let gateway = Gateway::start_with_env(&config, &[("METAINFER_API_KEY", "door-key")]);
    let file = gateway.directory.path().join("endpoint.json");
    std::fs::write(&file, json!({"endpoint_url": gateway.url(), "bearer": "door-key"}).to_string()).unwrap();
    let endpoint = Endpoint::read(file).unwrap();
    let client = endpoint.client().unwrap();
    assert!(!format!("{endpoint:?} {client:?}").contains("door-key"));

    block_on(async {
        assert_eq!(client.chat(build_chat("x", true)).await.unwrap()["choices"][0]["message"]["content"], "from one");
        assert_eq!(client.switch(" B ").await.unwrap().model, "b");
        assert_eq!(client.health().await.unwrap()["model"]["name"], "b");
        let unknown = client.switch("c").await;
        assert!(matches!(unknown, Err(ClientError::Refused { status: Some(404), .. })), "{unknown:?}");
        let keyless = Client::new(&gateway.url(), None).unwrap().chat(build_chat("x", false)).await;
        assert!(matches!(keyless, Err(ClientError::Refused { code: Some(code), .. }) if code == "invalid_api_key"));
    });
    // A second runtime, which does not own the pooled connections.
    let chunks: Vec<Value> =
        block_on(async { client.stream(build_chat("x", false)).await?.try_collect().await }).unwrap();
    let text: String = chunks.iter().filter_map(|chunk| chunk["choices"][0]["delta"]["content"].as_str()).collect();
    assert_eq!(text, "from two");
}

#[test]
fn truncated_stream_ends_with_one_error() {
    let server = MockUpstream::start("m", |received| {
        let first = stream::iter([content_event("first")]);
        match get_prompt(received) {
            "read timeout" => events(first.chain(stream::pending())),
            "not JSON" => events(first.chain(stream::iter(["data: {\n\n".to_owned(), content_event("late")]))),
            "out of memory" => events(first.chain(stream::iter([event(&json!({"error": "out of memory"}))]))),
            _ => events(first),
        }
    });
    let client = Client::new(&server.url, None).unwrap().with_timeout(Duration::from_secs(2));
    for cause in ["without [DONE]", "not JSON", "out of memory", "read timeout"] {
        let items: Vec<_> = block_on(async { client.stream(build_chat(cause, true)).await.unwrap().collect().await });
        assert!(matches!(&items[..], [Ok(_), Err(error)] if error.to_string().contains(cause)), "{items:?}");
    }
}
