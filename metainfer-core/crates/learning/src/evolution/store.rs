//! A machine's private files under `evolution/`. Writes are atomic.

use std::fs;
use std::path::{Path, PathBuf};

use metainfer_knowledge::KnowledgeError;
use metainfer_knowledge::race::Target;

use super::{Round, State};
use crate::loops::files::{read, rename, write};
use crate::loops::{self, LoopState};

pub(super) type Store = loops::Store<State>;

impl LoopState for State {
    const DIRECTORY: &str = "evolution";
    const ROUND_PREFIX: &str = "evo-";

    fn get_last_round(&self) -> u32 {
        self.evo_round
    }
}

impl Store {
    /// Stores the outputs of the round's completed agent calls.
    pub(super) fn get_call_cache_path(&self, round: Round) -> PathBuf {
        self.join_results_path(format_args!("{round}.calls.json"))
    }

    /// Stores the cost of one call, summed over its retries.
    pub(super) fn get_cost_record_path(&self, round: Round, call: &str) -> PathBuf {
        self.join_results_path(format_args!("{round}.{call}.spend.json"))
    }

    /// A retried call gets a new file, since the previous transcript may explain the pause.
    pub(super) fn allocate_transcript_path(&self, round: Round, call: &str) -> Result<PathBuf, KnowledgeError> {
        let directory = self.join_results_path(round);
        fs::create_dir_all(&directory).map_err(KnowledgeError::io("create", &directory))?;
        let mut stem = call.to_owned();
        while directory.join(format!("{stem}.log")).exists() && stem.len() < 200 {
            stem.push('+');
        }
        Ok(directory.join(stem + ".log"))
    }

    /// The state of this machine's unfinished race for `target`, if any.
    pub(super) fn load_unfinished(&self, target: &Target) -> Result<Option<State>, KnowledgeError> {
        let state = match self.load_state()?.filter(|state| matches_target(state, target)) {
            None => read(&self.get_suspended_state_path(target.id()))?,
            current => current,
        };
        Ok(state.filter(|state| !state.is_finished()))
    }

    /// Saves the state of any other race to its own file, from which it can be resumed.
    pub(super) fn suspend_other_race(&self, target: &Target) -> Result<(), KnowledgeError> {
        let Some(other) = self.load_state()?.filter(|state| !matches_target(state, target)) else { return Ok(()) };
        write(&self.get_suspended_state_path(other.target.as_ref().unwrap_or(&other.target_model)), &other)
    }

    pub(super) fn get_engine_directory(&self) -> PathBuf {
        self.workspace.join("engine")
    }

    /// Moves the content of `engine/` to `iterations/`, since it may be a user's work.
    pub(super) fn clear_engine_directory(&self, round: Round) -> Result<(), KnowledgeError> {
        let engine = self.get_engine_directory();
        if fs::read_dir(&engine).is_ok_and(|mut entries| entries.next().is_some()) {
            let mut backup_path = self.get_iteration_directory(format_args!("before-{round}"));
            while backup_path.symlink_metadata().is_ok() {
                backup_path.as_mut_os_string().push("+");
            }
            rename(&engine, &backup_path)?;
        }
        fs::create_dir_all(&engine).map_err(KnowledgeError::io("create", &engine))
    }
}

/// A manually written file has only the model's name, without its organization or directory.
fn matches_target(state: &State, target: &Target) -> bool {
    match &state.target {
        Some(id) => id == target.id(),
        None => Path::new(target.label()).file_name() == Path::new(&state.target_model).file_name(),
    }
}
