//! A machine's private files under `master/` and `iterations/`. Writes are atomic.

use std::path::{Path, PathBuf};

use metainfer_knowledge::{Change, KnowledgeError, Source, compute_short_hash};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Build, Finding, Goal, Offer, Result, Round, State};
use crate::gates::Report;
use crate::loops::files::remove_directory;
use crate::loops::{self, LoopState, files};

/// `strategies/start-TASK.json`: the first baseline.
#[derive(Serialize, Deserialize)]
pub(super) struct Start {
    pub(super) build: Build,
}

/// `strategies/iter-NNN.json`: the round's proposal.
#[derive(Serialize, Deserialize)]
pub(super) struct Strategy {
    pub(super) offer: Offer,
    /// The diff against the baseline at that time.
    pub(super) change: String,
    #[serde(rename = "is_rivals")]
    pub(super) is_from_peer: bool,
    pub(super) spend: f64,
}

/// `results/iter-NNN.json`: the results of the gates and the benchmark.
#[derive(Serialize, Deserialize)]
pub(super) struct RoundResult {
    pub(super) finding: Finding,
    /// Redacted.
    pub(super) report: Option<Report>,
    /// Every run that was timed.
    pub(super) timings: Value,
    pub(super) spend: f64,
}

/// `results/iter-NNN.review.json`: stored so that a stop during the benchmark does not repeat the paid review.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Review {
    pub(super) objection: Option<String>,
    pub(super) spend: f64,
}

/// `results/iter-NNN.note.json`: stored so that a restart pushes the same note without another call.
#[derive(Serialize, Deserialize)]
pub(super) struct PreparedNote {
    pub(super) change: Change,
    pub(super) spend: f64,
}

pub(super) type Store = loops::Store<State>;

impl LoopState for State {
    const DIRECTORY: &str = "master";
    const ROUND_PREFIX: &str = "iter-";

    fn get_last_round(&self) -> u32 {
        self.get_pending_round().map_or(self.iteration_count, |round| round.0)
    }
}

impl Store {
    pub(super) fn get_start_path(&self, task: &str) -> PathBuf {
        self.get_strategy_path(format_args!("start-{task}"))
    }

    pub(super) fn get_review_path(&self, round: Round) -> PathBuf {
        self.join_results_path(format_args!("{round}.review.json"))
    }

    pub(super) fn get_winner_path(&self, round: Round) -> PathBuf {
        self.join_results_path(format_args!("{round}.winner.json"))
    }

    /// Loads the state of `task`, after saving any other task's state to its own file, from which it can be resumed.
    /// A manually written file has no task id, so it is continued, and an unmodified copy is kept.
    pub(super) fn load_task_state(&self, task: &str, label: &str, goal: Goal) -> Result<State, KnowledgeError> {
        let mut state = match self.load_state()? {
            Some(state) if state.task.as_deref() == Some(task) => state,
            other => {
                if let Some(other) = &other {
                    let create_manual_id = || format!("by-hand-{}", compute_short_hash(json!(other).to_string()));
                    let other_task = other.task.clone().unwrap_or_else(create_manual_id);
                    files::write(&self.get_suspended_state_path(&other_task), other)?;
                }
                let suspended = files::read(&self.get_suspended_state_path(task))?;
                suspended.or(other.filter(|other| other.task.is_none())).unwrap_or_else(|| State::new(label, goal))
            }
        };
        (state.task, state.target_model, state.goal) = (Some(task.into()), label.into(), goal);
        Ok(state)
    }

    pub(super) fn load_baseline(&self, state: &State) -> Result<Build> {
        let Some(round) = state.baseline_round() else {
            let path = self.get_start_path(state.task.as_deref().unwrap_or_default());
            return Ok(files::read_required::<Start>(&path)?.build);
        };
        match files::read_required::<Strategy>(&self.get_strategy_path(round))?.offer {
            Offer::Candidate { build, .. } => Ok(build),
            _ => Err(self.create_state_error("`baseline_iter_id` names a round that had no candidate").into()),
        }
    }

    /// The directory of a server baseline. Each baseline has its own, so none is overwritten.
    pub(super) fn get_server_directory(&self, state: &State) -> PathBuf {
        let start = || format!("start-{}", state.task.as_deref().unwrap_or_default());
        self.get_iteration_directory(state.baseline_round().map_or_else(start, |round| round.to_string()))
            .join("server")
    }

    pub(super) fn save_server(&self, state: &State, source: &Source) -> Result<PathBuf> {
        let directory = self.get_server_directory(state);
        if !directory.exists() {
            let staging_directory = directory.with_extension("new");
            replace_with_source(source, &staging_directory)?;
            files::rename(&staging_directory, &directory)?;
        }
        Ok(directory)
    }

    pub(super) fn remove_round_files(&self, round: Round) -> Result<(), KnowledgeError> {
        let results = [self.get_review_path(round), self.get_result_path(round), self.get_note_path(round)];
        [self.get_strategy_path(round)].iter().chain(&results).try_for_each(|path| files::remove(path))?;
        remove_directory(&self.get_iteration_directory(round))
    }
}

/// Replaces the content of `directory` with `source`.
pub(super) fn replace_with_source(source: &Source, directory: &Path) -> Result<()> {
    remove_directory(directory)?;
    Ok(source.write(directory)?)
}
