//! Fatal nomad errors. Provider and machine failures are handled by the state machine instead.

use std::io;
use std::path::{Path, PathBuf};

use super::UnexpectedEvent;

/// A failed [`Nomad`](super::Nomad) call. No variant contains a key or a password.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum NomadError {
    /// The config is unreadable or invalid.
    #[error("{}{}: {why}", file.display(), line.map(|line| format!(", line {line}")).unwrap_or_default())]
    #[non_exhaustive]
    Config {
        /// The file.
        file: PathBuf,
        /// The 1-based line number, if the error has one.
        line: Option<usize>,
        /// The error message.
        why: String,
    },
    /// A prerequisite is missing or invalid, such as a key, the binary or the target machine.
    #[error("{0}")]
    Invalid(String),
    /// Another nomad holds the lock on this state directory.
    #[error("another nomad is at work in {}", .0.display())]
    Busy(PathBuf),
    /// A state file is invalid. It is left unchanged.
    #[error("cannot use {}: {why}", path.display())]
    #[non_exhaustive]
    State {
        /// The file.
        path: PathBuf,
        /// The error message.
        why: String,
    },
    /// A local I/O operation failed.
    #[error("cannot {action}: {cause}")]
    #[non_exhaustive]
    Io {
        /// The operation that failed.
        action: String,
        /// The underlying error.
        cause: io::Error,
    },
    /// The command was superseded by a later, opposite `go` or `off`.
    #[error("command superseded by a later `nomad go` or `nomad off`")]
    Overruled,
    /// The stop flag was set.
    #[error("interrupted before completion; an instance may be running, which `nomad off` stops")]
    Stopped,
    /// The driver sent the state machine an unexpected event.
    #[error(transparent)]
    Unexpected(#[from] UnexpectedEvent),
}

impl NomadError {
    pub(super) fn wrap_io_error(verb: &str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        let action = format!("{verb} {}", path.display());
        |cause| Self::Io { action, cause }
    }
}
