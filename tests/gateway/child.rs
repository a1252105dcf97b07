//! Child-process backends and a TLS upstream. Both run `child.py`.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::blocking_upstream::switch_model;
use crate::http::{Process, wait_until};
use crate::needs::skip;
use crate::support::{CHAT, Gateway, MockUpstream, build_chat, format_table, get_content};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/gateway/child.py");

fn find_program(program: &'static str, flag: &str) -> Option<&'static str> {
    let found = Command::new(program).arg(flag).output().is_ok_and(|output| output.status.success());
    if !found {
        skip(format_args!("{program} is not installed"));
    }
    found.then_some(program)
}

fn child_model(python: &str) -> String {
    format!("[models.child]\ncommand = {}", json!([python, SCRIPT, "{port}", "--worker"]))
}

fn child_info(gateway: &Gateway) -> Value {
    serde_json::from_str(&get_content(&gateway.post_chat("x", false))).unwrap()
}

/// Counts the running processes among the child and its worker, excluding zombies.
fn count_running(child_info: &Value) -> usize {
    let states =
        child_info["pids"].as_array().unwrap().iter().map(|pid| std::fs::read_to_string(format!("/proc/{pid}/stat")));
    states.flatten().filter(|state| !state.contains(") Z ")).count()
}

#[test]
fn child_gets_path_as_one_argument_and_no_gateway_key() {
    let Some(python) = find_program("python3", "--version") else { return };
    let command = json!([python, SCRIPT, "{port}", "--model={path}"]);
    let config = format!("api_key_env = \"DOOR_KEY\"\n[models.child]\npath = \"模型 $HOME\"\ncommand = {command}");
    let gateway = Gateway::start_with(&config, |directory, command| {
        std::fs::create_dir(directory.join("模型 $HOME")).unwrap();
        command.env("DOOR_KEY", "door").env("METAINFER_API_KEY", "door").env("CHILDS_OWN_KEY", "own");
    });
    let body = build_chat("x", false).to_string();
    let response = gateway.client.send("POST", CHAT, &[("authorization", "Bearer door")], body.as_bytes());
    let child_info: Value = serde_json::from_str(&get_content(&response)).unwrap();
    let directory = gateway.directory.path().canonicalize().unwrap();
    assert_eq!(child_info["directory"], json!(directory));
    let path = child_info["arguments"][0].as_str().unwrap().strip_prefix("--model=").unwrap();
    assert_eq!(directory.join(path).canonicalize().unwrap(), directory.join("模型 $HOME"));
    let inherits = |name: &str| child_info["variables"].as_array().unwrap().contains(&json!(name));
    assert!(inherits("CHILDS_OWN_KEY") && !inherits("DOOR_KEY") && !inherits("METAINFER_API_KEY"), "{child_info}");
}

#[test]
fn child_inherits_only_required_credentials() {
    let Some(python) = find_program("python3", "--version") else { return };
    let names = "AUTODL_TOKEN AWS_SECRET_ACCESS_KEY COMPSHARE_PRIVATE_KEY COS_SECRET_KEY HF_TOKEN \
        METAINFER_REFERENCE_API_KEY METAINFER_SSH_PASSWORD OPENAI_API_KEY";
    for (argument, keys, expected) in [
        ("plain", "", "HF_TOKEN"),
        ("--model=s3://bucket/a", "", "AWS_SECRET_ACCESS_KEY HF_TOKEN"),
        (
            "plain",
            "pass_env = ['COS_SECRET_KEY']\napi_key_env = 'OPENAI_API_KEY'",
            "COS_SECRET_KEY HF_TOKEN OPENAI_API_KEY",
        ),
    ] {
        let config = format!("[models.child]\ncommand = {}\n{keys}", json!([python, SCRIPT, "{port}", argument]));
        let gateway =
            Gateway::start_with_env(&config, &names.split(' ').map(|name| (name, "value")).collect::<Vec<_>>());
        let variables = child_info(&gateway)["variables"].as_array().unwrap().clone();
        let inherited: Vec<_> = names.split(' ').filter(|name| variables.contains(&json!(name))).collect();
        assert_eq!(inherited.join(" "), expected);
    }
}

#[test]
fn rejects_command_on_base_weights_with_adapter() {
    let old = MockUpstream::with_text("m", "old");
    let table = "[models.tuned]\npath = 'tuned'\ncommand = ['sh', '-c', 'touch started', '{path}', '{port}']";
    let gateway = Gateway::start(&format!("default_model = 'old'\n[models.old]\nurl = '{}'\n{table}", old.url));
    let directory = gateway.directory.path().join("tuned");
    std::fs::create_dir(&directory).unwrap();
    for name in ["model.safetensors", "adapter_model.safetensors"] {
        std::fs::write(directory.join(name), "").unwrap();
    }
    let response = switch_model(gateway.client, "tuned");
    assert!(response.status == 500 && response.body.contains("would serve the base model"), "{}", response.body);
    assert!(!gateway.directory.path().join("started").exists());
}

#[cfg(feature = "engine")]
#[test]
fn vllm_child_gets_end_of_turn_stop_token() {
    let Some(python) = find_program("python3", "--version") else { return };
    let create_template = |end: &str| "{% for m in messages %}{{ m.content }}END{% endfor %}".replace("END", end);
    let create_token = |id: u32, text: &str| {
        json!({"id": id, "content": text, "special": true, "single_word": false, "lstrip": false, "rstrip": false,
            "normalized": false})
    };
    let tokenizer = json!({
        "added_tokens": [create_token(1, "<|im_end|>"), create_token(2, "<|eot_id|>")],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false},
        "decoder": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false},
        "model": {"type": "BPE", "vocab": {"a": 0}, "merges": []},
    });
    for (arguments, id) in [("[]", 1), ("['--chat-template', 'other.jinja']", 2)] {
        let config = format!("[models.a]\npath = 'tuned'\nengine = 'vllm'\nvllm_args = {arguments}");
        let gateway = Gateway::start_with(&config, |directory, command| {
            std::fs::create_dir(directory.join("tuned")).unwrap();
            std::fs::write(directory.join("tuned/tokenizer.json"), tokenizer.to_string()).unwrap();
            std::fs::write(directory.join("tuned/chat_template.jinja"), create_template("<|im_end|>")).unwrap();
            std::fs::write(directory.join("other.jinja"), create_template("<|eot_id|>")).unwrap();
            crate::program::write_program(&directory.join("vllm"), &format!("exec {python} '{SCRIPT}' $PORT\n"));
            command.env("PATH", format!("{}:{}", directory.display(), std::env::var("PATH").unwrap()));
        });
        for (field, value, expected) in [
            ("ignore_eos", json!(false), json!([id])),
            ("stop_token_ids", json!([0]), json!([0, id])),
            ("ignore_eos", json!(true), Value::Null),
        ] {
            let mut body = build_chat("x", false);
            body[field] = value;
            let child_info: Value = serde_json::from_str(&get_content(&gateway.client.post(CHAT, &body))).unwrap();
            assert_eq!(child_info["stop_token_ids"], expected, "{body}");
        }
    }
}

