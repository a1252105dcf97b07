//! Errors from finding, downloading or reading a model.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

/// An error from finding, downloading or reading a model.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ModelError {
    /// The name is not a directory, a hub model or an object store model.
    #[error("cannot find the model `{model}`: {why}")]
    NotFound {
        /// The requested model name.
        model: String,
        /// The locations that were searched.
        why: String,
    },
    /// The hub or object store denied access.
    #[error("cannot download `{model}`: {why}")]
    Denied {
        /// The requested model name.
        model: String,
        /// The server's response and a hint.
        why: String,
    },
    /// The hub or object store was unreachable or sent an invalid response.
    #[error("cannot download `{model}`: {why}")]
    Download {
        /// The requested model name.
        model: String,
        /// The cause.
        why: String,
    },
    /// A file or directory is missing, corrupt or in an unsupported format.
    #[error("{}: {why}", path.display())]
    Invalid {
        /// The file or directory.
        path: PathBuf,
        /// The cause.
        why: String,
    },
    /// A file operation failed.
    #[error("cannot {action} {}: {cause}", path.display())]
    Io {
        /// The operation, such as `read`.
        action: &'static str,
        /// The file or directory.
        path: PathBuf,
        /// The operating system's error.
        cause: io::Error,
    },
    /// The tokenizer failed on a text or on token ids.
    #[error("the tokenizer failed: {0}")]
    Tokenizer(String),
    /// The chat template rejected the messages or failed to render them.
    #[error("{0}")]
    Template(String),
}

impl ModelError {
    #[doc(hidden)]
    pub fn invalid(path: &Path, reason: impl Display) -> Self {
        Self::Invalid { path: path.to_owned(), why: reason.to_string() }
    }

    /// An adapter for `map_err`.
    #[doc(hidden)]
    pub fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { action, path: path.to_owned(), cause }
    }
}
