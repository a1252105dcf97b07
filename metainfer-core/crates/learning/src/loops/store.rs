//! Directory layout of a loop's state, decision log and per-round files. Each loop adds its own paths.

use std::fmt::Display;
use std::fs;
use std::marker::PhantomData;
use std::path::{Path, PathBuf};

use metainfer_knowledge::{KnowledgeError, to_safe_name};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::files;

const STATE: &str = "state.json";
const LOG: &str = "decision-log.jsonl";
const STRATEGIES: &str = "strategies";
const RESULTS: &str = "results";
const SUSPENDED_STATE_PREFIX: &str = "state-";

/// The content of a loop's `state.json`.
pub(crate) trait LoopState: Serialize + DeserializeOwned {
    /// The loop's directory, relative to the workspace.
    const DIRECTORY: &str;

    /// The start of a round's name, before its number.
    const ROUND_PREFIX: &str;

    /// Parses the round number at the start of `name`.
    fn parse_round_number(name: &str) -> Option<u32> {
        name.strip_prefix(Self::ROUND_PREFIX)?.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
    }

    /// The number of the last round that started.
    fn get_last_round(&self) -> u32;
}

pub(crate) struct Store<S> {
    pub workspace: PathBuf,
    state: PhantomData<S>,
}

impl<S: LoopState> Store<S> {
    pub fn new(workspace: &Path) -> Self {
        Self { workspace: workspace.to_owned(), state: PhantomData }
    }

    fn get_path(&self, name: &str) -> PathBuf {
        self.workspace.join(S::DIRECTORY).join(name)
    }

    pub fn get_strategy_path(&self, round: impl Display) -> PathBuf {
        self.get_path(STRATEGIES).join(format!("{round}.json"))
    }

    pub fn join_results_path(&self, name: impl Display) -> PathBuf {
        self.get_path(RESULTS).join(name.to_string())
    }

    pub fn get_result_path(&self, round: impl Display) -> PathBuf {
        self.join_results_path(format_args!("{round}.json"))
    }

    /// Stores a role's note, so that a restart pushes the same text without another call.
    pub fn get_note_path(&self, round: impl Display) -> PathBuf {
        self.join_results_path(format_args!("{round}.note.json"))
    }

    /// Stores the state of a suspended race or task while another runs.
    pub fn get_suspended_state_path(&self, name: &str) -> PathBuf {
        self.join_results_path(format_args!("{SUSPENDED_STATE_PREFIX}{}.json", to_safe_name(name)))
    }

    /// A directory under `iterations/`, such as a round's.
    pub fn get_iteration_directory(&self, name: impl Display) -> PathBuf {
        self.workspace.join("iterations").join(name.to_string())
    }

    pub fn load_state(&self) -> Result<Option<S>, KnowledgeError> {
        files::read(&self.get_path(STATE))
    }

    pub fn save_state(&self, state: &S) -> Result<(), KnowledgeError> {
        files::write(&self.get_path(STATE), state)
    }

    pub fn create_state_error(&self, reason: &str) -> KnowledgeError {
        KnowledgeError::Damaged { path: self.get_path(STATE), why: reason.into() }
    }

    /// The event that a step's last action produced.
    pub fn require_event<E>(&self, event: Option<E>) -> Result<E, KnowledgeError> {
        event.ok_or_else(|| self.create_state_error("`pending` ends with an action that produces no event"))
    }

    pub fn append_decision(&self, decision: &impl Serialize) -> Result<(), KnowledgeError> {
        files::append_log(&self.get_path(LOG), decision)
    }

    /// The highest round number among the stored files, directories and suspended states, or 0.
    pub fn find_last_round(&self) -> u32 {
        let directories = [self.get_path(STRATEGIES), self.get_path(RESULTS), self.get_iteration_directory("")];
        let get_round_number = |entry: fs::DirEntry| match entry.file_name().to_str()? {
            name if name.starts_with(SUSPENDED_STATE_PREFIX) => {
                Some(files::read::<S>(&entry.path()).ok()??.get_last_round())
            }
            name => S::parse_round_number(name),
        };
        directories.iter().flat_map(fs::read_dir).flatten().flatten().filter_map(get_round_number).max().unwrap_or(0)
    }
}
