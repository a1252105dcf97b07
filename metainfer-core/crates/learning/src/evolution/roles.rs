//! The interface to a round's roles. Roles propose and explain candidates; the gates and the state machine accept them.

use std::path::PathBuf;

use metainfer_knowledge::race::Target;
use metainfer_knowledge::{Severity, Source};
use metainfer_model::Recipe;
use metainfer_util::StopFlag;
use serde::{Deserialize, Serialize};

use super::{LearnError, Round};
use crate::gates::Report;

/// The input to a role for one round.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Brief {
    /// The round. Unless its phase allows open source, a role uses nothing but this brief and the model.
    pub round: Round,
    /// This machine's id.
    pub machine: String,
    /// The race's target.
    pub target: Target,
    /// The model's directory.
    pub model: PathBuf,
    /// An empty working directory.
    pub engine: PathBuf,
    /// The recipes that the remote holds: this machine's drafts for the model's type, newest first, then the verified
    /// ones, other machines' drafts, and the shipped ones.
    pub known: Vec<Recipe>,
    /// The cause of the last failed round, or empty.
    pub diagnosis: String,
    /// The US dollars that remained of [`Caps::spend`](super::Caps::spend) when the round started.
    pub budget: f64,
    /// Set when a peer wins, the time limit is reached, or the host stops. A role should then return promptly.
    pub stop: StopFlag,
}

/// The implementer's output. Each `account` is an explanation in Chinese Markdown, for the round's note.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "found", rename_all = "snake_case")]
pub enum Work {
    /// A recipe to run the gates on.
    Recipe {
        /// The recipe's TOML text.
        toml: String,
        /// How it was found.
        account: String,
    },
    /// A complete server, in a server race.
    Server {
        /// The server's files, including an executable `serve.sh`. The gates run on exactly these.
        source: Source,
        /// How it was built.
        account: String,
    },
    /// No candidate was produced.
    Nothing {
        /// The cause, in one line.
        cause: String,
        /// What was tried, and where it failed.
        account: String,
    },
}

impl Work {
    /// The explanation of the work, in Chinese.
    pub fn account(&self) -> &str {
        let (Self::Recipe { account, .. } | Self::Server { account, .. } | Self::Nothing { account, .. }) = self;
        account
    }
}

/// The analysis of a failed round, which is pushed as an issue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Diagnosis {
    /// One line. Issues with the same root cause are grouped.
    pub root_cause: String,
    /// The severity.
    pub severity: Severity,
    /// Markdown in Chinese.
    pub body: String,
}

impl Diagnosis {
    /// A diagnosis of major severity.
    pub fn new(root_cause: impl Into<String>, body: impl Into<String>) -> Self {
        Self { root_cause: root_cause.into(), severity: Severity::Major, body: body.into() }
    }

    /// The default diagnosis, derived from the first failed check.
    pub(super) fn from_first_failure(brief: &Brief, work: &Work, cause: &str, report: Option<&Report>) -> Self {
        let first_failure = report.and_then(|report| report.failures().next());
        // Omits the check's summary, whose numbers would prevent grouping issues with the same cause.
        let root_cause = first_failure.map_or(cause.into(), |(gate, check)| format!("{gate} 的 {} 未通过", check.name));
        Self::new(format!("{}：{root_cause}", brief.target.model_type()), work.account())
    }
}

/// A spec reviewer's result. It can fail L3, but cannot override a failed gate.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Review {
    /// Whether the work satisfies the contracts.
    pub agrees: bool,
    /// The reasons.
    pub why: String,
}

impl Review {
    /// Creates a review from its result and reasons.
    pub fn new(agrees: bool, why: impl Into<String>) -> Self {
        Self { agrees, why: why.into() }
    }
}

/// Performs the work of a round. Each result is persisted immediately, and is not requested again after a restart.
///
/// An error, such as [`LearnError::Role`], pauses the loop without failing the round. Reports are redacted.
pub trait Roles {
    /// Explores and implements. When verifying, it rebuilds from the brief alone.
    fn implement(&mut self, brief: &Brief) -> Result<Work, LearnError>;

    /// Reviews work that has passed every other check. By default there is no reviewer.
    fn review(&mut self, _brief: &Brief, _work: &Work, _report: &Report) -> Result<Option<Review>, LearnError> {
        Ok(None)
    }

    /// Writes the body of the draft for work that passed with open source, as Markdown in Chinese.
    fn consolidate(&mut self, _brief: &Brief, work: &Work, _report: &Report) -> Result<String, LearnError> {
        Ok(work.account().into())
    }

    /// Analyzes a failure that `cause` summarizes in one line. `report` is set if the gates ran.
    fn analyze(
        &mut self,
        brief: &Brief,
        work: &Work,
        cause: &str,
        report: Option<&Report>,
    ) -> Result<Diagnosis, LearnError> {
        Ok(Diagnosis::from_first_failure(brief, work, cause, report))
    }

    /// The US dollars spent since the previous call of this method.
    fn take_spend(&mut self) -> f64 {
        0.0
    }
}
