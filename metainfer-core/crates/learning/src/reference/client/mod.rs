//! Client for an OpenAI-compatible candidate or reference server. All responses are treated as untrusted.

mod response;

use std::io::{BufRead, BufReader, Read};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use metainfer_server::ApiKey;
use metainfer_util::secrets::remove_userinfo_and_query;
use metainfer_util::stop::POLL;
use metainfer_util::text::truncate_to_line;
use metainfer_util::{StopFlag, http, sse};
use serde_json::{Value, json};
use ureq::http::{Request, Response, Uri};
use ureq::{Agent, Body};

pub(crate) use self::response::CompletionResponse;
use super::cases::TOP_LOGPROBS;

/// Maximum length of a response body quoted in an error message.
const MAX_EXCERPT_CHARS: usize = 300;
const COMPLETIONS_PATH: &str = "/v1/completions";
const CHAT_PATH: &str = "/v1/chat/completions";
/// A large model on a CPU takes minutes to prefill a long prompt.
pub(crate) const DEFAULT_REQUEST_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_RESPONSE_BYTES: u64 = 16 << 20;

/// A failed request.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ClientError {
    #[error("it was stopped")]
    Stopped,
    #[error("no response was received: {0}")]
    NoResponse(String),
    #[error("it responded with status {status}: {body}")]
    Status { status: u16, body: String },
    /// `summary` quotes neither the request nor the response.
    #[error("{summary}: {excerpt}")]
    Malformed { summary: &'static str, excerpt: String },
}

impl ClientError {
    fn malformed(summary: &'static str, response_body: impl ToString) -> Self {
        Self::Malformed { summary, excerpt: truncate_to_line(response_body.to_string().trim(), MAX_EXCERPT_CHARS) }
    }

    /// A summary that contains no server-controlled text.
    pub(crate) fn summarize(&self) -> String {
        match self {
            Self::Stopped | Self::NoResponse(_) => "no response was received".into(),
            Self::Status { status, .. } => format!("it responded with status {status}"),
            Self::Malformed { summary, .. } => (*summary).into(),
        }
    }
}

/// `Display` gives its address without any password.
#[derive(Clone, derive_more::Display)]
#[display("{}", remove_userinfo_and_query(base_url))]
pub(crate) struct Client {
    agent: Agent,
    base_url: String,
    key: Option<ApiKey>,
    /// The first entry of `/v1/models`.
    model: Value,
    stop: StopFlag,
}

impl Client {
    /// `url` may end in `/v1`. The error says what is wrong with it.
    pub(crate) fn new(url: &str, key: Option<&ApiKey>, timeout: Duration) -> Result<Self, String> {
        let base_url = url.trim().trim_end_matches('/');
        let base_url = base_url.strip_suffix("/v1").unwrap_or(base_url);
        let is_http_url = |uri: Uri| matches!(uri.scheme_str(), Some("http" | "https")) && uri.query().is_none();
        if !base_url.parse().is_ok_and(is_http_url) {
            return Err("it must be an address such as http://127.0.0.1:8000, with no query".into());
        }
        let config = http::create_config_builder()
            .timeout_connect(Some(Duration::from_secs(30)))
            .timeout_global(Some(http::clamp_timeout(timeout)));
        let (agent, stop) = (config.build().new_agent(), StopFlag::default());
        Ok(Self { agent, base_url: base_url.into(), key: key.cloned(), model: Value::Null, stop })
    }

    /// Returns a client whose requests end once `stop` is set, and name the server's model, as some servers require.
    pub(crate) fn fetch_model_info(&self, stop: &StopFlag) -> Result<Self, ClientError> {
        let client = Self { stop: stop.clone(), ..self.clone() };
        let list = client.execute("/v1/models", None, read_json)?;
        match &list["data"][0] {
            model if model["id"].is_string() => Ok(Self { model: model.clone(), ..client }),
            _ => Err(ClientError::malformed("/v1/models lists no model", list)),
        }
    }

    pub(crate) fn get_api_key(&self) -> Option<&ApiKey> {
        self.key.as_ref()
    }

    /// The server's context length, if it reports one.
    pub(crate) fn get_context_length(&self) -> Option<usize> {
        let (as_vllm, as_llama_cpp) = (&self.model["max_model_len"], &self.model["meta"]["n_ctx"]);
        as_vllm.as_u64().or(as_llama_cpp.as_u64()).and_then(|tokens| usize::try_from(tokens).ok())
    }

    /// A request for `tokens` greedy tokens, with `fields` added. Overrides the model's default sampling settings.
    pub(crate) fn build_request(&self, tokens: usize, fields: Value) -> Value {
        let mut body = json!({"model": self.model["id"], "max_tokens": tokens, "temperature": 0,
            "repetition_penalty": 1, "ignore_eos": true});
        for (key, value) in fields.as_object().into_iter().flatten() {
            body[key] = value.clone();
        }
        body
    }

    /// The greedy continuation of `prompt`, with log-probabilities.
    pub(crate) fn generate_greedy(&self, prompt: &[u32], steps: usize) -> Result<CompletionResponse, ClientError> {
        self.complete(steps, json!({"prompt": prompt, "logprobs": TOP_LOGPROBS, "return_tokens_as_token_ids": true}))
    }

    /// Requests `tokens` greedy tokens, and reads the complete response, streamed or not.
    /// It is a chat request if `fields` has `messages`.
    pub(crate) fn complete(&self, tokens: usize, fields: Value) -> Result<CompletionResponse, ClientError> {
        let route = if fields["messages"].is_null() { COMPLETIONS_PATH } else { CHAT_PATH };
        let body = self.build_request(tokens, fields);
        let is_streamed = body["stream"] == true;
        self.execute(route, Some(body.to_string()), move |response_body| match is_streamed {
            true => CompletionResponse::from_events(read_events(response_body)),
            false => CompletionResponse::from_json(&read_json(response_body)?),
        })
    }