#[test]
fn crashed_child_restarts_and_old_worker_is_killed() {
    let Some(python) = find_program("python3", "--version") else { return };
    let gateway = Gateway::start(&child_model(python));
    let first = child_info(&gateway);
    assert_eq!(count_running(&first), 2);
    assert_eq!(gateway.post_chat("crash", false).status, 502);
    wait_until("it answers again", || gateway.post_chat("x", false).status == 200);
    assert_eq!((count_running(&first), count_running(&child_info(&gateway))), (0, 2));
    assert!(gateway.log().contains("CUDA out of memory"), "{}", gateway.log());
}

#[test]
fn child_and_worker_exit_with_gateway() {
    let Some(python) = find_program("python3", "--version") else { return };
    let mut gateway = Gateway::start(&child_model(python));
    let child = child_info(&gateway);
    gateway.process.signal("TERM");
    assert!(gateway.process.0.wait().unwrap().success());
    assert_eq!(count_running(&child), 0);

    let mut gateway = Gateway::start(&child_model(python));
    let child = child_info(&gateway);
    gateway.process.0.kill().unwrap();
    wait_until("both are gone", || count_running(&child) == 0);
}

#[test]
fn child_start_failure_is_reported_and_old_model_keeps_serving() {
    let old = MockUpstream::with_text("m", "old");
    let noisy = "yes noise | head -n 100000; echo no such checkpoint; exit 3 # {port}";
    let table = |name: &str, command: Value| format!("[models.{name}]\ncommand = {command}\n");
    let config = [
        format_table("old", &old.url),
        table("failing", json!(["sh", "-c", noisy])),
        table("telling", json!(["sh", "-c", "echo $@", "{port}", "--api-key", "sk-1", "--hf-token=hf-2"])),
        table("absent", json!(["./no-such-program", "{port}"])),
        table("stuck", json!(["sh", "-c", "exec sleep 120 # {port}"])) + "start_timeout_seconds = 0.2",
    ];
    let gateway = Gateway::start(&config.concat());
    for (name, causes) in [
        ("failing", ["exit status: 3", "no such checkpoint"]),
        ("telling", ["--api-key [key] ", "--hf-token=[key]"]),
        ("absent", ["cannot run", "no-such-program"]),
        ("stuck", ["not ready within 200ms", "wrote nothing"]),
    ] {
        let response = switch_model(gateway.client, name);
        causes.iter().for_each(|cause| response.assert_error(500, "switch_failed", cause));
        assert!(response.body.len() < 20_000);
        assert_eq!(get_content(&gateway.post_chat("x", false)), "old");
    }
}

#[test]
fn https_upstream_requires_trusted_certificate() {
    let Some(python) = find_program("python3", "--version") else { return };
    let Some(openssl) = find_program("openssl", "version") else { return };
    let directory = tempfile::tempdir().unwrap();
    let certificate = |name: &str| {
        let (file, key) = (directory.path().join(name), directory.path().join("key"));
        let mut openssl = Command::new(openssl);
        openssl.args("req -x509 -nodes -days 1 -newkey ec -pkeyopt ec_paramgen_curve:P-256".split(' '));
        openssl.args(["-subj", &format!("/CN={name}"), "-addext", "subjectAltName=IP:127.0.0.1"]);
        openssl.args(["-addext", "basicConstraints=critical,CA:FALSE", "-keyout"]).arg(&key).arg("-out").arg(&file);
        assert!(openssl.output().unwrap().status.success());
        std::fs::write(&file, [std::fs::read(&file).unwrap(), std::fs::read(key).unwrap()].concat()).unwrap();
        file
    };
    let (own, other) = (certificate("own"), certificate("other"));
    let mut python = Command::new(python);
    let mut server = Process(python.args([SCRIPT, "0", "--tls"]).arg(&own).stdout(Stdio::piped()).spawn().unwrap());
    let port = BufReader::new(server.0.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();

    let start_trusting = |file: &std::path::Path| {
        Gateway::start_with(&format!("[models.far]\nurl = \"https://127.0.0.1:{port}\""), |_, command| {
            command.env("SSL_CERT_FILE", file).env_remove("SSL_CERT_DIR");
        })
    };
    assert_eq!(child_info(&start_trusting(&own))["pids"][0], server.0.id());
    start_trusting(&other).post_chat("x", false).assert_error(502, "upstream_unreachable", "certificate");
}
