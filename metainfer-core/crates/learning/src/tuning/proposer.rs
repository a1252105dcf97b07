//! The interface to a proposer, which suggests and explains candidates. The gates and the benchmark accept them.

use std::fmt;
use std::path::PathBuf;

use metainfer_knowledge::{Source, compute_short_hash};
use metainfer_util::StopFlag;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Decision, Goal, Kind, Round, Settings, TuneError};

/// A baseline or a candidate.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Build {
    /// The built-in engine, with these settings.
    Settings(Settings),
    /// An agent-generated server.
    Server(Source),
}

impl Build {
    /// The settings, unless it is a server.
    pub fn settings(&self) -> Option<&Settings> {
        if let Self::Settings(settings) = self { Some(settings) } else { None }
    }

    pub(super) fn digest(&self) -> String {
        compute_short_hash(json!(self).to_string())
    }

    /// What `candidate` changes, as a unified diff or as two lines of settings.
    pub(super) fn diff(&self, candidate: &Self) -> String {
        match (self, candidate) {
            (Self::Server(old), Self::Server(new)) => old.diff(new),
            _ => format!("- {self}\n+ {candidate}\n"),
        }
    }
}

impl fmt::Display for Build {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Settings(settings) if *settings == Settings::default() => formatter.write_str("the defaults"),
            Self::Settings(settings) => write!(formatter, "{settings}"),
            Self::Server(source) => write!(formatter, "the server {:.12}", source.digest()),
        }
    }
}

/// The input to a proposer for one round.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Brief {
    /// The round.
    pub round: Round,
    /// The requested kind of strategy.
    pub kind: Kind,
    /// The metric to optimize.
    pub goal: Goal,
    /// The model's directory.
    pub model: PathBuf,
    /// The build to beat. A candidate must be the same variant: settings or a server.
    pub baseline: Build,
    /// The last rounds, oldest first.
    pub history: Vec<Decision>,
    /// The directions that failed twice.
    pub failed_directions: Vec<String>,
    /// The round's directory, for work and transcripts. It may not exist, or may contain files of a killed attempt.
    pub folder: PathBuf,
    /// The remaining budget in US dollars.
    pub budget: f64,
    /// Set when the host stops. A proposer should then return promptly.
    pub stop: StopFlag,
}

/// A proposer's output.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Offer {
    /// A candidate to evaluate.
    Candidate {
        /// A short name of the idea. One that fails twice is listed as failed.
        direction: String,
        /// The whole candidate, not its difference from the baseline.
        build: Build,
    },
    /// The proposer failed for this reason. The round is a ROLLBACK.
    Failed(String),
    /// The proposer has no candidate of this kind. No round is counted, and the next kind is requested.
    Nothing,
}

impl Offer {
    pub(super) fn is_server(&self) -> bool {
        matches!(self, Self::Candidate { build: Build::Server(_), .. })
    }
}

/// Proposes candidates. Each result is persisted immediately, and is not requested again after a restart.
///
/// An error, such as [`TuneError::Proposer`], pauses the loop without failing the round.
pub trait Proposer {
    /// The round's candidate.
    fn propose(&mut self, brief: &Brief) -> Result<Offer, TuneError>;

    /// Reviews a candidate that passed the gates. An objection fails L3; `None` does not affect the other gates.
    fn review(&mut self, _brief: &Brief, _candidate: &Build) -> Result<Option<String>, TuneError> {
        Ok(None)
    }

    /// Summarizes a decided round in Chinese Markdown. The note contains this text above `facts`.
    fn summarize(&mut self, _brief: &Brief, _facts: &str) -> Result<String, TuneError> {
        Ok(String::new())
    }

    /// The US dollars spent since the previous call of this method.
    fn take_spend(&mut self) -> f64 {
        0.0
    }
}
