//! Download state on disk: versioned JSON records and lock files.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use metainfer_model::ModelError;
use metainfer_util::StopFlag;
use metainfer_util::file_lock::{FileLock, open_lock_file};
use metainfer_util::stored::{self, Unreadable};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::FetchError;

const VERSION_KEY: &str = "version";
const VERSION: u64 = 1;
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Returns `None` if the record is missing or corrupt.
pub(super) fn read_record<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, ModelError> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        read => read.map_err(ModelError::io("read", path))?,
    };
    stored::decode_cached(&bytes, VERSION_KEY, VERSION).map_err(|error| match error {
        Unreadable::Later { found, .. } => {
            ModelError::invalid(path, format!("a newer metainfer wrote it, in version {found}; upgrade this one"))
        }
        error => ModelError::invalid(path, error),
    })
}

/// Replaces the record atomically. The caller must hold a lock on its directory.
///
/// Unlike with `atomic::replace`, the temporary file has a fixed name, so killed downloads do not accumulate them.
pub(super) fn write_record(path: &Path, record: &impl Serialize) -> io::Result<File> {
    let text = stored::encode_with_key(record, VERSION_KEY, VERSION)?;
    let temp_path = path.with_added_extension("draft");
    let mut file = File::create(&temp_path)?;
    file.write_all(text.as_bytes())?;
    fs::rename(temp_path, path).map(|()| file)
}

pub(super) fn create_parent_directory(path: &Path) -> Result<(), ModelError> {
    path.parent().map_or(Ok(()), |parent| fs::create_dir_all(parent).map_err(ModelError::io("create", parent)))
}

/// Treats `NotFound` as success.
pub(super) fn ignore_not_found(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// Waits until no other process is downloading `description`. The holder may delete the lock file before releasing it.
pub(super) fn acquire_lock(path: &Path, description: &str, stop: &StopFlag) -> Result<FileLock, FetchError> {
    let mut has_warned = false;
    while !stop.is_stopped() {
        create_parent_directory(path)?;
        let file = match open_lock_file(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && !path.is_symlink() => continue,
            opened => opened.map_err(ModelError::io("create", path))?,
        };
        let should_retry = || {
            if !std::mem::replace(&mut has_warned, true) {
                tracing::warn!("waiting for another process that is downloading {description}");
            }
            Ok(!stop.is_stopped())
        };
        let lock = FileLock::acquire(file, LOCK_POLL_INTERVAL, should_retry).map_err(ModelError::io("lock", path))?;
        if let Some(lock) = lock.filter(|lock| lock.is_linked_at(path) && !stop.is_stopped()) {
            return Ok(lock);
        }
    }
    Err(FetchError::Stopped)
}
