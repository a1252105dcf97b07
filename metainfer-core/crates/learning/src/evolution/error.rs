//! Errors of the learning loop.

use metainfer_knowledge::KnowledgeError;
use metainfer_knowledge::race::RaceError;
use metainfer_model::ModelError;

use super::UnexpectedEvent;
use crate::agent::AgentError;
use crate::gates::GateError;
use crate::reference::ReferenceError;

/// An error that ended learning without an outcome. No round counts as failed, and the same call resumes.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LearnError {
    /// The model could not be found, fetched or read.
    #[error(transparent)]
    Model(#[from] ModelError),
    /// The workspace is busy, it or its remote failed, or one of the loop's own files cannot be read or written.
    #[error(transparent)]
    Knowledge(#[from] KnowledgeError),
    /// The race could not be read or claimed.
    #[error(transparent)]
    Race(RaceError),
    /// There is no reference that a recipe can be learned from.
    #[error(transparent)]
    Reference(#[from] ReferenceError),
    /// The gates could not run.
    #[error(transparent)]
    Gates(#[from] GateError),
    /// The agent is currently unavailable.
    #[error("{0}. No round is counted as failed, and learning the same model again resumes from here")]
    Agent(#[from] AgentError),
    /// A server was not started because its source digest is not approved.
    #[error("server source with digest {digest} has not been approved")]
    #[non_exhaustive]
    NotApproved {
        /// The digest of the source.
        digest: String,
    },
    /// The request is invalid. The message has the reason and a hint.
    #[error("{0}")]
    Invalid(String),
    /// A role is currently unavailable, for example because its quota is exhausted.
    #[error("{0}")]
    Role(String),
    /// The stop flag was set.
    #[error("stopped; learning the same model again resumes from here")]
    Stopped,
    /// The state machine received an event that does not match its pending action.
    #[error(transparent)]
    Unexpected(#[from] UnexpectedEvent),
}

pub(super) type Result<T, E = LearnError> = std::result::Result<T, E>;

impl From<RaceError> for LearnError {
    fn from(error: RaceError) -> Self {
        match error {
            RaceError::Model(error) => Self::Model(error),
            RaceError::Knowledge(error) => Self::Knowledge(error),
            error => Self::Race(error),
        }
    }
}
