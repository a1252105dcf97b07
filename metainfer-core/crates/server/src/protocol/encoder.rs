//! Serializes a backend's output in the client's format.

use super::error::ApiError;
use super::openai;
use super::output::{Batch, Payload};
use super::translator::Translator;

const HEARTBEAT_COMMENT: &str = ": keep-alive\n\n";

pub(crate) enum Encoder {
    OpenAi(openai::Encoder),
    Translated(Box<Translator>),
}

impl Encoder {
    /// The JSON body of a non-streaming response.
    pub fn encode_complete(self, payload: Payload) -> Result<String, ApiError> {
        match self {
            Self::OpenAi(mut encoder) => Ok(encoder.encode_payload(payload)),
            Self::Translated(translator) => translator.encode_complete(payload),
        }
    }

    /// Zero or more server-sent events, and whether they end the stream.
    pub fn encode_batch(&mut self, batch: Batch) -> (String, bool) {
        match self {
            Self::OpenAi(encoder) => encoder.encode_batch(batch),
            Self::Translated(translator) => translator.encode_batch(batch),
        }
    }

    pub fn encode_heartbeat(&mut self) -> String {
        match self {
            Self::OpenAi(_) => HEARTBEAT_COMMENT.to_owned(),
            Self::Translated(translator) => HEARTBEAT_COMMENT.to_owned() + &translator.encode_heartbeat(),
        }
    }
}
