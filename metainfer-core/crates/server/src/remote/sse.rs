//! Reads the server-sent events of a streaming response in OpenAI's format.

use std::ops::ControlFlow;
use std::task::Poll;

use metainfer_util::sse::{DONE, Event, Parser};

use super::upstream_error::UpstreamError;
use super::{Reply, TransportError};

/// Events that have already arrived are read together, up to about this many bytes.
const MAX_BATCH_BYTES: usize = 16 << 10;

/// How a stream of chunks ended.
#[derive(Debug)]
pub(crate) enum StreamEnd {
    Done,
    Error(UpstreamError),
    Transport(TransportError),
}

pub(crate) struct EventReader {
    reply: Reply,
    parser: Parser,
}

impl EventReader {
    pub fn new(reply: Reply) -> Self {
        Self { reply, parser: Parser::default() }
    }

    /// Waits for an event or the end, and calls `on_event` with the data of each event that has arrived.
    pub async fn read_events(&mut self, mut on_event: impl FnMut(&str)) -> Option<StreamEnd> {
        let mut batch_bytes = 0;
        while batch_bytes < MAX_BATCH_BYTES {
            let chunk = match batch_bytes {
                0 => self.reply.next_chunk().await,
                _ => match self.reply.try_next_chunk() {
                    Poll::Ready(chunk) => chunk,
                    Poll::Pending => break,
                },
            };
            let chunk = match chunk {
                Ok(Some(chunk)) => chunk,
                Ok(None) if self.parser.has_unterminated_done() => return Some(StreamEnd::Done),
                Ok(None) => return Some(StreamEnd::Transport(TransportError::MissingDone)),
                Err(cause) => return Some(StreamEnd::Transport(cause)),
            };
            // Comments count too, or an endless run of them would hold back the chunks before it.
            batch_bytes += if batch_bytes > 0 { chunk.len() } else { 0 };
            let flow = self.parser.push(&chunk, |Event { data, is_error }| {
                detect_end(&data, is_error)?;
                batch_bytes += data.len();
                on_event(&data);
                ControlFlow::Continue(())
            });
            match flow {
                Ok(ControlFlow::Continue(())) => {}
                Ok(ControlFlow::Break(end)) => return Some(end),
                Err(error) => {
                    return Some(StreamEnd::Transport(TransportError::InvalidEvent { cause: error.to_string() }));
                }
            }
        }
        None
    }

    /// After [`StreamEnd::Done`], so that the connection can be used again.
    pub fn finish(self) {
        self.reply.finish();
    }
}

fn detect_end(data: &str, is_error: bool) -> ControlFlow<StreamEnd> {
    if data == DONE {
        return ControlFlow::Break(StreamEnd::Done);
    }
    let error =
        if is_error { Some(UpstreamError::parse(data.as_bytes())) } else { UpstreamError::find_in_document(data) };
    error.map_or(ControlFlow::Continue(()), |error| ControlFlow::Break(StreamEnd::Error(error)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_top_level_error_ends_a_stream() {
        for data in [r#"{"choices":[{"text":"error"}]}"#, r#"{"error":null,"choices":[]}"#, r#"{"a":{"error":1}}"#] {
            assert!(detect_end(data, false).is_continue(), "{data}");
        }
        for data in [r#"{"error":"x"}"#, r#"{"error":{"message":"x"}}"#, r#"{"object":"error","message":"x"}"#] {
            assert!(
                matches!(detect_end(data, false), ControlFlow::Break(StreamEnd::Error(error)) if error.message == "x")
            );
        }
    }
}
