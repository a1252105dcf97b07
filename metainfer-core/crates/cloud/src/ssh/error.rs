//! SSH errors.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

/// A failed SSH operation. No variant contains the password.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SshError {
    /// The SSH command string is invalid. The message quotes nothing that could be a password.
    #[error("cannot use the SSH line: {0}")]
    Line(String),
    /// An option or argument is invalid.
    #[error("{0}")]
    Invalid(String),
    /// There is no `ssh` on the `PATH`.
    #[error("there is no `ssh` on the PATH; install OpenSSH's client (openssh-client, or openssh-clients)")]
    NotInstalled,
    /// The connection failed before login, so nothing ran. A retry may succeed.
    #[error("cannot reach {host}: {said}")]
    #[non_exhaustive]
    Unreachable {
        /// The host and port.
        host: String,
        /// The last lines of `ssh`'s stderr.
        said: String,
    },
    /// The host rejected both the key and the password.
    #[error("{host} refused the login; check the user, and the password or key: {said}")]
    #[non_exhaustive]
    LoginRefused {
        /// The host and port.
        host: String,
        /// The last lines of `ssh`'s stderr.
        said: String,
    },
    /// The host key differs from the pinned key. No password was sent.
    #[error(
        "the host key of {host} has changed, so no login was tried. If you reinstalled or replaced the instance, \
         delete {} and try again. If not, the address may now be someone else's: check it in the provider's console",
        pin.display()
    )]
    #[non_exhaustive]
    HostKeyChanged {
        /// The host and port.
        host: String,
        /// The file that holds the pinned key.
        pin: PathBuf,
    },
    /// The connection closed after login, so the command may have run. Exit status 255 is indistinguishable from this.
    #[error("lost the connection to {host}: {said}")]
    #[non_exhaustive]
    Lost {
        /// The host and port.
        host: String,
        /// The last lines of `ssh`'s stderr.
        said: String,
    },
    /// The remote host could not store an upload. An existing file at `path` is unchanged.
    #[error("cannot write {path} on the remote: {said}")]
    #[non_exhaustive]
    Upload {
        /// The remote path.
        path: String,
        /// The last lines of the remote output.
        said: String,
    },
    /// The timeout expired. A remote command may still be running.
    #[error("ssh timed out after {0:?}")]
    TimedOut(Duration),
    /// The stop flag was set.
    #[error("stopped")]
    Stopped,
    /// A local file, socket or process operation failed.
    #[error("cannot {action}: {cause}")]
    #[non_exhaustive]
    Local {
        /// The operation that failed.
        action: String,
        /// The underlying error.
        cause: Arc<io::Error>,
    },
}

impl SshError {
    /// Whether an identical retry may succeed, as while a machine boots.
    pub(super) fn is_transient(&self) -> bool {
        matches!(self, Self::Unreachable { .. } | Self::Lost { .. } | Self::TimedOut(_))
    }

    pub(super) fn wrap_io_error(action: impl Into<String>) -> impl FnOnce(io::Error) -> Self {
        |cause| Self::Local { action: action.into(), cause: Arc::new(cause) }
    }
}
