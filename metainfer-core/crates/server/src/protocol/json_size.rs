//! Estimates the memory of a request's JSON before it is parsed or copied. `[0,0,0]` takes 36 times its size parsed.

use serde_json::{Map, Value};

use crate::protocol::body::{Arguments, Content, Message, RequestBody, Tool};
use crate::protocol::error::ApiError;

/// A container also allocates unused capacity, and an object a hash table.
const CONTAINER_WEIGHT: usize = 3;

/// Counts the values and keys of a JSON text by the punctuation before them. That includes a string that starts as an
/// array or an object, such as the `arguments` of a tool call, since it may be parsed too.
#[derive(Default)]
pub(crate) struct ValueCounter {
    pub count: usize,
    state: State,
    is_escaped: bool,
    /// What follows the backslash of an unfinished escape.
    escape: Vec<u8>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    OutsideString,
    /// In a string that has only white space so far.
    StringStart,
    PlainString,
    JsonString,
}

impl ValueCounter {
    pub fn count_text(json: &[u8]) -> usize {
        let mut counter = Self::default();
        counter.read(json);
        counter.count
    }

    pub fn read(&mut self, chunk: &[u8]) {
        for &byte in chunk {
            match byte {
                _ if self.is_escaped => self.read_escaped(byte),
                b'"' if self.state == State::OutsideString => self.state = State::StringStart,
                b'"' => self.state = State::OutsideString,
                b'\\' => self.is_escaped = true,
                _ => self.read_unescaped(byte),
            }
        }
    }

    fn read_escaped(&mut self, byte: u8) {
        self.escape.push(byte);
        let decoded = match &self.escape[..] {
            [b'u', digits @ ..] if digits.len() < 4 => return,
            [b'u', digits @ ..] => u8::from_str_radix(&String::from_utf8_lossy(digits), 16).unwrap_or(0),
            b"n" | b"r" | b"t" => b' ',
            _ => 0,
        };
        self.is_escaped = false;
        self.escape.clear();
        self.read_unescaped(decoded);
    }

    fn read_unescaped(&mut self, byte: u8) {
        if self.state == State::StringStart && !byte.is_ascii_whitespace() {
            self.state = if matches!(byte, b'[' | b'{') { State::JsonString } else { State::PlainString };
        }
        self.count += usize::from(self.state != State::PlainString && matches!(byte, b'[' | b'{' | b',' | b':'));
    }
}

/// Rejects a body whose JSON values would use too much memory when copied into the chat template's context.
pub(crate) fn check_copied_values(body: &RequestBody) -> Result<(), ApiError> {
    /// Each copy of a value takes about a hundred bytes.
    const MAX_COPIED_VALUES: usize = 1_500_000;
    /// Besides one for each choice: the body itself, and the stages of the template's context.
    const COPY_COUNT: usize = 4;
    /// These become compact lists of numbers.
    const COMPACT_FIELDS: [&str; 2] = ["prompt", "logit_bias"];

    let fields =
        body.extra.as_object().into_iter().flatten().filter(|(key, _)| !COMPACT_FIELDS.contains(&key.as_str()));
    let count = fields.map(|(key, value)| count_values(key, value)).sum::<usize>()
        + body.messages.iter().flatten().map(count_message_values).sum::<usize>()
        + body.tools.iter().flatten().map(count_tool_values).sum::<usize>();
    let choice_count = body.extra["n"].as_f64().unwrap_or(1.0).clamp(1.0, 128.0) as usize;
    let limit = MAX_COPIED_VALUES / (COPY_COUNT + choice_count);
    if count > limit {
        let message = format!(
            "the request has {count} JSON values, including those in `arguments`, and the limit for `n` = \
             {choice_count} is {limit}"
        );
        return Err(ApiError::new(413, "body_too_large", message));
    }
    Ok(())
}

/// A typed scalar is counted by its placeholder in `extra`.
fn count_message_values(message: &Message) -> usize {
    let mut count = count_values("", &message.extra);
    if let Some(Content::Parts(parts)) = &message.content {
        count += parts.iter().map(|part| count_values("", &part.extra)).sum::<usize>();
    }
    for call in message.tool_calls.iter().flatten() {
        count += count_values("", &call.extra);
        let Some(function) = &call.function else { continue };
        count += count_values("", &function.extra);
        count += match &function.arguments {
            Some(Arguments::Text(text)) => count_embedded_values(text),
            Some(Arguments::Parsed(value)) => count_values("", value),
            None => 0,
        };
    }
    count
}

fn count_tool_values(tool: &Tool) -> usize {
    let functions = tool.function.iter();
    let schemas = functions.clone().flat_map(|function| function.parameters.iter().flat_map(Map::values));
    let values = [&tool.extra].into_iter().chain(functions.map(|function| &function.extra)).chain(schemas);
    values.map(|value| count_values("", value)).sum()
}

fn count_embedded_values(json: &str) -> usize {
    ValueCounter::count_text(json.as_bytes()) * CONTAINER_WEIGHT / 2
}

fn count_values(key: &str, value: &Value) -> usize {
    match value {
        Value::Array(items) => CONTAINER_WEIGHT + items.iter().map(|item| count_values("", item)).sum::<usize>(),
        Value::Object(members) => {
            CONTAINER_WEIGHT + members.iter().map(|(key, member)| count_values(key, member)).sum::<usize>()
        }
        Value::String(text) if matches!(key, "arguments" | "guided_json" | "json" | "json_schema" | "schema") => {
            1 + count_embedded_values(text)
        }
        _ => 1,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_only_json_strings_at_any_chunk_boundary() {
        for (text, expected) in [
            (r#"{"a,:": ["\"[{,\\", 1, {"b": 2}]}"#, 7),
            (r#"["{\"a\": [0,0]}", "a,b"]"#, 6),
            (r#"" \n\u0020\u005b0\u002C0,0]""#, 3),
        ] {
            for index in 0..text.len() {
                let mut counter = ValueCounter::default();
                counter.read(&text.as_bytes()[..index]);
                counter.read(&text.as_bytes()[index..]);
                assert_eq!(counter.count, expected, "{text} split at {index}");
            }
        }
    }
}
