//! A mock language model on loopback, and the configuration that points the real aider at it.

use std::sync::{Arc, Mutex};

use axum::http::header::CONTENT_TYPE;
use axum::routing::post;
use axum::{Json, Router};

use super::*;
use crate::loopback::Site;

/// A response that makes aider write `text` to the file `name`.
pub fn format_file_edit(name: &str, text: &str) -> String {
    format!("{name}\n```\n{}\n```\n\n", text.trim_end())
}

/// [`format_file_edit`] for each non-Markdown file directly in `directory`.
pub fn format_directory_edits(directory: &Path) -> String {
    let files = std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    let code = files.filter(|path| path.is_file() && path.extension().is_none_or(|extension| extension != "md"));
    code.map(|path| format_file_edit(path.file_name().unwrap().to_str().unwrap(), &read_file(&path))).collect()
}

/// Serves OpenAI chat completions until dropped.
pub struct ScriptedModel {
    site: Site,
    prompts: Arc<Mutex<Vec<String>>>,
    home: TempDir,
}

impl ScriptedModel {
    /// `respond` receives the last user message, which contains the role's prompt and task.
    pub fn start(respond: impl Fn(&str) -> String + Send + Sync + 'static) -> Self {
        let prompts = Arc::<Mutex<Vec<String>>>::default();
        let (recorded, respond) = (prompts.clone(), Arc::new(respond));
        let complete = move |Json(request): Json<Value>| {
            let last = request["messages"].as_array().unwrap().iter().rfind(|message| message["role"] == "user");
            let prompt = last.unwrap()["content"].as_str().unwrap();
            recorded.lock().unwrap().push(request["messages"].to_string());
            let (content_type, body) =
                format_completion(&replace_fences(&respond(prompt), &request), request["stream"] == true);
            std::future::ready(([(CONTENT_TYPE, content_type)], body))
        };
        let site = Site::start(Router::new().route("/v1/chat/completions", post(complete)));
        Self { site, prompts, home: tempfile::tempdir().unwrap() }
    }

    /// Each request's messages as JSON, including the files that aider attached.
    pub fn prompts(&self) -> Vec<String> {
        self.prompts.lock().unwrap().clone()
    }

    /// Adds `--agent aider` to a `metainfer` command, with the settings that keep aider on loopback.
    pub fn configure_aider(&self, command: &mut Command, aider: &Path) {
        // aider downloads a price list unless a recent one is cached.
        let model = json!({"openai/scripted": {"max_input_tokens": 1_000_000, "max_output_tokens": 100_000,
            "input_cost_per_token": 1e-6, "output_cost_per_token": 1e-6, "litellm_provider": "openai", "mode": "chat"}});
        let home = self.home.path();
        for name in ["models.json", ".aider/caches/model_prices_and_context_window.json"] {
            write_file(home.join(name), model.to_string());
        }
        // Linked into a separate directory, so that candidates do not find aider's Python on `PATH`.
        let _ = std::os::unix::fs::symlink(aider, home.join("aider"));
        command.args(["--agent", "aider"]).env("PATH", prepend_to_path(home)).env("HOME", home);
        command.env("AIDER_MODEL_METADATA_FILE", home.join("models.json"));
        command.env("OPENAI_API_BASE", format!("{}/v1", self.site.url)).envs([
            ("OPENAI_API_KEY", "scripted-key"),
            ("AIDER_MODEL", "openai/scripted"),
            ("AIDER_EDIT_FORMAT", "whole"),
            ("AIDER_ANALYTICS", "false"),
            ("AIDER_CHECK_UPDATE", "false"),
            ("AIDER_DETECT_URLS", "false"),
            ("AIDER_SHOW_RELEASE_NOTES", "false"),
            ("LITELLM_LOCAL_MODEL_COST_MAP", "True"),
            ("NO_PROXY", "127.0.0.1"),
            ("no_proxy", "127.0.0.1"),
        ]);
    }
}

/// aider requests a different code fence if an attached file contains three backticks.
fn replace_fences(response: &str, request: &Value) -> String {
    let texts = request["messages"].as_array().unwrap().iter().filter_map(|message| message["content"].as_str());
    let (_, sample) = texts.into_iter().find_map(|text| text.split_once("path/to/filename.js\n")).unwrap();
    let sample: Vec<_> = sample.lines().collect();
    let mut fences = [sample[0], sample[3]].into_iter().cycle();
    response.lines().flat_map(|line| [if line == "```" { fences.next().unwrap() } else { line }, "\n"]).collect()
}

/// Returns the content type and the body.
fn format_completion(text: &str, is_streamed: bool) -> (&'static str, String) {
    let reply = |object, field: &str| {
        let choice = json!({"index": 0, field: {"role": "assistant", "content": text}, "finish_reason": "stop"});
        let usage = json!({"prompt_tokens": 1000, "completion_tokens": 1000, "total_tokens": 2000});
        json!({"id": "1", "object": object, "created": 0, "model": "scripted", "choices": [choice], "usage": usage})
    };
    match is_streamed {
        true => ("text/event-stream", format!("data: {}\n\ndata: [DONE]\n\n", reply("chat.completion.chunk", "delta"))),
        false => ("application/json", reply("chat.completion", "message").to_string()),
    }
}
