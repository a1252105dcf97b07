//! llama.cpp's real server behind the gateway, as a child process and as an upstream.

use std::net::TcpListener;
use std::path::Path;
use std::process::Stdio;

use serde_json::json;

use crate::gates::valid_servers::{create_tiny_gguf, start_llama_server};
use crate::support::*;

fn start_gateway(directory: &Path, table: &str) -> (Process, Client) {
    let config = directory.join("metainfer.toml");
    write_file(&config, format!("[models.tiny]\n{table}"));
    Process::serve(metainfer_in(&directory.join("home"), &[&"serve", &"--config", &config]).stderr(Stdio::inherit()))
}

/// Returns the completion text, which must be identical with and without streaming.
fn check_chat(client: Client) -> String {
    wait_until("it is ready", || client.get("/v1/health").json()["ready"] == true);
    let chat = |text: &str, stream: bool| {
        let messages = json!([{"role": "user", "content": text}]);
        let mut body = json!({"model": "gpt-4o", "messages": messages, "temperature": 0, "max_tokens": 12});
        (body["stream"], body["ignore_eos"]) = (stream.into(), true.into());
        client.post(CHAT, &body)
    };
    let response = chat("Hello", false).json();
    assert_json_includes(&response, &json!({"model": "tiny", "usage": {"completion_tokens": 12}}));
    let chunks = chat("Hello", true).events();
    assert!(chunks.iter().all(|chunk| chunk["model"] == "tiny"), "{chunks:?}");
    let text: String = chunks.iter().filter_map(|chunk| chunk["choices"][0]["delta"]["content"].as_str()).collect();
    assert!(!text.is_empty() && response["choices"][0]["message"]["content"] == text, "{text:?} {response}");
    for stream in [false, true] {
        chat(&"long ".repeat(400), stream).assert_error(400, "context_length_exceeded", "1024");
    }
    text
}

#[test]
fn llama_cpp_output_is_identical_as_child_and_as_upstream() {
    let Some((server, model)) = create_tiny_gguf() else { return };
    let command = json!([server, "--threads", "1", "--ctx-size", "1024", "--model", "{path}", "--port", "{port}"]);
    let (_gateway, client) = start_gateway(model.path(), &format!("path = \"model.gguf\"\ncommand = {command}"));
    let as_child = check_chat(client);

    // The gateway starts first, so it must detect the upstream by polling.
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let (_gateway, client) = start_gateway(model.path(), &format!("url = \"http://{address}/v1\""));
    let upstream = start_llama_server(&server, &model, address.port());
    assert_eq!(check_chat(client), as_child);
    drop(upstream);
    wait_until("health shows that it is gone", || client.get("/v1/health").json()["ready"] == false);
}
