//! Code shared by the learning and tuning loops: private files, fleet summaries, retries, and running the gates.

pub(crate) mod files;
mod store;

use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use chrono::{DateTime, SecondsFormat, Utc};
use metainfer_knowledge::layout::FLEET;
use metainfer_knowledge::race::{RaceError, RaceKind, Target};
use metainfer_knowledge::{KnowledgeError, Note, Snapshot, Workspace, race, to_safe_name};
use metainfer_util::{StopFlag, backoff};

pub(crate) use self::store::{LoopState, Store};
use crate::gates;
use crate::gates::{Candidate, GateError, GateOptions, GateResult, Progress, Report};
use crate::reference::Reference;

const INITIAL_RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(5);

/// The round number and summary path of the last round in a machine's directory.
fn find_last_summary<S: LoopState>(
    snapshot: &Snapshot,
    directory: &str,
) -> Result<Option<(u32, String)>, KnowledgeError> {
    let summaries = snapshot.list(&format!("{FLEET}/{directory}"))?.into_iter().filter(|path| path.ends_with(".md"));
    Ok(summaries.filter_map(|path| Some((S::parse_round_number(path.rsplit('/').next()?)?, path))).max())
}

/// The highest round number that this machine has stored or pushed, or 0. The pushed rounds keep round numbers unique
/// after a machine loses its disk.
pub(crate) fn find_last_round<S: LoopState>(workspace: &Workspace, snapshot: &Snapshot) -> Result<u32, KnowledgeError> {
    let pushed = find_last_summary::<S>(snapshot, &to_safe_name(workspace.machine_id()))?;
    Ok(pushed.map_or(0, |(number, _)| number).max(Store::<S>::new(workspace.folder()).find_last_round()))
}

/// RFC 3339, in UTC and to the second.
pub(crate) fn format_timestamp(time: SystemTime) -> String {
    DateTime::<Utc>::from(time).to_rfc3339_opts(SecondsFormat::Secs, true)
}

pub(crate) fn add_target_fields(note: Note, target: &Target) -> Note {
    note.with("model", target.label()).with("target", target.id())
}

/// Each machine's last summary. An unreadable one, such as from a later release, is skipped with a warning.
pub(crate) fn read_last_summaries<S: LoopState>(snapshot: &Snapshot) -> Result<Vec<Note>, KnowledgeError> {
    let mut notes = Vec::new();
    for directory in snapshot.list_directories(FLEET)? {
        let Some((_, path)) = find_last_summary::<S>(snapshot, &directory)? else { continue };
        let note = snapshot.read_text(&path).and_then(|text| Note::parse(&path, &text.unwrap_or_default()));
        notes.extend(note.inspect_err(|error| tracing::warn!("{error}")));
    }
    Ok(notes)
}

/// Retries `operation` with exponential backoff while the remote is unreachable, until `timeout`.
/// Calls `on_first_retry` once, before the first delay.
pub(crate) fn retry_while_unreachable<T>(
    timeout: Duration,
    stop: &StopFlag,
    mut on_first_retry: impl FnMut(&RaceError),
    operation: impl Fn() -> Result<T, RaceError>,
) -> Result<T, RaceError> {
    let (start, mut retry_count) = (Instant::now(), 0);
    loop {
        match operation() {
            Err(error) if error.is_temporary() && start.elapsed() < timeout => {
                if retry_count == 0 {
                    on_first_retry(&error);
                }
            }
            result => return result,
        }
        stop.sleep(backoff::compute_delay(INITIAL_RETRY_DELAY, MAX_RETRY_DELAY, retry_count));
        if stop.is_stopped() {
            return Err(KnowledgeError::Stopped.into());
        }
        retry_count += 1;
    }
}

/// Runs the gates with the regression cases of earlier victories and the team's approved scripts.
pub(crate) struct GateRunner<'a> {
    pub workspace: &'a Workspace,
    pub model: &'a Path,
    pub target: &'a Target,
    pub reference: &'a Reference,
    pub stop: &'a StopFlag,
}

impl GateRunner<'_> {
    pub fn run<E: From<KnowledgeError> + From<RaceError> + From<GateError>>(
        &self,
        candidate: &Candidate,
        mut options: GateOptions,
        mut on_result: impl FnMut(GateResult),
    ) -> Result<Report, E> {
        let mut victories = race::victories(self.workspace, Some(self.target.model_type()))?;
        // A server's cases may be outputs of the built-in engine, which cannot validate a recipe.
        victories.retain(|victory| victory.kind == RaceKind::Recipe || self.target.kind() == RaceKind::Server);
        options.regression = victories.into_iter().map(|victory| victory.regression).collect();
        let scripts = files::create_temporary_directory()?;
        options.scripts = self.workspace.export_scripts(scripts.path())?;
        let report_progress = |step| {
            if let Progress::Finished(result) = step {
                on_result(result);
            }
        };
        Ok(gates::run(self.model, candidate, self.reference, &options, self.stop, report_progress)?)
    }
}
