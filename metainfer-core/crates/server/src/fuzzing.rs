//! Fuzz targets for `fuzz/`: each runs one parser and asserts its invariants. Built only for tests and fuzzing.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;

use metainfer_util::sse::{DONE, Parser};
use serde_json::{Value, json};

use crate::Config;
use crate::endpoint::{Address, file};
use crate::policy::{Policy, SystemPolicy};
use crate::protocol::ApiFormat;
use crate::protocol::body::{RequestBody, Role};
use crate::protocol::output::Batch;
use crate::protocol::request::Endpoint;
use crate::remote::upstream_error::UpstreamError;
use crate::tool_parser::{Enforcement, InputState, StreamParser, Syntax, ToolSet};
use crate::upstream::decoder::Decoder;
use crate::upstream::rename::push_renamed;

/// The first line of `input` selects the parser for the remaining bytes. Returns whether it accepted them.
pub fn parse(input: &[u8]) -> bool {
    let mut sections = input.splitn(2, |&byte| byte == b'\n');
    let (Some(name), Some(bytes)) = (sections.next(), sections.next()) else { return false };
    let text = &*String::from_utf8_lossy(bytes);
    match name {
        b"responses" => fuzz_request(ApiFormat::Responses, bytes),
        b"messages" => fuzz_request(ApiFormat::Anthropic, bytes),
        b"chat" => fuzz_request(ApiFormat::OpenAi(Endpoint::Chat), bytes),
        b"events" => fuzz_events(bytes),
        b"json-calls" => fuzz_tool_calls(Syntax::Json, text),
        b"xml-calls" => fuzz_tool_calls(Syntax::Xml, text),
        b"config" => Config::from_text(text, "no-such-directory", |_| Some("value".to_owned())).is_ok(),
        b"endpoint" => file::parse(Path::new("file"), bytes).is_ok(),
        b"host" => fuzz_host(text),
        _ => false,
    }
}

fn has_late_system_role(body: &RequestBody) -> bool {
    body.messages.iter().flatten().skip(1).any(|message| message.role == Some(Role::System))
}

fn fuzz_request(format: ApiFormat, bytes: &[u8]) -> bool {
    let Ok((original, _)) = format.parse_request(bytes, String::new()) else { return false };
    assert!(matches!(format, ApiFormat::OpenAi(_)) || !has_late_system_role(&original.body));
    [SystemPolicy::Keep, SystemPolicy::Prepend, SystemPolicy::Strip, SystemPolicy::Replace].into_iter().all(|system| {
        let policy = Policy {
            system,
            system_prompt: Some("ours".into()),
            stop: vec!["\nUser:".into()],
            max_output_tokens: Some(9),
        };
        let mut request = original.clone();
        if policy.apply(&mut request).is_err() {
            return false;
        }
        assert!(system == SystemPolicy::Keep || !has_late_system_role(&request.body));
        assert!(request.body.read_max_tokens().unwrap().unwrap() <= 9);
        true
    })
}

/// Runs an upstream stream through SSE parsing, model renaming, and translation to both formats.
fn fuzz_events(bytes: &[u8]) -> bool {
    let split = |size: usize| {
        let (mut parser, mut payloads) = (Parser::default(), Vec::new());
        for chunk in bytes.chunks(size) {
            let _ = parser.push(chunk, |event| {
                payloads.push(event.data.into_owned());
                ControlFlow::<()>::Continue(())
            });
        }
        payloads
    };
    let payloads = split(usize::MAX);
    assert_eq!(payloads, split(1));
    for data in &payloads {
        UpstreamError::find_in_document(data);
        let mut renamed = String::new();
        push_renamed(&mut renamed, data, r#""ours""#);
        if let Ok(Value::Object(mut before)) = serde_json::from_str(data) {
            let Ok(Value::Object(mut after)) = serde_json::from_str(&renamed) else {
                panic!("invalid JSON: {renamed}")
            };
            before.remove("model");
            after.remove("model");
            assert_eq!(before, after);
        }
    }
    let last_events = [ApiFormat::Responses, ApiFormat::Anthropic].map(|format| {
        let tools =
            if format == ApiFormat::Responses { json!([{"type": "custom", "name": "patch"}]) } else { json!([]) };
        let request =
            json!({"stream": true, "input": "", "messages": [{"role": "user", "content": ""}], "tools": tools});
        let (request, mut encoder) = format.convert_request(request).unwrap();
        let mut decoder = Decoder::new(&request, None);
        payloads.iter().take_while(|data| *data != DONE).for_each(|data| decoder.push_document(data));
        let Batch { payload, end } = decoder.take_batch();
        let (text, _) = encoder.encode_batch(Batch { payload, end: end.or(Some(Ok(()))) });
        text.lines().rev().find_map(|line| line.strip_prefix("event: ")).unwrap().to_owned()
    });
    match last_events.each_ref().map(String::as_str) {
        ["response.completed" | "response.incomplete", "message_stop"] => true,
        ["response.failed", "error"] => false,
        other => panic!("the streams ended with {other:?}"),
    }
}

/// Reasoning, content and calls are the same for one chunk and for one chunk per character.
fn fuzz_tool_calls(syntax: Syntax, text: &str) -> bool {
    let edit =
        json!({"properties": {"path": {"type": "string"}, "line": {"type": "integer"}, "more": {"type": "object"}}});
    let mut has_calls = false;
    for (in_reasoning, parallel, state) in [(false, true, InputState::Complete), (true, false, InputState::Truncated)] {
        let parameters = [("edit".to_owned(), edit.clone())].into_iter().collect();
        let tools = Some(Arc::new(ToolSet { syntax, parameters, parallel, enforcement: Enforcement::None }));
        let expected = StreamParser::new(in_reasoning, tools.clone()).push(text, state);
        assert_eq!(
            StreamParser::new(in_reasoning, tools).parse_chunks(text.split_inclusive(|_| true), state),
            expected
        );
        assert!(
            expected.calls.iter().all(|call| serde_json::from_str::<serde::de::IgnoredAny>(&call.arguments).is_ok())
        );
        has_calls |= !expected.calls.is_empty();
    }
    has_calls
}

/// An accepted address is a valid URL, and round-trips through `Display`.
fn fuzz_host(text: &str) -> bool {
    let mut fields = text.split('\n');
    let [host, port, scheme] = [(); 3].map(|()| fields.next().unwrap_or_default());
    let Ok(address) = Address::from_form(host, port, scheme) else { return false };
    let url = address.to_string();
    assert_eq!(url.parse::<hyper::Uri>().unwrap().host(), Some(address.host()));
    assert_eq!(url.parse(), Ok(address));
    true
}

#[test]
fn parsers_accept_every_fuzz_seed() {
    let seeds: Vec<_> =
        std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../../fuzz/seeds")).unwrap().collect();
    assert!(seeds.len() >= 9);
    for seed in seeds {
        let path = seed.unwrap().path();
        assert!(parse(&std::fs::read(&path).unwrap()), "{}", path.display());
    }
}
