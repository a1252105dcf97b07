//! One server's directory: its state, key and log, and the lock that serializes calls.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use metainfer_server::{ApiKey, SystemPolicy};
use metainfer_util::file_lock::FileLock;
use metainfer_util::stored::{self, Unreadable};
use metainfer_util::{StopFlag, atomic};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::model_files::compute_model_digests;
use super::setup::Setup;
use super::{Progress, Step, UpError};

pub(super) const KEY_FILE: &str = "key";
pub(super) const LOG_FILE: &str = "serve.log";
const OLD_LOG_FILE: &str = "serve.log.1";
/// The server's stdout: its address after the first load, or the error with which it exited.
pub(super) const RESULT_FILE: &str = "serve.json";
pub(super) const STATE_FILE: &str = "up.json";
/// The config generated for a single model.
pub(super) const GENERATED_CONFIG_FILE: &str = "generated.toml";
/// The text of the server's config, from which it can be restored after the original has changed.
pub(super) const CONFIG_SNAPSHOT_FILE: &str = "snapshot.toml";
const LOCK_FILE: &str = "up.lock";
const FORMAT: u64 = 1;

/// The last server started. It stores no process id, which could be reused by another process.
#[derive(Serialize, Deserialize)]
pub(super) struct State {
    format: u64,
    /// Distinguishes a copy of the directory, which does not own the server.
    dir: PathBuf,
    /// Appears on the server's command line.
    pub id: String,
    pub fingerprint: String,
    /// For each model, a digest of the identity of its files.
    #[serde(default)]
    pub model_digests: Vec<Option<String>>,
    /// The policy of later runs that name none. A state without the key dates from when the default was `strip`.
    #[serde(default = "get_former_default_policy")]
    system_policy: Option<SystemPolicy>,
    pub port: u16,
    #[serde(rename = "grace")]
    pub grace_period: Duration,
    /// Each GPU's free memory just before the start.
    pub free_mib: Vec<Option<u64>>,
    /// The server has been ready, and has passed the GPU check.
    pub is_accepted: bool,
}

fn get_former_default_policy() -> Option<SystemPolicy> {
    Some(SystemPolicy::Strip)
}

impl State {
    pub fn new(directory: &ServerDirectory, fingerprint: String, setup: &Setup, free_mib: Vec<Option<u64>>) -> Self {
        Self {
            format: FORMAT,
            dir: directory.path.clone(),
            id: format!("{:032x}", fastrand::u128(..)),
            fingerprint,
            model_digests: compute_model_digests(setup),
            system_policy: setup.saved_policy,
            port: setup.config.server.port,
            grace_period: setup.config.server.shutdown_grace,
            free_mib,
            is_accepted: false,
        }
    }

    /// Records the policy of a run that left the server unchanged. Returns whether it differed.
    pub fn update_policy(&mut self, setup: &Setup) -> bool {
        std::mem::replace(&mut self.system_policy, setup.saved_policy) != setup.saved_policy
    }
}

pub(super) struct ServerDirectory {
    pub path: PathBuf,
}

pub(super) fn describe_io_error(action: &str, path: &Path) -> impl Fn(io::Error) -> String {
    let prefix = format!("cannot {action} {}", path.display());
    move |cause| format!("{prefix}: {cause}")
}

/// Sorted, and empty if `directory` cannot be read.
pub(super) fn list_children(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut children: Vec<_> = entries.map(|entry| entry.path()).collect();
    children.sort();
    children
}

impl ServerDirectory {
    pub fn create(path: &Path) -> Result<Self, UpError> {
        let made = fs::create_dir_all(path).and_then(|()| fs::canonicalize(path));
        let path = made.map_err(describe_io_error("create the directory", path)).map_err(Step::Config.wrap_error())?;
        if path.to_str().is_none() {
            return Err(Step::Config.create_failure(format!("the path {} is not UTF-8", path.display())));
        }
        Ok(Self { path })
    }

    /// `None` if it does not exist. Other errors surface when it is read.
    pub fn open(path: &Path) -> Option<Self> {
        match fs::canonicalize(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            found => Some(Self { path: found.unwrap_or_else(|_| path.to_owned()) }),
        }
    }

