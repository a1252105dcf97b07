//! Several machines learn one model at once, and the first to push its victory wins.
//!
//! The remote's compare-and-swap alone selects the winner: a claim is one commit on a base that has no victory.
//!
//! ```no_run
//! # mod metainfer_core { pub use {metainfer_knowledge as knowledge, metainfer_knowledge::race}; }
//! use metainfer_core::knowledge::Workspace;
//! use metainfer_core::race::{Claim, Race, RaceKind, Target, Verdict};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let workspace = Workspace::open("workspace")?;
//! let target = Target::of_model("models/new", "the new model", RaceKind::Recipe)?;
//! let mut claim = Claim::new(Claim::unique_id());
//! claim.recipe = Some(std::fs::read_to_string("recipe.toml")?);
//! if let Verdict::Lost(victory) = Race::new(&workspace, &target).claim(&claim)? {
//!     println!("{} was first", victory.machine);
//! }
//! # Ok(())
//! # }
//! ```

mod claim;
mod error;
mod layout;
mod revoke;
mod swap;
mod target;
mod victory;
mod watch;

use std::time::Duration;

pub use claim::{Claim, Verdict};
pub use error::RaceError;
#[doc(hidden)]
pub use layout::{decode, parse_victory_path};
use metainfer_util::StopFlag;
pub use revoke::{Revocation, revoke};
pub use target::{RaceKind, Target};
pub use victory::{Victory, victories, winning_server};
pub use watch::Watch;

use crate::Workspace;

/// One machine's view of the race for one target. It holds no state: every call asks the remote, and blocks.
#[derive(Clone)]
pub struct Race {
    workspace: Workspace,
    target: Target,
}

impl Race {
    /// The race for `target` on the workspace's remote.
    pub fn new(workspace: &Workspace, target: &Target) -> Self {
        Self { workspace: workspace.clone(), target: target.clone() }
    }

    /// The victory that stands, or `None` while the race is open.
    /// An unreachable remote and an unreadable record are errors, never `None`.
    pub fn winner(&self) -> Result<Option<Victory>, RaceError> {
        victory::find_standing_victory(&self.workspace.fetch()?, &self.target)
    }

    /// Publishes the claim as the victory, unless another stands. It runs no gates: pass them first.
    ///
    /// After an error or a crash the claim may have landed. Make it again with the same id to find out.
    pub fn claim(&self, claim: &Claim) -> Result<Verdict, RaceError> {
        claim::submit(&self.workspace, &self.target, claim)
    }

    /// Looks for a winner now and after every `interval`, on a thread, and raises `stop` when there is one.
    pub fn watch(&self, interval: Duration, stop: StopFlag) -> Result<Watch, RaceError> {
        Watch::start(self.clone(), interval, stop)
    }

    /// Revokes the victory that stands, which reopens the race and withdraws its recipe.
    pub fn revoke(&self, reason: &str) -> Result<Revocation, RaceError> {
        revoke(&self.workspace, self.target.id(), reason)
    }
}
