//! The tuning loop: each round proposes a change, runs the gates, and keeps it only if it is significantly faster.
//!
//! [`tune`] runs the loop with the built-in tuner or a coding agent, and [`tune_with`] runs it with a custom
//! [`Proposer`]. The state machine is the pure function [`State::step`], which a host can also drive directly.
//!
//! ```no_run
//! # mod metainfer_core { pub use {metainfer_util::StopFlag, metainfer_knowledge as knowledge, metainfer_learning::tuning}; }
//! use metainfer_core::StopFlag;
//! use metainfer_core::knowledge::Workspace;
//! use metainfer_core::tuning::{TuneOptions, tune};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let (workspace, mut options) = (Workspace::open("workspace")?, TuneOptions::from_env());
//! options.rounds = Some(10);
//! let ending = tune(&workspace, "models/mine", &options, &StopFlag::default(), |step| eprintln!("{step}"))?;
//! println!("{} with {:?}", ending.baseline_kpi, ending.settings);
//! # Ok(())
//! # }
//! ```

mod agents;
mod attempt;
mod driver;
mod entry;
mod error;
mod evaluator;
mod notes;
mod options;
mod peers;
mod prerequisites;
mod progress;
mod proposer;
mod search;
mod state;
mod state_machine;
mod store;
#[cfg(test)]
mod tests;

pub use entry::{Status, status, tune, tune_with};
use error::Result;
pub use error::TuneError;
pub use metainfer_knowledge::tuned::settings::{Settings, SettingsError};
#[doc(inline)]
pub use metainfer_knowledge::tuned::winners;
pub use options::{End, Ending, TuneOptions};
pub use progress::Progress;
pub use proposer::{Brief, Build, Offer, Proposer};
pub use search::Kind;
pub use state::{Decision, Finding, Measurement, Round, Signal, State, Trial, Verdict};
pub use state_machine::{Action, Event, UnexpectedEvent};

pub use crate::gates::timing::{Goal, Kpi, Workload, WorkloadError};
