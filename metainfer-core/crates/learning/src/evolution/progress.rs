//! Progress events of the learning loop.

use std::fmt;

use metainfer_model::Progress as ModelProgress;
use serde::{Serialize, Serializer};
use serde_json::json;

use super::{Decision, Round};
use crate::agent::Role;
use crate::gates::GateResult;

/// A progress event of the learning loop. `Display` formats it as one line.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(tag = "event", content = "data", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Progress {
    /// The model is being downloaded.
    Model(
        #[serde(serialize_with = "serialize_model_progress")]
        #[cfg_attr(feature = "schema", schemars(with = "serde_json::Value"))]
        ModelProgress,
    ),
    /// The remote has been pulled, and is at this commit.
    Pulled(String),
    /// A round starts or resumes.
    Began(Round),
    /// An agent call starts.
    #[non_exhaustive]
    Calling {
        /// The round.
        round: Round,
        /// The agent's role.
        role: Role,
        /// The path of the call's transcript.
        transcript: String,
    },
    /// The call has ended.
    #[non_exhaustive]
    Called {
        /// The round.
        round: Round,
        /// The agent's role.
        role: Role,
        /// Cost in US dollars, or 0 if the agent reports none.
        spend: f64,
        /// The error, if the call failed.
        trouble: Option<String>,
    },
    /// An agent's work was self-checked on public cases.
    #[non_exhaustive]
    Practised {
        /// The round.
        round: Round,
        /// Whether it passed.
        passed: bool,
    },
    /// The round has a candidate, and the gates start.
    Built(Round),
    /// A gate finished.
    Gate(GateResult),
    /// The round's attempt ended. The error is the cause of its failure.
    Attempted(Round, Result<(), String>),
    /// A note of the round was published.
    #[non_exhaustive]
    Published {
        /// The round.
        round: Round,
        /// `draft`, `issue` or `summary`.
        kind: &'static str,
        /// False if the note is queued until the remote is reachable.
        pushed: bool,
    },
    /// The round's victory is being claimed.
    Claiming(Round),
    /// The remote responded to the claim.
    Claimed(Round),
    /// A line was added to the decision log.
    Decided(Decision),
    /// The remote is unreachable for this reason, and is being retried.
    Waiting(String),
}

fn serialize_model_progress<S: Serializer>(progress: &ModelProgress, serializer: S) -> Result<S::Ok, S::Error> {
    let fields = match progress {
        ModelProgress::Download { file, done, total } => json!({"file": file, "done": done, "total": total}),
        ModelProgress::Weights { done, total } => json!({"done": done, "total": total}),
    };
    fields.serialize(serializer)
}

impl fmt::Display for Progress {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Model(_) => write!(formatter, "downloading the model"),
            Self::Pulled(commit) => write!(formatter, "pulled the knowledge repository at commit {commit:.10}"),
            Self::Began(round) => write!(formatter, "{round} started in phase {}", round.phase),
            Self::Calling { round, role, transcript } => {
                write!(formatter, "{round} {role} call started; transcript: {transcript}")
            }
            Self::Called { round, role, spend, trouble: error } => {
                let status = if error.is_some() { "failed" } else { "finished" };
                let cost = if *spend > 0.0 { format!(" (cost ${spend:.2})") } else { String::new() };
                write!(formatter, "{round} {role} call {status}{cost}")
            }
            Self::Practised { round, passed: true } => write!(formatter, "{round} self-check passed"),
            Self::Practised { round, .. } => write!(formatter, "{round} self-check failed"),
            Self::Built(round) => write!(formatter, "{round} candidate built; running the gates"),
            Self::Gate(result) => write!(formatter, "{}", result.format_heading()),
            Self::Attempted(round, Ok(())) => write!(formatter, "{round} passed"),
            Self::Attempted(round, Err(_)) => write!(formatter, "{round} failed"),
            Self::Published { round, kind, pushed: true } => write!(formatter, "{round} pushed the {kind} note"),
            Self::Published { round, kind, .. } => {
                write!(formatter, "{round} queued the {kind} note until the remote is reachable")
            }
            Self::Claiming(round) => write!(formatter, "{round} submitting the victory claim to the remote"),
            Self::Claimed(round) => write!(formatter, "{round} victory claim processed by the remote"),
            Self::Decided(Decision { evo_id, verdict, reason, .. }) => {
                write!(formatter, "{evo_id} {verdict}: {reason}")
            }
            Self::Waiting(cause) => write!(formatter, "retrying the remote: {cause}"),
        }
    }
}
