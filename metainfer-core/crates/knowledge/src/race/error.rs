//! Why a race could not be read, claimed or reopened.

use std::io;

use metainfer_model::ModelError;

use crate::KnowledgeError;

/// An error from a race. None of them says that the race is open.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RaceError {
    /// The model's config or weights cannot be read.
    #[error(transparent)]
    Model(#[from] ModelError),
    /// The workspace or its remote failed.
    #[error(transparent)]
    Knowledge(#[from] KnowledgeError),
    /// A claim or a revocation lacks something, and was not sent.
    #[error("{0}")]
    Invalid(String),
    /// A victory's file is damaged, or in a later format.
    #[error("cannot read {path} in the knowledge repository: {why}")]
    #[non_exhaustive]
    Unreadable {
        /// The file, from the repository's root.
        path: String,
        /// What is wrong, and what to do.
        why: String,
    },
    /// The name fits no standing victory, or several.
    #[error("cannot revoke `{name}`: {why}")]
    #[non_exhaustive]
    NoSuchVictory {
        /// The name as given.
        name: String,
        /// What it could have been.
        why: String,
    },
    /// The remote is reachable, but every push was rejected or unconfirmed.
    #[error(
        "the remote accepted none of {pushes} pushes; each was unconfirmed or lost to a concurrent push, and retrying is safe"
    )]
    #[non_exhaustive]
    Unsettled {
        /// How many were tried.
        pushes: u32,
    },
    /// The system would not start the thread that watches.
    #[error("cannot start watching the race: {0}")]
    Thread(io::Error),
}

impl RaceError {
    /// Whether the remote was unreachable or busy, so that the same call may succeed later.
    pub fn is_temporary(&self) -> bool {
        matches!(self, Self::Knowledge(KnowledgeError::Unreachable { .. }) | Self::Unsettled { .. })
    }
}
