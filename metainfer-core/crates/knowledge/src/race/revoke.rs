//! Taking back a wrong victory. Its files stay, and one more says that they no longer count.

use serde::{Deserialize, Serialize};

use super::layout::{self, Entry, VictoryPaths};
use super::swap::{self, Step};
use super::{RaceError, victory};
use crate::{Change, Snapshot, Workspace, Writer};

/// Who revoked a victory, and why.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Revocation {
    /// The victory's name.
    pub victory: String,
    /// The machine that revoked it.
    pub machine: String,
    /// When, in RFC 3339 and UTC.
    pub time: String,
    /// What was wrong with it.
    pub reason: String,
}

/// Revokes a victory, which reopens its race and withdraws its recipe. Call it only for a person.
///
/// `victory` is its name, or the target id or label of exactly one that stands. Repeating the call with the name gives
/// the first revocation back. A victory whose record is damaged can be revoked too.
pub fn revoke(workspace: &Workspace, victory: &str, reason: &str) -> Result<Revocation, RaceError> {
    if reason.trim().is_empty() {
        return Err(RaceError::Invalid("revoking a victory needs a reason".into()));
    }
    let mut selected = None;
    swap::compare_and_swap(workspace, Writer::Person, |base| {
        // Selected once, or a retry could revoke the next winner.
        let paths: &VictoryPaths = match &selected {
            Some(paths) => paths,
            None => selected.insert(find(base, victory)?),
        };
        if let Some(earlier) = layout::read(base, paths.revocation(), "the victory is revoked all the same")? {
            return Ok(Step::Done(earlier));
        }
        let revocation = Revocation {
            victory: paths.name.clone(),
            machine: workspace.machine_id().into(),
            time: layout::format_now(),
            reason: reason.into(),
        };
        let change = Change::new(format!("Revoke {}", paths.name));
        Ok(Step::Push(change.file(paths.revocation(), layout::encode(&revocation)?), revocation))
    })
}

fn find(snapshot: &Snapshot, name: &str) -> Result<VictoryPaths, RaceError> {
    let entries = layout::list_entries(snapshot, None)?;
    if let Some(entry) = entries.iter().find(|entry| entry.paths.name == name) {
        return Ok(entry.paths.clone());
    }
    let labelled = |entry: Entry| {
        let label = victory::record(snapshot, &entry.paths).ok().map(|victory| victory.label);
        (entry.paths, label)
    };
    let standing = entries.into_iter().filter(|entry| !entry.revoked).map(labelled);
    let (matching, others): (Vec<_>, Vec<_>) =
        standing.partition(|(paths, label)| paths.target() == name || label.as_deref() == Some(name));
    let (problem, listed) = match (&matching[..], &others[..]) {
        ([(paths, _)], _) => return Ok(paths.clone()),
        ([], []) => ("no victory stands", others),
        ([], _) => ("it is not the name, target or label of a standing victory. These stand:", others),
        _ => ("it fits several victories. Name one:", matching),
    };
    let mut reason = problem.to_owned();
    for (paths, label) in listed {
        reason += &format!("\n  {}  {}", paths.name, label.as_deref().unwrap_or("(unreadable)").escape_debug());
    }
    Err(RaceError::NoSuchVictory { name: name.into(), why: reason })
}
