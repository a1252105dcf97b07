//! Benchmark workloads: the built-in mix, or a user's file of requests.

use std::fs::File;
use std::io::Read;
use std::num::NonZero;
use std::path::{Path, PathBuf};

use metainfer_engine::Request;
use metainfer_server::openai;
use metainfer_server::request::Endpoint;
use metainfer_util::text::{decode, describe_json_error};
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

const MAX_BYTES: u64 = 16 << 20;
const MAX_REQUESTS: usize = 1000;
const MAX_TOKENS: usize = 8192;
/// Output length of a request without `max_tokens`.
const DEFAULT_TOKENS: usize = 64;
const DEFAULT_CONCURRENCY: usize = 4;
/// Prompt and output lengths: short questions, longer documents, and outputs that finish at different times.
const DEFAULT_LENGTHS: [(usize, usize); 8] =
    [(32, 32), (192, 16), (48, 24), (96, 32), (24, 16), (64, 24), (128, 16), (32, 32)];
/// Entries of `DEFAULT_LENGTHS` whose outputs copy from the prompt, as in coding tools, to exercise speculation.
const REPETITIVE_INDEXES: [usize; 2] = [3, 5];
/// Keys that determine a request's cost. Sampling and stop options are dropped, so that outputs can be verified.
const WORK_KEYS: [&str; 6] = ["prompt", "messages", "max_tokens", "max_completion_tokens", "n", "chat_template_kwargs"];