    /// Streams a completion, and also returns when its first text arrived. Events without text are ignored, because a
    /// server can send one before doing any work.
    pub(crate) fn send_timed(&self, body: &Value) -> Result<(CompletionResponse, Option<Instant>), ClientError> {
        self.execute(COMPLETIONS_PATH, Some(body.to_string()), |response_body| {
            let mut first_text_at = None;
            let response = CompletionResponse::from_events(read_events(response_body).inspect(|event| {
                if first_text_at.is_none() && event.as_deref().is_ok_and(has_text) {
                    first_text_at = Some(Instant::now());
                }
            }));
            Ok((response?, first_text_at))
        })
    }

    /// Reads the first event of a streamed completion, then disconnects.
    pub(crate) fn send_and_disconnect(&self, tokens: usize, fields: Value) -> Result<(), ClientError> {
        self.execute(COMPLETIONS_PATH, Some(self.build_request(tokens, fields).to_string()), |response_body| {
            let first_event = read_events(response_body).next();
            first_event.ok_or_else(|| ClientError::malformed("the stream is empty", ""))?.map(drop)
        })
    }

    /// Posts any text as a completion request. `Ok` means that it was accepted.
    pub(crate) fn post_raw_body(&self, body: String) -> Result<(), ClientError> {
        self.execute(COMPLETIONS_PATH, Some(body), |_| Ok(()))
    }

    /// Runs on a separate thread, because a blocking socket read cannot poll the stop flag.
    fn execute<T: Send + 'static>(
        &self,
        route: &str,
        body: Option<String>,
        read: impl FnOnce(Box<dyn Read>) -> Result<T, ClientError> + Send + 'static,
    ) -> Result<T, ClientError> {
        let mut request = Request::builder().uri(format!("{}{route}", self.base_url));
        if let Some(key) = &self.key {
            request = request.header("authorization", format!("Bearer {}", key.secret()));
        }
        let agent = self.agent.clone();
        let send = move || -> Result<Response<Body>, ureq::Error> {
            match body {
                Some(body) => agent.run(request.method("POST").header("content-type", "application/json").body(body)?),
                None => agent.run(request.body(())?),
            }
        };
        let (sender, outcome) = mpsc::channel();
        let exchange = move || sender.send(send().map_err(no_response).and_then(check_status).and_then(read));
        std::thread::Builder::new().name("metainfer-request".into()).spawn(exchange).map_err(no_response)?;
        loop {
            match outcome.recv_timeout(POLL) {
                _ if self.stop.is_stopped() => return Err(ClientError::Stopped),
                Ok(outcome) => return outcome,
                Err(RecvTimeoutError::Timeout) => {}
                Err(error @ RecvTimeoutError::Disconnected) => return Err(no_response(error)),
            }
        }
    }
}

fn has_text(event: &str) -> bool {
    parse(event).is_ok_and(|event| event["choices"][0]["text"].as_str().is_some_and(|text| !text.is_empty()))
}

fn no_response(error: impl ToString) -> ClientError {
    ClientError::NoResponse(error.to_string())
}

fn check_status(response: Response<Body>) -> Result<Box<dyn Read>, ClientError> {
    let status = response.status().as_u16();
    let body = response.into_body().into_reader().take(MAX_RESPONSE_BYTES);
    if status == 200 {
        return Ok(Box::new(body));
    }
    Err(ClientError::Status {
        status,
        body: truncate_to_line(read_text(body).unwrap_or_default().trim(), MAX_EXCERPT_CHARS),
    })
}

fn read_text(mut response_body: impl Read) -> Result<String, ClientError> {
    let mut bytes = Vec::new();
    response_body.read_to_end(&mut bytes).map_err(no_response)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

fn read_json(response_body: Box<dyn Read>) -> Result<Value, ClientError> {
    parse(&read_text(response_body)?)
}

fn parse(text: &str) -> Result<Value, ClientError> {
    // Python serializes these as bare literals, which is invalid JSON.
    let has_nan = ["NaN", "Infinity"].iter().any(|word| text.contains(word));
    let summary = if has_nan { response::NON_FINITE_LOGPROB } else { "the reply is not JSON" };
    serde_json::from_str(text).map_err(|_| ClientError::malformed(summary, text))
}

/// The data of each server-sent event.
fn read_events(response_body: Box<dyn Read>) -> impl Iterator<Item = Result<String, ClientError>> {
    BufReader::new(response_body).lines().filter_map(|line| match line {
        Ok(line) => Some(Ok(sse::parse_data_line(&line)?.to_owned())),
        Err(error) => Some(Err(no_response(error))),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn display_omits_credentials_and_v1_suffix() {
        let client = Client::new("http://me:p%40ss@127.0.0.1:9/base/v1/", None, DEFAULT_REQUEST_TIMEOUT).unwrap();
        assert_eq!(client.to_string(), "http://127.0.0.1:9/base");
        assert_eq!(remove_userinfo_and_query("https://me:a@b/c@host/x?key=secret"), "https://host/x");
        assert_eq!(remove_userinfo_and_query("me:secret@host"), "host");
    }

    #[test]
    fn rejects_non_http_urls_and_queries() {
        for url in ["127.0.0.1:8000", "ftp://127.0.0.1", "http://127.0.0.1/?key=1", "http://", ""] {
            assert!(Client::new(url, None, DEFAULT_REQUEST_TIMEOUT).is_err(), "{url}");
        }
    }
}
