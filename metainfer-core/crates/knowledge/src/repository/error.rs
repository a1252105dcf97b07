//! Why a knowledge repository could not be made, read or written.

use std::io;
use std::path::{Path, PathBuf};

/// An error from a workspace or its remote. No message holds a password from the remote's address.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum KnowledgeError {
    /// The remote is missing, timed out, locked or contended. The same call may succeed later.
    #[error("cannot reach the knowledge repository {remote}: {cause}")]
    #[non_exhaustive]
    Unreachable {
        /// The remote's address.
        remote: String,
        /// The error output of git or ssh.
        cause: String,
    },
    /// The remote is reachable, but does not let this account write.
    #[error("the knowledge repository {remote} refused the push: {cause}")]
    #[non_exhaustive]
    Refused {
        /// The remote's address.
        remote: String,
        /// Its error output.
        cause: String,
    },
    /// git will not use a repository that another account owns until it is told to trust it.
    #[error(
        "git reports \"dubious ownership\": another account owns {path}, and its hooks would run as you. \
         If you trust those who can write there, run on the machine that holds it: \
         git config --global --add safe.directory {}",
        metainfer_util::text::quote_word(path)
    )]
    #[non_exhaustive]
    DubiousOwnership {
        /// The repository, as git names it.
        path: String,
    },
    /// The directory has not joined a knowledge repository.
    #[error("{} is not a workspace; make it one with `metainfer join REMOTE DIR --machine-id ID`", folder.display())]
    #[non_exhaustive]
    NotAWorkspace {
        /// The directory as given.
        folder: PathBuf,
    },
    /// Another process holds the lock that was asked for.
    #[error("`{purpose}` is already running in the workspace {}; wait for it, or use another workspace", folder.display())]
    #[non_exhaustive]
    Busy {
        /// What the lock is for.
        purpose: String,
        /// The workspace.
        folder: PathBuf,
    },
    /// A change breaks a write rule. None of it was written.
    #[error("cannot write {path:?} to the knowledge repository: {rule}")]
    #[non_exhaustive]
    Forbidden {
        /// The file, from the repository's root.
        path: String,
        /// The rule that it breaks.
        rule: String,
    },
    /// This machine's owner has not approved `scripts/` as it now is.
    #[error(
        "scripts/ at {hash} is not approved on this machine; read it with `metainfer knowledge approve`, \
         then run `metainfer knowledge approve {hash}`"
    )]
    #[non_exhaustive]
    ScriptsNotApproved {
        /// The hash of the directory.
        hash: String,
    },
    /// An argument or a file cannot be used. The text says why, and what to do.
    #[error("{0}")]
    Invalid(String),
    /// The workspace's [`StopFlag`](metainfer_util::StopFlag) was raised while git ran. A push may still have landed.
    #[error("stopped while waiting for git")]
    Stopped,
    /// The `git` program is missing, or the local repository is damaged.
    #[error("{0}")]
    Git(String),
    /// One of this machine's own files, such as a loop's state, cannot be understood. It is left as it is.
    #[error("{} is damaged: {why}. It was left as it is; repair it, or move it away to start afresh", path.display())]
    Damaged {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        why: String,
    },
    /// A later release wrote a file.
    #[error("{} is in format {format}, from a later MetaInfer; upgrade to read it", path.display())]
    #[non_exhaustive]
    NewerFormat {
        /// The file.
        path: PathBuf,
        /// Its version.
        format: u64,
    },
    /// A local file could not be read or written.
    #[error("cannot {action} {}: {source}", path.display())]
    #[non_exhaustive]
    Io {
        /// What was tried.
        action: &'static str,
        /// On which file.
        path: PathBuf,
        /// The I/O error.
        source: io::Error,
    },
}

pub(super) type Result<T, E = KnowledgeError> = std::result::Result<T, E>;

impl KnowledgeError {
    #[doc(hidden)]
    pub fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::Io { action, path: path.into(), source }
    }

    /// An error from gix, whose causes hold the detail.
    pub(super) fn objects(error: impl std::error::Error) -> Self {
        let causes = std::iter::successors(error.source(), |cause| cause.source());
        let text = causes.fold(error.to_string(), |text, cause| format!("{text}: {cause}"));
        Self::Git(format!("cannot use the workspace's git repository: {text}"))
    }
}
