//! This machine's private files, including those of both loops: versioned JSON, atomic writes and file locks.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use metainfer_util::file_lock::{FileLock, open_lock_file};
use metainfer_util::stored::Unreadable;
use metainfer_util::{atomic, stored};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{KnowledgeError, Result};

pub const FORMAT: u64 = 1;

pub(super) fn encode(content: &impl Serialize) -> Result<String> {
    stored::encode(content, FORMAT).map_err(|error| KnowledgeError::Invalid(format!("cannot write JSON: {error}")))
}

pub fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    read_bytes(path)?.map(|bytes| stored::decode(&bytes, FORMAT)).transpose().map_err(|reason| match reason {
        Unreadable::Damaged(reason) => KnowledgeError::Damaged { path: path.into(), why: reason },
        Unreadable::Later { found, .. } => KnowledgeError::NewerFormat { path: path.into(), format: found },
    })
}

pub fn read_bytes(path: &Path) -> Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        read => read.map(Some).map_err(KnowledgeError::io("read", path)),
    }
}

/// On disk when it returns.
pub fn write(path: &Path, content: &impl Serialize) -> Result<()> {
    make_parent(path)?;
    atomic::replace(path, encode(content)?, atomic::Options::durable()).map_err(KnowledgeError::io("write", path))
}

/// A file that is not there yet, and the directories above it.
pub(super) fn create(path: &Path, bytes: &[u8], executable: bool) -> Result<()> {
    make_parent(path)?;
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, if executable { 0o755 } else { 0o644 });
    let file = options.write(true).create_new(true).open(path);
    file.and_then(|mut file| file.write_all(bytes)).map_err(KnowledgeError::io("write", path))
}

pub fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.map_err(KnowledgeError::io("remove", path)),
    }
}

pub(super) fn make_parent(path: &Path) -> Result<()> {
    let directory = path.parent().unwrap_or(path);
    fs::create_dir_all(directory).map_err(KnowledgeError::io("make", directory))
}

/// Also creates the directories above `destination`.
pub fn rename(source: &Path, destination: &Path) -> Result<()> {
    make_parent(destination)?;
    fs::rename(source, destination).map_err(KnowledgeError::io("move", source))
}

pub fn create_temporary_directory() -> Result<tempfile::TempDir> {
    tempfile::tempdir().map_err(KnowledgeError::io("create", Path::new("a temporary directory")))
}

pub(super) fn absolute(path: &Path) -> Result<PathBuf> {
    std::path::absolute(path).map_err(KnowledgeError::io("find", path))
}

#[cfg_attr(not(unix), allow(unused_variables))]
pub(super) fn is_executable(metadata: &fs::Metadata) -> bool {
    #[cfg(unix)]
    return std::os::unix::fs::MetadataExt::mode(metadata) & 0o100 != 0;
    #[cfg(not(unix))]
    false
}

/// `None` if another process holds the lock for all of `timeout`.
pub(super) fn try_acquire_lock(path: &Path, timeout: Duration) -> Result<Option<FileLock>> {
    make_parent(path)?;
    let (file, start) = (open_lock_file(path).map_err(KnowledgeError::io("open", path))?, Instant::now());
    FileLock::acquire(file, Duration::from_millis(2), || Ok(start.elapsed() < timeout))
        .map_err(KnowledgeError::io("lock", path))
}

pub(super) fn acquire_lock(path: &Path, timeout: Duration) -> Result<FileLock> {
    let cause = || io::Error::other(format!("another process held it for the whole timeout of {timeout:?}"));
    try_acquire_lock(path, timeout)?.ok_or_else(|| KnowledgeError::io("lock", path)(cause()))
}
