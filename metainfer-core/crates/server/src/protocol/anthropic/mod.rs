//! Anthropic's `/v1/messages`.

mod request;
mod response;

pub(super) use self::request::translate;
pub(super) use self::response::encode_error;