    /// Blocks until the lock is acquired or `stop` is set.
    pub fn acquire_lock(&self, progress: &mut dyn FnMut(Progress), stop: &StopFlag) -> Result<FileLock, UpError> {
        let path = self.path.join(LOCK_FILE);
        let failed = |cause| Step::Config.create_failure(describe_io_error("lock", &path)(cause));
        let file = create_options().read(true).append(true).open(&path).map_err(failed)?;
        let mut queued = Some(Progress::Queued);
        let should_retry = || {
            if stop.is_stopped() {
                return Ok(false);
            }
            queued.take().into_iter().for_each(&mut *progress);
            Ok(true)
        };
        let lock = FileLock::acquire(file, super::process::POLL_INTERVAL, should_retry).map_err(failed)?;
        lock.ok_or_else(|| Step::Config.create_stopped_error())
    }

    pub fn read_own_state(&self) -> Result<Option<State>, String> {
        Ok(self.read_state()?.filter(|state| state.dir == self.path))
    }

    /// Unlike the server, the policy stays with a directory that is moved or copied.
    pub fn read_saved_policy(&self) -> Result<Option<SystemPolicy>, String> {
        Ok(self.read_state()?.and_then(|state| state.system_policy))
    }

    fn read_state(&self) -> Result<Option<State>, String> {
        let Some(text) = self.read(STATE_FILE)? else { return Ok(None) };
        let path = self.path.join(STATE_FILE);
        stored::decode(text.as_bytes(), FORMAT).map(Some).map_err(|error| match error {
            Unreadable::Damaged(cause) => {
                format!("{} is damaged ({cause}); stop its server, if any, and remove the file", path.display())
            }
            Unreadable::Later { found, .. } => {
                format!("{} has format {found}, and this release reads format {FORMAT}; upgrade", path.display())
            }
        })
    }

    pub fn save_state(&self, state: &State) -> Result<(), String> {
        self.replace(STATE_FILE, &stored::encode(state, FORMAT).map_err(|error| error.to_string())?).map(drop)
    }

    /// Other content is an error, so that a user's own file is never overwritten.
    pub fn read_key(&self) -> Result<Option<ApiKey>, String> {
        match self.read(KEY_FILE)?.map(|text| ApiKey::new(&text)) {
            Some(key) if key.secret().is_empty() => Ok(None),
            Some(key) if !key.is_sendable() => {
                Err(format!("{} must contain only a key, in ASCII with no spaces", self.path.join(KEY_FILE).display()))
            }
            key => Ok(key),
        }
    }

    pub fn save_key(&self, key: &ApiKey) -> Result<(), String> {
        self.replace(KEY_FILE, key.secret()).map(drop)
    }

    /// Opens a new server's stdin, stdout and stderr. The key goes on stdin, so it is in no command line or
    /// environment.
    pub fn open_streams(&self) -> Result<[File; 3], String> {
        let [key, result, log] = [KEY_FILE, RESULT_FILE, LOG_FILE].map(|name| self.path.join(name));
        if log.exists() {
            fs::rename(&log, self.path.join(OLD_LOG_FILE)).map_err(describe_io_error("rename", &log))?;
        }
        Ok([
            File::open(&key).map_err(describe_io_error("read", &key))?,
            create_options().write(true).truncate(true).open(&result).map_err(describe_io_error("write", &result))?,
            create_options().append(true).open(&log).map_err(describe_io_error("write", &log))?,
        ])
    }

    /// Reads `field` from the last JSON line that has it. A wrapper script may have printed other lines.
    fn read_result_field(&self, field: &str) -> Option<String> {
        let text = self.read(RESULT_FILE).ok()??;
        text.lines().rev().find_map(|line| Some(serde_json::from_str::<Value>(line).ok()?[field].as_str()?.to_owned()))
    }

    pub fn read_address(&self) -> Option<SocketAddr> {
        self.read_result_field("url")?.strip_prefix("http://")?.parse().ok()
    }

    pub fn read_last_error(&self) -> Option<String> {
        self.read_result_field("error")
    }

    pub fn read(&self, name: &str) -> Result<Option<String>, String> {
        let path = self.path.join(name);
        match fs::read_to_string(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            text => text.map(Some).map_err(describe_io_error("read", &path)),
        }
    }

    /// Writes atomically, with mode 0600.
    pub fn replace(&self, name: &str, text: &str) -> Result<PathBuf, String> {
        let path = self.path.join(name);
        atomic::replace(&path, format!("{}\n", text.trim_end()), atomic::Options::private())
            .map_err(describe_io_error("write", &path))?;
        Ok(path)
    }
}

/// Options that create a missing file, with mode 0600.
fn create_options() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.create(true);
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options
}
