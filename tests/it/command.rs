//! The `metainfer` CLI: output, error messages and exit codes.

use std::io::{Seek, Write};
use std::net::TcpListener;
use std::process::Command;

use serde_json::json;

use crate::support::*;

const CHAT_FLAGS: [&str; 8] = ["--max-tokens", "12", "--temperature", "0", "--threads", "1", "--precision", "f32"];

#[track_caller]
fn assert_fails(command: &mut Command, status: i32, cause: &str) {
    let (stdout, stderr) = expect_exit(command, status);
    assert_eq!(stderr.lines().filter(|line| line.starts_with("error: ")).count(), 1, "{stderr}");
    assert!(stderr.contains(cause) && !stderr.contains("panicked"), "{stderr}");
    assert_eq!(stdout, "");
}

fn chat_with_stdin(text: &str) -> Command {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(text.as_bytes()).and_then(|()| file.rewind()).unwrap();
    let mut command = metainfer("chat", TINY_MODEL);
    command.args(CHAT_FLAGS).stdin(file);
    command
}

#[test]
fn reports_corrupt_model_or_unknown_architecture() {
    let truncated = copy_tiny_with_bytes("model.safetensors", |bytes| bytes.truncate(bytes.len() / 2));
    assert_fails(metainfer("serve", truncated.path()).args(["--port", "0"]), 1, "model.safetensors");
    let malformed = copy_tiny_with_bytes("config.json", |bytes| bytes.truncate(20));
    assert_fails(metainfer("chat", malformed.path()).arg("Hi"), 1, "config.json");
    let unknown = copy_tiny_with_config(json!({"model_type": "wombat", "architectures": ["WombatForCausalLM"]}));
    assert_fails(metainfer("serve", unknown.path()).args(["--port", "0"]), 1, "wombat");

    assert_contains(run_for_error(metainfer("bench", unknown.path())), "wombat");
}

#[test]
fn reports_busy_port_or_missing_key_before_loading() {
    let empty = tempfile::tempdir().unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port().to_string();
    assert_fails(metainfer("serve", empty.path()).args(["--port", &port]), 1, &format!("port {port} on 127.0.0.1 is"));
    assert_fails(metainfer("serve", empty.path()).args(["--host", "0.0.0.0", "--port", "0"]), 1, "--api-key");
}

#[test]
fn usage_error_exits_with_2() {
    assert_fails(metainfer("bench", TINY_MODEL).args(["--precision", "fp8"]), 2, "int8");
    assert_fails(&mut metainfer("perplexity", TINY_MODEL), 2, "--text");
}

#[cfg(unix)]
#[test]
fn serve_reads_key_from_environment_never_logs_it_and_exits_cleanly_on_signal() {
    for signal in ["INT", "TERM"] {
        let (mut process, client) =
            Process::serve(metainfer("serve", TINY_MODEL).arg("-v").env("METAINFER_API_KEY", "s3cret"));
        assert_eq!(client.get("/v1/models").status, 401);
        assert_eq!(client.send("GET", "/v1/models", &[("authorization", "Bearer s3cret")], b"").status, 200);
        process.signal(signal);
        assert_eq!(process.0.wait().unwrap().code(), Some(0));
        let log = read_all(process.0.stderr.take().unwrap());
        assert!(log.contains("GET /v1/models 401") && !log.contains("s3cret"), "{log}");
    }
}

#[test]
fn chat_output_is_identical_for_argument_and_stdin() {
    let completion = run_for_json(chat_with_stdin("never read").arg("Hi\nthere"));
    let text = format!("{}\n", completion["text"].as_str().unwrap());
    assert!(completion["completion_tokens"].as_u64().unwrap() > 0);
    assert_eq!(run_for_stdout(chat_with_stdin("\u{feff}Hi\r\nthere\r\n")), text);
    assert_fails(&mut chat_with_stdin("\n"), 1, "stdin is empty");
}

#[test]
fn interactive_chat_keeps_history_until_cleared() {
    let [first, second] = ["one", "two"].map(|prompt| run_for_stdout(chat_with_stdin(prompt)));
    let run_session = |lines| run_for_stdout(chat_with_stdin(lines).arg("--interactive"));
    assert_eq!(run_session("one\n/clear\ntwo\n/exit\nthree\n"), format!("{first}{second}"));
    let with_history = run_session("one\n\ntwo");
    assert_ne!(with_history.strip_prefix(&first).unwrap(), second);
}

#[test]
fn closed_stdout_exits_silently() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert_eq!(expect_exit(chat_with_stdin("Hi").stdout(writer), 0).1, "");
}

#[test]
fn bench_reports_all_metrics_and_selected_kernels() {
    let flags = ["--prompt", "20", "--generate", "3", "--concurrency", "20", "--kernels", "portable", "--threads", "1"];
    let report = run_for_json(metainfer("bench", TINY_MODEL).args(flags));
    for metric in ["prefill_tok_s", "decode_tok_s", "ttft_ms", "tpot_ms"] {
        assert!(report[metric].as_f64().unwrap() > 0.0, "{report}");
    }
    assert_eq!(report["peak_rss_mib"].is_number(), cfg!(target_os = "linux"));
    assert_eq!(report["kernels"], "portable");
}

#[test]
fn perplexity_ignores_bom_and_line_endings() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let create_command = |bytes: &[u8]| {
        write_file(&file, bytes);
        let mut command = metainfer("perplexity", TINY_MODEL);
        command.args(["--context", "32", "--chunks", "2", "--threads", "1", "--text"]).arg(file.path());
        command
    };
    let text = "A line of text.\n".repeat(10);
    let expected = run_for_json(create_command(text.as_bytes()));
    assert!(expected["perplexity"].as_f64().unwrap() > 1.0 && expected["chunks"] == 2, "{expected}");
    assert_eq!(run_for_json(create_command(format!("\u{feff}{}", text.replace('\n', "\r\n")).as_bytes())), expected);
    assert_fails(&mut create_command(b"\xff\xfeA\0"), 1, "line 1 is not UTF-8");
    assert_fails(&mut create_command(b"Short."), 1, "32");
}
