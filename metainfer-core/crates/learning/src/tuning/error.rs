//! Errors of the tuning loop.

use metainfer_knowledge::KnowledgeError;
use metainfer_knowledge::race::RaceError;
use metainfer_model::ModelError;

use super::UnexpectedEvent;
use crate::agent::AgentError;
use crate::evolution::LearnError;
use crate::gates::GateError;
use crate::reference::ReferenceError;

/// An error that ended tuning. No round counts as failed, and the same call resumes.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TuneError {
    /// The options are invalid.
    #[error("{0}")]
    Invalid(String),
    /// The model could not be found, fetched or read.
    #[error(transparent)]
    Model(#[from] ModelError),
    /// The workspace is busy, it or its remote failed, or one of the loop's own files cannot be read or written.
    #[error(transparent)]
    Knowledge(#[from] KnowledgeError),
    /// The victories could not be read.
    #[error(transparent)]
    Race(#[from] RaceError),
    /// No reference is available to verify the candidates.
    #[error(transparent)]
    Reference(#[from] ReferenceError),
    /// The gates could not run.
    #[error(transparent)]
    Gates(#[from] GateError),
    /// The model had to be learned first, and that failed.
    #[error(transparent)]
    Learn(#[from] LearnError),
    /// The model had to be learned first, and the learner gave up.
    #[error("there is nothing to tune yet, since learning the model gave up: {0}")]
    NotLearned(String),
    /// The baseline fails the gates, or cannot run the workload.
    #[error("the baseline cannot be tuned, since {0}")]
    Baseline(String),
    /// The agent is currently unavailable, for example because its quota is exhausted.
    #[error("{0}; no round is counted as failed, and the same command resumes")]
    Agent(#[from] AgentError),
    /// A custom proposer is currently unavailable.
    #[error("{0}")]
    Proposer(String),
    /// The stop flag was set before the baseline was measured.
    #[error("stopped; tuning the same model again resumes from here")]
    Stopped,
    /// The state machine received an event that does not match its pending action.
    #[error(transparent)]
    Unexpected(#[from] UnexpectedEvent),
}

pub(super) type Result<T, E = TuneError> = std::result::Result<T, E>;
