//! OpenAI's chat and completions formats, which every backend takes.

pub(crate) mod decode;
mod encode;
#[cfg(feature = "engine")]
pub(crate) mod engine;

pub(crate) use self::encode::Encoder;
#[cfg(feature = "engine")]
pub use self::engine::messages;
#[cfg(feature = "workspace")]
pub use self::engine::requests;
pub use super::unix_seconds;

/// A chat message has its reasoning under both names, since clients read one or the other.
pub(crate) const REASONING_FIELDS: [&str; 2] = ["reasoning_content", "reasoning"];