/// The requests that a server is timed on. The default is eight of mixed lengths, four at a time.
#[derive(Clone, Debug, PartialEq)]
pub struct Workload {
    pub(super) items: Vec<Item>,
    pub(super) concurrency: usize,
    digest: String,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Item {
    pub prompt: PromptSource,
    pub tokens: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum PromptSource {
    /// Synthetic prose of this many tokens.
    Prose(usize),
    /// One passage repeated up to this many tokens, so that the model continues the repetition.
    RepeatedPassage(usize),
    UserRequest(Box<Request>),
}

/// A file of requests that cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("cannot use {} as a workload: {reason}", path.display())]
pub struct WorkloadError {
    path: PathBuf,
    reason: String,
}

impl Default for Workload {
    fn default() -> Self {
        let source = |index| {
            if REPETITIVE_INDEXES.contains(&index) { PromptSource::RepeatedPassage } else { PromptSource::Prose }
        };
        let items =
            (0..).zip(DEFAULT_LENGTHS).map(|(index, (prompt, tokens))| Item { prompt: source(index)(prompt), tokens });
        Self { items: items.collect(), concurrency: DEFAULT_CONCURRENCY, digest: "default2".into() }
    }
}

impl Workload {
    /// Reads OpenAI request bodies, for chat or completions: JSON lines, an array, or a file for the Batch API.
    /// It takes up to 16 MiB and 1,000 completions of up to 8,192 tokens.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, WorkloadError> {
        let mut bytes = Vec::new();
        let read = File::open(&path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
        let parsed = read.map_err(|error| error.to_string()).and_then(|_| Self::parse(&bytes));
        parsed.map_err(|reason| WorkloadError { path: path.as_ref().into(), reason })
    }

    /// Sets the number of concurrent requests. The default is 4.
    #[must_use]
    pub fn at_once(self, requests: NonZero<usize>) -> Self {
        Self { concurrency: requests.get(), ..self }
    }

    /// Identifies the workload regardless of file formatting. It reveals nothing about the prompts.
    pub fn id(&self) -> String {
        format!("{}-x{}", self.digest, self.concurrency.min(self.items.len()))
    }

    fn parse(bytes: &[u8]) -> Result<Self, String> {
        if bytes.len() as u64 > MAX_BYTES {
            return Err(format!("it is larger than the limit of {} MiB", MAX_BYTES >> 20));
        }
        let text = decode(bytes).map_err(|error| error.to_string())?;
        let (mut items, mut digest, mut number) = (Vec::new(), Sha256::new(), 0);
        for value in serde_json::Deserializer::from_str(text).into_iter() {
            let bodies =
                match value.map_err(|error| format!("it is not JSON: {}", describe_json_error(text, &error)))? {
                    Value::Array(bodies) => bodies,
                    body => vec![body],
                };
            for body in bodies {
                number += 1;
                let normalized = normalize_body(body.get("body").unwrap_or(&body));
                digest.update(normalized.to_string());
                items.extend(parse_items(&normalized).map_err(|reason| format!("request {number}: {reason}"))?);
                if items.len() > MAX_REQUESTS {
                    return Err(format!("it asks for more than the limit of {MAX_REQUESTS} completions"));
                }
            }
        }
        if items.is_empty() {
            return Err("it holds no request".into());
        }
        let digest = format!("{:x}", digest.finalize())[..16].to_owned();
        Ok(Self { items, concurrency: DEFAULT_CONCURRENCY, digest })
    }
}

fn normalize_body(body: &Value) -> Value {
    let get_field = |key: &str| body.get(key).filter(|value| !value.is_null()).cloned();
    let normalized: Map<_, _> =
        WORK_KEYS.into_iter().filter_map(|key| Some((key.to_owned(), get_field(key)?))).collect();
    let mut normalized = Value::Object(normalized);
    if normalized["max_tokens"].is_null() {
        normalized["max_tokens"] = json!(DEFAULT_TOKENS);
    }
    // The chat template renders tools into the prompt, so they add to the cost.
    if let Some(tools) = get_field("tools")
        && let Value::Null | Value::Object(_) = normalized["chat_template_kwargs"]
    {
        normalized["chat_template_kwargs"]["tools"] = tools;
    }
    normalized
}

fn parse_items(normalized: &Value) -> Result<Vec<Item>, String> {
    let endpoint = match (normalized.get("messages"), normalized.get("prompt")) {
        (Some(_), _) => Endpoint::Chat,
        (None, Some(_)) => Endpoint::Completions,
        (None, None) => return Err("it has neither `messages` nor `prompt`".into()),
    };
    let item = |request: Request| match request.max_tokens.unwrap_or(DEFAULT_TOKENS) {
        tokens @ 1..=MAX_TOKENS => Ok(Item { prompt: PromptSource::UserRequest(request.into()), tokens }),
        tokens => Err(format!("`max_tokens` must be from 1 to {MAX_TOKENS}, not {tokens}")),
    };
    openai::requests(endpoint, normalized.to_string().as_bytes())?.into_iter().map(item).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const CHAT: &str = r#"{"model": "m", "messages": [{"role": "user", "content": "你好"}], "temperature": 0.7}"#;
    const TEXT: &str = r#"{"prompt": "Once", "max_tokens": 5, "n": 2, "stream": true}"#;

    #[test]
    fn json_lines_array_and_batch_file_parse_identically() {
        let clean = Workload::parse(format!("{CHAT}\n{TEXT}\n").as_bytes()).unwrap();
        assert_eq!(clean.items.iter().map(|item| item.tokens).collect::<Vec<_>>(), [64, 5, 5]);
        for contents in [
            format!("\u{feff}{CHAT}\r\n\r\n{TEXT}"),
            format!("[\n  {CHAT},\n  {TEXT}\n]"),
            format!("{{\"custom_id\": \"a\", \"body\": {CHAT}}}\n{{\"url\": \"/v1/completions\", \"body\": {TEXT}}}"),
        ] {
            assert_eq!(Workload::parse(contents.as_bytes()).as_ref(), Ok(&clean), "{contents}");
        }
        assert_ne!(clean.id(), Workload::parse(CHAT.as_bytes()).unwrap().id());
        assert_ne!(clean.id(), clean.clone().at_once(NonZero::<usize>::MIN).id());
    }

    #[test]
    fn tools_count_as_part_of_the_prompt() {
        let workload = Workload::parse(CHAT.replace("\"model\"", "\"tools\": [{}], \"model\"").as_bytes()).unwrap();
        let PromptSource::UserRequest(request) = &workload.items[0].prompt else { panic!("{workload:?}") };
        assert_eq!(request.template_variables["tools"], json!([{}]));
    }

    #[test]
    fn invalid_file_error_has_location_and_cause() {
        for (contents, cause) in [
            (b"\xff\xfe{\0".to_vec(), "line 1 is not UTF-8"),
            (format!("{CHAT}\n{{“prompt”: 1}}").into_bytes(), "line 2 column 2: `“` only looks like"),
            (b" \n[]".to_vec(), "no request"),
            (format!("{TEXT}\n{{\"prompt\": }}").into(), "line 2"),
            (format!("{TEXT}\n\"hello\"").into(), "request 2: it has neither"),
            (br#"{"messages": [{"role": "user"}]}"#.to_vec(), "content"),
            (br#"{"prompt": "a", "max_tokens": 9000}"#.to_vec(), "from 1 to 8192"),
            (TEXT.repeat(501).into(), "1000 completions"),
            (vec![b' '; (16 << 20) + 1], "16 MiB"),
        ] {
            let error = Workload::parse(&contents).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
