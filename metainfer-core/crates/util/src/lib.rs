//! Plumbing that the other crates share. Nothing here is specific to language models.

pub mod atomic;
pub mod backoff;
pub mod exact_number;
pub mod file_lock;
pub mod home;
#[cfg(feature = "http")]
pub mod http;
pub mod preparation;
pub mod process;
pub mod secrets;
pub mod sse;
pub mod stop;
pub mod stored;
pub mod sync;
pub mod text;
pub mod variables;

pub use stop::StopFlag;
