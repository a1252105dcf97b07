//! `up`, `down` and the installer, as the real command with real servers.

#[cfg(feature = "learn")]
mod engine;
mod failures;
mod gpus;
mod installer;
mod replacement;
mod rerun;
mod startup;
mod vllm;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use axum::Router;
use axum::extract::Path as Route;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::routing::{get, post};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::assert_contains;
use crate::fetch::start_store;
use crate::http::{Client, HttpResponse, Process};
use crate::loopback::Site;
use crate::program::write_program;

const CHAT: &str = "/v1/chat/completions";
const METAINFER: &str = env!("CARGO_BIN_EXE_metainfer");
const MODEL_SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cloud/up/model.py");
const TINY_MODEL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/models/llama");

/// A home directory. Dropping it stops its server.
struct Machine(TempDir);

struct CommandResult {
    status: i32,
    json: Value,
    /// stdout followed by stderr.
    text: String,
}

impl Machine {
    fn new() -> Self {
        Self(tempfile::Builder::new().prefix("租 it's ").tempdir().unwrap())
    }

    fn with_config(config: &str) -> Self {
        let machine = Self::new();
        machine.configure(config);
        machine
    }

    /// A machine whose model is the returned [`Site::echo`].
    fn with_echo() -> (Self, Site) {
        let echo = Site::echo();
        (Self::with_config(&echo.config()), echo)
    }

    fn configure(&self, config: &str) {
        fs::write(self.path("metainfer.toml"), config).unwrap();
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// A path in the state directory of `up`.
    fn state_path(&self, name: &str) -> PathBuf {
        self.path(".metainfer/up").join(name)
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.state_path(name)).unwrap()
    }

    /// A command with a minimal login environment and no visible GPU.
    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.0.path()).env_clear().env("HOME", self.0.path()).stdin(Stdio::null());
        command.env("PATH", std::env::var_os("PATH").unwrap()).env("CUDA_VISIBLE_DEVICES", "");
        command
    }

    fn metainfer(&self, args: &[&str]) -> Command {
        let mut command = self.command(METAINFER);
        command.args(args).arg("--json");
        command
    }

    fn up(&self) -> Command {
        self.metainfer(&["up", "--config", "metainfer.toml", "--port", "0"])
    }

    /// Sends a chat request with the stored API key.
    fn chat(&self, summary: &Value, messages: Value) -> HttpResponse {
        let bearer = format!("Bearer {}", self.read("key").trim());
        let body = json!({"messages": messages, "max_tokens": 2}).to_string();
        client(summary).send("POST", CHAT, &[("authorization", &bearer)], body.as_bytes())
    }

    /// The process information that [`MODEL_SCRIPT`] reports.
    fn child_info(&self, summary: &Value) -> Value {
        parse_report(self.chat(summary, json!([{"role": "user", "content": "Hi"}])))
    }

    fn has_server(&self) -> bool {
        run(&mut self.metainfer(&["down"])).assert_ok()["stopped"] == true
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        let _ = self.metainfer(&["down"]).output();
    }
}

/// Returns only once every process has closed the command's pipes.
fn run(command: &mut Command) -> CommandResult {
    let output = command.output().unwrap();
    let text = String::from_utf8([&output.stdout[..], &output.stderr].concat()).unwrap();
    let json = serde_json::from_slice(&output.stdout).unwrap_or_default();
    CommandResult { status: output.status.code().unwrap(), json, text }
}

impl CommandResult {
    #[track_caller]
    fn assert_ok(self) -> Value {
        assert!(self.status == 0 && self.json.is_object(), "{}", self.text);
        self.json
    }

    #[track_caller]
    fn assert_err(self, status: i32, step: &str, cause: &str) -> Value {
        assert_eq!((self.status, self.json["step"].as_str()), (status, Some(step)), "{}", self.text);
        assert_contains(self.json["error"].as_str().unwrap(), cause);
        assert_contains(&self.json["receipt"], &format!("（{step}）"));
        self.json
    }
}

fn contains(text: &Value, part: &str) -> bool {
    text.as_str().unwrap().contains(part)
}

fn create_request(model: &str) -> Value {
    json!({"model": model, "messages": [{"role": "user", "content": "Hi"}]})
}

/// The JSON that a mock server sends as the content of a chat completion.
fn parse_report(response: HttpResponse) -> Value {
    serde_json::from_str(response.json()["choices"][0]["message"]["content"].as_str().unwrap()).unwrap()
}

fn get_python() -> String {
    std::env::var("METAINFER_TEST_PYTHON").unwrap_or_else(|_| "python3".to_owned())
}

fn client(summary: &Value) -> Client {
    Client(summary["url"].as_str().unwrap().strip_prefix("http://").unwrap().parse().unwrap())
}

fn is_running(pid: &Value) -> bool {
    fs::read(format!("/proc/{}/cmdline", pid.as_u64().unwrap())).is_ok_and(|args| !args.is_empty())
}

/// A config whose model runs [`MODEL_SCRIPT`] with `args`.
fn child_config(args: &[&str]) -> String {
    let command = json!([&[&*get_python(), "-S", MODEL_SCRIPT, "{port}"], args].concat());
    format!("[models.child]\ncommand = {command}\n")
}

/// A config whose child receives the directory of the model at `url`.
fn store_config(url: &str) -> String {
    format!("{}path = \"{url}\"\n", child_config(&["{path}"]))
}

impl Site {
    /// An upstream that echoes the request body.
    fn echo() -> Self {
        let handler = async |body: String| json!({"choices": [{"message": {"content": body}}]}).to_string();
        let models = json!({"data": [{"id": "echo"}]}).to_string();
        Self::start(Router::new().route("/v1/models", get(models)).route(CHAT, post(handler)))
    }

    fn config(&self) -> String {
        format!("[models.echo]\nurl = \"{}\"\n", self.url)
    }

    /// Serves the files of `directory` under any path, with the headers of the Hugging Face hub.
    fn files(directory: impl AsRef<Path>) -> Self {
        let directory = directory.as_ref().to_owned();
        let file =
            async move |Route(path): Route<String>| match fs::read(directory.join(path.rsplit('/').next().unwrap())) {
                Ok(content) => {
                    let headers = [("x-repo-commit", "a".repeat(40)), ("etag", format!("\"{}\"", sha256(&content)))];
                    (headers, content).into_response()
                }
                Err(_) => (StatusCode::NOT_FOUND, [("x-error-code", "EntryNotFound")]).into_response(),
            };
        Self::start(Router::new().route("/{*path}", get(file)))
    }
}

fn sha256(content: &[u8]) -> String {
    format!("{:x}", Sha256::digest(content))
}
