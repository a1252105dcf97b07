//! The state directory: the journal, the operator's last command, and the locks that let only one nomad act.

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;

use metainfer_util::atomic;
use metainfer_util::file_lock::{self, FileLock};
use metainfer_util::stored::{self, Unreadable};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::commands::POLL_INTERVAL;
use super::state::FORMAT;
use super::{NomadError, Place, State};

const STATE_FILE: &str = "state.json";
const COMMAND_FILE: &str = "order.json";

/// Written only by the nomad that holds [`Lock::Act`].
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Journal {
    /// The provider that issued the instance ids.
    pub provider: Option<String>,
    /// The id of the last command that the state machine has processed.
    #[serde(rename = "order")]
    pub command_id: Option<u64>,
    #[serde(rename = "machine")]
    pub state: State,
}

/// Written by `go` and `off` without a lock, for the nomad that is acting or acts next.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct OperatorCommand {
    pub id: u64,
    #[serde(rename = "on")]
    pub is_on: bool,
    #[serde(rename = "place")]
    pub target: Option<Place>,
}

#[derive(Clone, Copy)]
pub(super) enum Lock {
    /// Held by the process that steps the state machine.
    Act,
    /// Held by `run`, `go` and `off`, and acquired first. A keeper does not hold it, and yields to its holder.
    Claim,
}

pub(super) struct Store(pub PathBuf);

impl Store {
    pub fn read_journal(&self) -> Result<Option<Journal>, NomadError> {
        let hint = "It lists the instances that are billed, so check the provider's console before you remove it";
        self.read(STATE_FILE, hint)
    }

    pub fn write_journal(&self, journal: &Journal) -> Result<(), NomadError> {
        self.write(STATE_FILE, journal)
    }

    pub fn read_command(&self) -> Result<Option<OperatorCommand>, NomadError> {
        self.read(COMMAND_FILE, "`nomad go` or `nomad off` rewrites it")
    }

    /// The last command, unless its id is `processed_id`.
    pub fn read_new_command(&self, processed_id: Option<u64>) -> Result<Option<OperatorCommand>, NomadError> {
        Ok(self.read_command()?.filter(|command| Some(command.id) != processed_id))
    }

    pub fn write_command(&self, command: &OperatorCommand) -> Result<(), NomadError> {
        self.write(COMMAND_FILE, command)
    }

    pub fn create_state_error(&self, reason: String) -> NomadError {
        NomadError::State { path: self.0.join(STATE_FILE), why: reason }
    }

    /// Retries while another process holds `lock`. Returns `None` once `should_retry` is false.
    pub fn acquire(&self, lock: Lock, mut should_retry: impl FnMut() -> bool) -> Result<Option<FileLock>, NomadError> {
        let path = self.get_lock_path(lock);
        let mut acquire = || {
            fs::create_dir_all(&self.0)?;
            let file = file_lock::open_lock_file(&path)?;
            atomic::copy_owner(&file, &self.0);
            FileLock::acquire(file, POLL_INTERVAL, || Ok(should_retry()))
        };
        acquire().map_err(NomadError::wrap_io_error("lock", &path))
    }

    /// Takes the lock for an instant, so callers of `acquire` must retry.
    pub fn is_held(&self, lock: Lock) -> bool {
        file_lock::is_locked(&self.get_lock_path(lock))
    }

    fn get_lock_path(&self, lock: Lock) -> PathBuf {
        self.0.join(match lock {
            Lock::Act => "act.lock",
            Lock::Claim => "claim.lock",
        })
    }

    fn read<T: DeserializeOwned>(&self, name: &str, hint: &str) -> Result<Option<T>, NomadError> {
        let path = self.0.join(name);
        let text = match metainfer_util::text::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            text => text.map_err(NomadError::wrap_io_error("read", &path))?,
        };
        stored::decode(text.as_bytes(), FORMAT.into()).map(Some).map_err(|error| {
            let reason = match error {
                Unreadable::Damaged(cause) => format!("it is damaged ({cause}). {hint}"),
                Unreadable::Later { found, .. } => format!("it has format {found}, which needs a newer MetaInfer"),
            };
            NomadError::State { path, why: reason }
        })
    }

    fn write(&self, name: &str, content: &impl Serialize) -> Result<(), NomadError> {
        let path = self.0.join(name);
        let options = atomic::Options { mode: Some(0o600), owner_of: Some(&self.0), ..atomic::Options::durable() };
        let write = || {
            fs::create_dir_all(&self.0)?;
            atomic::replace(&path, stored::encode(content, FORMAT.into())?, options)
        };
        write().map_err(NomadError::wrap_io_error("write", &path))
    }
}
