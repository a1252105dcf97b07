//! A victory's record, and reading the ones that stand.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::layout::{self, Entry, VictoryPaths};
use super::{RaceError, RaceKind, Target};
use crate::{Snapshot, Source, Workspace};

/// A won race.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Victory {
    /// The target's id and a hash of the machine and the claim. The victory's files bear this name.
    pub name: String,
    /// The target's id.
    pub target: String,
    /// What was delivered.
    pub kind: RaceKind,
    /// The config's `model_type`.
    pub model_type: String,
    /// The winner's name for the model.
    pub label: String,
    /// The winner's machine id.
    pub machine: String,
    /// The winning claim's id.
    pub claim: String,
    /// The winner's round.
    pub round: String,
    /// When it was claimed, by the winner's clock, in RFC 3339 and UTC.
    pub time: String,
    /// The commit that the victory was added to.
    pub knowledge_commit: String,
    /// The verified recipe's path from the repository's root. A server race has none.
    pub recipe_path: Option<String>,
    /// The [digest](Source::digest) of the winning server, as its winner states it. A recipe race has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source_digest: Option<String>,
    /// What the gates found.
    pub evidence: Value,
    /// What later winners must still pass, or null. It has a file of its own, and is not serialised with the rest.
    #[serde(skip)]
    pub regression: Value,
}

/// The content of a victory's regression file.
#[derive(Serialize, Deserialize)]
pub(super) struct Regression<T> {
    pub regression: T,
}

/// The victories that stand, newest first, for one `model_type` or for all. It reads the last commit that was fetched.
pub fn victories(workspace: &Workspace, model_type: Option<&str>) -> Result<Vec<Victory>, RaceError> {
    let snapshot = workspace.snapshot()?;
    read_newest_first(&snapshot, layout::list_entries(&snapshot, model_type)?)
}

/// The victory that stands for a [server](RaceKind::Server) target, and its source. It reads the last commit that was
/// fetched, and runs nothing.
pub fn winning_server(workspace: &Workspace, target: &Target) -> Result<Option<(Victory, Source)>, RaceError> {
    let snapshot = workspace.snapshot()?;
    let standing = find_standing_victory(&snapshot, target)?;
    let Some(victory) = standing.filter(|victory| victory.kind == RaceKind::Server) else { return Ok(None) };
    let paths = VictoryPaths::of_victory(&victory);
    let source: Source = read_required(&snapshot, &paths, paths.source())?;
    if victory.source_digest != Some(source.digest()) {
        let reason = format!("it is not the source that won; {}", format_hint(&paths));
        return Err(RaceError::Unreadable { path: paths.source(), why: reason });
    }
    Ok(Some((victory, source)))
}

/// Only a merge by hand can leave two standing. Every machine then takes the older.
pub(super) fn find_standing_victory(snapshot: &Snapshot, target: &Target) -> Result<Option<Victory>, RaceError> {
    let mut entries = layout::list_entries(snapshot, Some(target.model_type()))?;
    entries.retain(|entry| entry.paths.target() == target.id());
    Ok(read_newest_first(snapshot, entries)?.pop())
}

fn read_newest_first(snapshot: &Snapshot, entries: Vec<Entry>) -> Result<Vec<Victory>, RaceError> {
    let standing = entries.iter().filter(|entry| !entry.revoked);
    let mut victories = standing.map(|entry| read(snapshot, &entry.paths)).collect::<Result<Vec<_>, _>>()?;
    victories.sort_by(|first, second| second.time.cmp(&first.time));
    Ok(victories)
}

fn read(snapshot: &Snapshot, paths: &VictoryPaths) -> Result<Victory, RaceError> {
    let Regression { regression } = read_required(snapshot, paths, paths.regression())?;
    Ok(Victory { regression, ..record(snapshot, paths)? })
}

/// The victory without its regression data.
pub(super) fn record(snapshot: &Snapshot, paths: &VictoryPaths) -> Result<Victory, RaceError> {
    read_required(snapshot, paths, paths.record())
}

fn read_required<T: DeserializeOwned>(snapshot: &Snapshot, paths: &VictoryPaths, path: String) -> Result<T, RaceError> {
    let hint = format_hint(paths);
    let content = layout::read(snapshot, path.clone(), &hint)?;
    content.ok_or_else(|| RaceError::Unreadable { path, why: format!("it is missing; {hint}") })
}

fn format_hint(paths: &VictoryPaths) -> String {
    format!("restore it, or reopen its race with `metainfer knowledge revoke {}`", paths.name)
}
