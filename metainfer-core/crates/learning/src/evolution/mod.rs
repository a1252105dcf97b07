//! The learning loop: rounds of building a recipe or a server and passing the gates, in a race with other machines.
//!
//! [`learn`] runs the loop with the built-in learner or a coding agent, and [`learn_with`] runs it with custom
//! [`Roles`]. The state machine is the pure function [`State::step`], which a host can also drive directly.
//!
//! ```no_run
//! # mod metainfer_core { pub use {metainfer_util::StopFlag, metainfer_learning::evolution, metainfer_knowledge as knowledge}; }
//! use metainfer_core::StopFlag;
//! use metainfer_core::evolution::{LearnOptions, learn};
//! use metainfer_core::knowledge::Workspace;
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let (workspace, options) = (Workspace::open("workspace")?, LearnOptions::from_env());
//! let end = learn(&workspace, "distilbert/distilgpt2", &options, &StopFlag::default(), |step| eprintln!("{step}"))?;
//! println!("{:?} after {} rounds", end.outcome, end.rounds);
//! # Ok(())
//! # }
//! ```

mod agents;
mod attempt;
mod built_in;
mod driver;
mod entry;
mod error;
mod generated_server;
mod job;
mod notes;
mod progress;
mod roles;
mod state;
mod state_machine;
mod store;
#[cfg(test)]
mod tests;

pub(crate) use agents::parse_review;
pub use entry::{Ending, LearnOptions, Status, learn, learn_with, status};
pub use error::LearnError;
use error::Result;
pub use generated_server::WrittenServer;
pub use progress::Progress;
pub use roles::{Brief, Diagnosis, Review, Roles, Work};
pub use state::{Decision, EntryReason, Outcome, Phase, Round, State, Verdict};
pub use state_machine::{Action, Caps, Cost, Event, UnexpectedEvent};
