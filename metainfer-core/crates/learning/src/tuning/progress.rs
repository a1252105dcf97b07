//! Progress events of the tuning loop.

use std::fmt;
use std::path::PathBuf;

use serde::Serialize;

use super::{Decision, Kind, Kpi, Round};
use crate::evolution;
use crate::gates::GateResult;

/// A progress event of the tuning loop. `Display` formats it as one line.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(tag = "event", content = "data", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Progress {
    /// The model is being fetched, or learned before it is tuned.
    Learning(evolution::Progress),
    /// The gates and the benchmark start on the starting point, which this text describes.
    Starting(String),
    /// The baseline and its KPI, newly measured or from an earlier run.
    Baseline(String, Kpi),
    /// The round has a candidate in this direction, and the gates start.
    Proposed(Round, String),
    /// An agent call starts, and writes its transcript to this directory.
    Asking(Round, PathBuf),
    /// A gate finished.
    Gate(GateResult),
    /// The candidate passed the gates, and its benchmark starts, interleaved with the baseline's.
    Timing(Round),
    /// A line was added to the decision log.
    Decided(Decision),
    /// A note of the round was published.
    #[non_exhaustive]
    Published {
        /// The round.
        round: Round,
        /// `settings`, `patch`, `experience`, `issue` or `summary`.
        kind: &'static str,
        /// False if the note is queued until the remote is reachable.
        pushed: bool,
    },
    /// The best server so far is in this directory.
    Kept(PathBuf),
    /// Five consecutive rollbacks changed the kind of strategy to this one.
    ChangedKind(Kind),
    /// Nothing is left to try until the knowledge changes.
    Waiting,
    /// A benchmark or a perplexity measurement is running. Repeats every 15 seconds.
    #[non_exhaustive]
    Measuring {
        /// What is measured, including its settings or server digest.
        subject: String,
        /// The time since the measurement started.
        elapsed_seconds: u64,
    },
}

impl fmt::Display for Progress {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Learning(step) => write!(formatter, "learning first: {step}"),
            Self::Starting(build) => write!(formatter, "running the gates on the starting point: {build}"),
            Self::Baseline(build, kpi) => write!(formatter, "baseline: {kpi}, with {build}"),
            Self::Proposed(round, direction) => write!(formatter, "{round} candidate: {direction}"),
            Self::Asking(round, directory) => {
                write!(formatter, "{round} agent call started; transcripts: {}", directory.display())
            }
            Self::Gate(result) => write!(formatter, "  {}", result.format_heading()),
            Self::Timing(round) => write!(formatter, "  benchmarking {round} against the baseline in interleaved runs"),
            Self::Measuring { subject, elapsed_seconds: 0 } => write!(formatter, "  measuring {subject}"),
            Self::Measuring { subject, elapsed_seconds } => {
                write!(formatter, "  measuring {subject}: {elapsed_seconds} s elapsed")
            }
            Self::Decided(decision) => {
                write!(formatter, "{} {}: {}", decision.iter_id, decision.verdict, decision.reason)
            }
            Self::Published { round, kind, pushed: true } => write!(formatter, "  pushed the {kind} of {round}"),
            Self::Published { round, kind, .. } => {
                write!(formatter, "  queued the {kind} of {round} until the remote is reachable")
            }
            Self::Kept(directory) => write!(formatter, "best server so far: {}", directory.display()),
            Self::ChangedKind(kind) => {
                write!(formatter, "5 consecutive rollbacks; switching to strategy kind `{kind}`")
            }
            Self::Waiting => write!(formatter, "no candidates left; polling the knowledge repository for changes"),
        }
    }
}
