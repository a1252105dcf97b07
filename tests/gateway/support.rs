//! A gateway subprocess and a mock upstream.

use std::convert::Infallible;
use std::io::{BufRead, BufReader};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use axum::body::{Body, Bytes};
use axum::extract::DefaultBodyLimit;
use axum::http::{HeaderMap, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::{Stream, StreamExt, stream};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::http::{Client, HttpResponse, Process};
use crate::loopback::Site;

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
pub const RESPONSES: &str = "/v1/responses";
pub const MESSAGES: &str = "/v1/messages";
pub const DONE: &str = "data: [DONE]\n\n";

/// The `metainfer` command, with its working directory and `METAINFER_HOME` in `directory`.
pub fn metainfer(directory: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_metainfer"));
    command.current_dir(directory).env("METAINFER_HOME", directory.join("home"));
    command.env_remove("METAINFER_API_KEY").env_remove("METAINFER_WORKSPACE").stdin(Stdio::null());
    command
}

pub struct Gateway {
    pub client: Client,
    pub process: Process,
    pub directory: TempDir,
}

impl Gateway {
    pub fn start(config: &str) -> Self {
        Self::start_with(config, |_, _| {})
    }

    /// A gateway whose one model is called `mother`. `settings` are its top-level keys.
    pub fn start_proxy(url: &str, settings: &str) -> Self {
        Self::start(&format!("{settings}\n{}", format_table("mother", url)))
    }

    pub fn start_with_env(config: &str, variables: &[(&str, &str)]) -> Self {
        Self::start_with(config, |_, command| {
            command.envs(variables.iter().copied());
        })
    }

    /// `prepare` may add files to the config's directory, and arguments or variables to the command.
    pub fn start_with(config: &str, prepare: impl FnOnce(&Path, &mut Command)) -> Self {
        let directory = tempfile::tempdir().unwrap();
        std::fs::write(directory.path().join("metainfer.toml"), config).unwrap();
        let mut command = metainfer(directory.path());
        command.args(["serve", "--config", "metainfer.toml"]).stdout(Stdio::piped());
        command.stderr(std::fs::File::create(directory.path().join("log")).unwrap());
        prepare(directory.path(), &mut command);
        let (process, client) = Process::serve(&mut command);
        Self { client, process, directory }
    }

    pub fn post_chat(&self, text: &str, stream: bool) -> HttpResponse {
        self.client.post(CHAT, &build_chat(text, stream))
    }

    /// Sends `start` as the beginning of a body of `length` bytes, and reads nothing.
    pub fn open_post(&self, path: &str, length: usize, start: &str) -> TcpStream {
        let head = format!("POST {path} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\ncontent-length: {length}");
        self.client.raw(&format!("{head}\r\n\r\n{start}"))
    }

    /// The lines of the raw HTTP response, as they arrive.
    pub fn stream_lines(&self, path: &str, body: &Value) -> impl Iterator<Item = String> + use<> {
        let body = body.to_string();
        BufReader::new(self.open_post(path, body.len(), &body)).lines().map(Result::unwrap)
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.client.0)
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.directory.path().join("log")).unwrap()
    }
}

pub fn format_table(name: &str, url: &str) -> String {
    format!("[models.{name}]\nurl = {url:?}\n")
}

pub fn build_chat(text: &str, stream: bool) -> Value {
    json!({"messages": [{"role": "user", "content": text}], "stream": stream})
}

pub fn merge_fields(mut request: Value, fields: Value) -> Value {
    request.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    request
}

#[track_caller]
pub fn get_content(response: &HttpResponse) -> String {
    response.json()["choices"][0]["message"]["content"].as_str().unwrap().to_owned()
}

pub fn get_prompt(received: &RecordedRequest) -> &str {
    received.body["messages"][0]["content"].as_str().unwrap()
}

#[derive(Clone, Debug)]
pub struct RecordedRequest {
    pub path: String,
    pub headers: HeaderMap,
    pub body: Value,
}

/// A server on loopback. Dropping it closes its connections, as a crash would.
pub struct MockUpstream {
    pub url: String,
    requests: Arc<Mutex<Vec<RecordedRequest>>>,
    _site: Site,
}

