//! Parsing and formatting of server-sent events.

use std::borrow::Cow;
use std::fmt::{Display, Write};
use std::ops::ControlFlow;

/// The data of the event that ends an OpenAI stream.
pub const DONE: &str = "[DONE]";
pub const DONE_EVENT: &str = "data: [DONE]\n\n";
/// The log-probabilities of a long echoed prompt arrive as one event.
const MAX_EVENT_BYTES: usize = 16 << 20;
/// Buffers shrink to this capacity after a large event.
const RETAINED_CAPACITY: usize = 16 << 10;

/// Appends an event to `output`. `data` must be a single line, as compact JSON is.
pub fn append_event(output: &mut String, data: impl Display) {
    let _ = write!(output, "data: {data}\n\n");
}

/// `data` must be a single line.
pub fn format_event(data: impl Display) -> String {
    format!("data: {data}\n\n")
}

/// `name` and `data` must be single lines.
pub fn format_named_event(name: &str, data: impl Display) -> String {
    format!("event: {name}\ndata: {data}\n\n")
}

/// The trimmed value of a `data:` line, for streams that have one such line per event.
pub fn parse_data_line(line: &str) -> Option<&str> {
    line.strip_prefix("data:").map(str::trim)
}

#[derive(Debug, PartialEq, Eq)]
pub struct Event<'a> {
    /// Never empty. Lines are joined by spaces, which JSON treats like line feeds.
    pub data: Cow<'a, str>,
    /// Whether the event is named `error` or has an `error:` field.
    pub is_error: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("an event of more than {MAX_EVENT_BYTES} bytes")]
pub struct EventTooLarge;

/// Incremental parser. Chunks may end at any byte, and lines may end in LF, CRLF or CR.
#[derive(Default)]
pub struct Parser {
    partial_line: Vec<u8>,
    data: Vec<u8>,
    is_error: bool,
    is_after_carriage_return: bool,
}

impl Parser {
    /// Calls `on_event` for each event that `chunk` completes. A `Break` discards the rest of `chunk`.
    pub fn push<T>(
        &mut self,
        mut chunk: &[u8],
        mut on_event: impl FnMut(Event<'_>) -> ControlFlow<T>,
    ) -> Result<ControlFlow<T>, EventTooLarge> {
        while let Some(&first_byte) = chunk.first() {
            if std::mem::take(&mut self.is_after_carriage_return) && first_byte == b'\n' {
                chunk = &chunk[1..];
                continue;
            }
            let line_end = chunk.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
            let text = &chunk[..line_end.unwrap_or(chunk.len())];
            if self.data.len() + self.partial_line.len() + text.len() > MAX_EVENT_BYTES {
                return Err(EventTooLarge);
            }
            self.partial_line.extend_from_slice(text);
            let Some(line_end) = line_end else { break };
            (self.is_after_carriage_return, chunk) = (chunk[line_end] == b'\r', &chunk[line_end + 1..]);
            if !self.partial_line.is_empty() {
                self.finish_line();
            } else if let ControlFlow::Break(value) = self.finish_event(&mut on_event) {
                return Ok(ControlFlow::Break(value));
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    /// Call at the end of input: whether the stream lacks only the blank line after [`DONE`].
    pub fn has_unterminated_done(&mut self) -> bool {
        self.finish_line();
        self.data.trim_ascii() == DONE.as_bytes()
    }

    fn finish_line(&mut self) {
        let line = self.partial_line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.partial_line);
        // Older llama.cpp servers report failures in a non-standard field.
        let error = line.strip_prefix(b"error:");
        let name = line.strip_prefix(b"event:").map(<[u8]>::trim_ascii);
        self.is_error |= error.is_some() || name == Some(b"error");
        if let Some(data) = line.strip_prefix(b"data:").or(error) {
            self.data.extend_from_slice(data.trim_ascii());
            self.data.push(b' ');
        }
        self.partial_line.clear();
        self.partial_line.shrink_to(RETAINED_CAPACITY);
    }

    fn finish_event<T>(&mut self, on_event: &mut impl FnMut(Event<'_>) -> ControlFlow<T>) -> ControlFlow<T> {
        let is_error = std::mem::take(&mut self.is_error);
        let flow = match self.data.trim_ascii() {
            [] => ControlFlow::Continue(()),
            data => on_event(Event { data: String::from_utf8_lossy(data), is_error }),
        };
        self.data.clear();
        self.data.shrink_to(RETAINED_CAPACITY);
        flow
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_chunks<'a>(chunks: impl IntoIterator<Item = &'a [u8]>) -> Vec<(String, bool)> {
        let (mut parser, mut events) = (Parser::default(), Vec::new());
        for chunk in chunks {
            let flow = parser.push(chunk, |event| {
                events.push((event.data.into_owned(), event.is_error));
                ControlFlow::<()>::Continue(())
            });
            assert!(flow.unwrap().is_continue());
        }
        events
    }

    #[test]
    fn events_are_independent_of_line_endings_and_chunk_boundaries() {
        let stream = "\u{feff}data: {\"a\":\"你好\"}\n\n: ping\n\nid: 1\ndata:{\ndata: }\n\n\n\
                      event: error\ndata: no\n\nerror: {}\n\ndata: [DONE]\n\ndata: unfinished\n";
        let expected = [("{\"a\":\"你好\"}", false), ("{ }", false), ("no", true), ("{}", true), (DONE, false)];
        let expected = expected.map(|(data, is_error)| (data.to_owned(), is_error));
        for line_ending in ["\n", "\r\n", "\r"] {
            let stream = stream.replace('\n', line_ending).into_bytes();
            for index in 0..=stream.len() {
                assert_eq!(parse_chunks([&stream[..index], &stream[index..]]), expected, "{line_ending:?} {index}");
            }
        }
    }

    #[test]
    fn random_input_yields_the_same_single_line_events_for_any_chunk_size() {
        let parts: [&[u8]; 10] =
            [b"data:", b"data: x", b"\n", b"\n\n", b"\r", b"\r\n", b":", b" ", b"\xe4\xbd", b"event: error"];
        let (mut random, mut event_count) = (fastrand::Rng::with_seed(7), 0);
        for _ in 0..2000 {
            let stream: Vec<u8> = (0..30).flat_map(|_| random.choice(parts).unwrap()).copied().collect();
            let expected = parse_chunks([&stream[..]]);
            assert_eq!(parse_chunks(stream.chunks(random.usize(1..9))), expected, "{stream:?}");
            assert!(expected.iter().all(|(data, _)| !data.is_empty() && !data.contains(['\n', '\r'])));
            event_count += expected.len();
        }
        assert!(event_count > 1000);
    }

    #[test]
    fn unterminated_event_is_rejected_at_the_size_limit() {
        let (mut parser, line) = (Parser::default(), [b"data: ", &[b'x'; 1 << 20][..], b"\n"].concat());
        assert_eq!((0..20).position(|_| parser.push(&line, |_| ControlFlow::Break(())).is_err()), Some(15));
    }
}