impl MockUpstream {
    /// Like a bare vLLM, it lists `model` and has no health route.
    pub fn start(model: &str, handler: impl Fn(&RecordedRequest) -> Response + Send + Sync + 'static) -> Self {
        Self::with_routes(model, Router::new(), handler)
    }

    pub fn with_text(model: &str, text: &str) -> Self {
        let text = text.to_owned();
        Self::start(model, move |received| text_response(received, &text))
    }

    pub fn with_routes(
        model: &str,
        routes: Router,
        handler: impl Fn(&RecordedRequest) -> Response + Send + Sync + 'static,
    ) -> Self {
        let (requests, handler) = (Arc::<Mutex<Vec<RecordedRequest>>>::default(), Arc::new(handler));
        let record = requests.clone();
        let generate = post(async move |uri: Uri, headers: HeaderMap, body: Bytes| {
            let received =
                RecordedRequest { path: uri.path().into(), headers, body: serde_json::from_slice(&body).unwrap() };
            record.lock().unwrap().push(received.clone());
            handler(&received)
        });
        let models = Json(json!({"object": "list", "data": [{"id": model, "object": "model"}]}));
        let routes = routes.route("/v1/models", get(models)).route(CHAT, generate.clone());
        let routes = routes.route(COMPLETIONS, generate).layer(DefaultBodyLimit::disable());

        let site = Site::start(routes);
        Self { url: site.url.clone(), requests, _site: site }
    }

    pub fn requests(&self) -> Vec<RecordedRequest> {
        self.requests.lock().unwrap().clone()
    }

    pub fn get_last_body(&self) -> Value {
        self.requests().pop().unwrap().body
    }
}

/// A chat completion, streamed one word per chunk if the request sets `stream`.
pub fn text_response(received: &RecordedRequest, text: &str) -> Response {
    let words: Vec<_> = text.split_inclusive(' ').collect();
    let usage = json!({"prompt_tokens": 7, "completion_tokens": words.len(), "total_tokens": 7 + words.len()});
    let deltas = words.iter().map(|word| json!({"content": word})).collect();
    let message = json!({"role": "assistant", "content": text});
    build_response(received, message, deltas, json!({"finish_reason": "stop"}), usage)
}

/// `message`, or its `deltas` if the request sets `stream`. `ending` has the fields of the choice that finishes.
pub fn build_response(
    received: &RecordedRequest,
    message: Value,
    deltas: Vec<Value>,
    ending: Value,
    usage: Value,
) -> Response {
    let model = &received.body["model"];
    if received.body["stream"] != true {
        let choice = merge_fields(json!({"index": 0, "message": message}), ending);
        let reply = json!({
            "id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": model, "choices": [choice], "usage": usage,
        });
        return Json(reply).into_response();
    }
    let deltas = [json!({"role": "assistant", "content": ""})].into_iter().chain(deltas);
    let mut chunks: Vec<_> = deltas.map(|delta| chunk(model, delta, None)).collect();
    let mut last = chunk(model, json!({}), None);
    last["choices"][0] = merge_fields(last["choices"][0].take(), ending);
    chunks.push(last.clone());
    if received.body["stream_options"]["include_usage"] == true {
        (last["choices"], last["usage"]) = (json!([]), usage);
        chunks.push(last);
    }
    events(stream::iter(chunks.iter().map(event).chain([DONE.to_owned()]).collect::<Vec<_>>()))
}

pub fn chunk(model: &Value, delta: Value, finish_reason: Option<&str>) -> Value {
    let choice = json!({"index": 0, "delta": delta, "finish_reason": finish_reason});
    json!({"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": model, "choices": [choice]})
}

pub fn event(data: &Value) -> String {
    format!("data: {data}\n\n")
}

pub fn content_event(text: &str) -> String {
    event(&chunk(&json!("theirs"), json!({"content": text}), None))
}

pub fn events(fragments: impl Stream<Item = String> + Send + 'static) -> Response {
    ([("content-type", "text/event-stream")], Body::from_stream(fragments.map(Ok::<_, Infallible>))).into_response()
}

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(future)
}

/// Sets a stop flag on drop, so that worker threads also exit when the test panics.
pub struct SetOnDrop<'a>(pub &'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}
