//! The weight cache's directory: ownership checks, the write lock and LRU eviction.

use std::fs::{self, File};
use std::io;
#[cfg(unix)]
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use metainfer_util::file_lock::{FileLock, open_lock_file};

// The directory may contain unrelated files, so only files with these extensions are ever removed.
const COMPLETE_EXTENSION: &str = "metainfer-packed";
const PARTIAL_EXTENSION: &str = "metainfer-partial";
const LOCK_FILE: &str = "metainfer.lock";

const MAX_CACHE_BYTES: u64 = 32 << 30;
const MIN_FREE_BYTES: u64 = 2 << 30;
const LOCK_TIMEOUT: Duration = Duration::from_secs(120);
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(50);

pub(super) fn get_complete_path(cache: &Path, name: &str) -> PathBuf {
    cache.join(format!("{name}.{COMPLETE_EXTENSION}"))
}

pub(super) fn get_partial_path(cache: &Path, name: &str) -> PathBuf {
    cache.join(format!("{name}.{PARTIAL_EXTENSION}"))
}

/// Opens a file that no other user can have written, and updates its modification time for LRU eviction.
pub(super) fn open(path: &Path) -> io::Result<File> {
    // Opening a FIFO would block forever.
    if !path.symlink_metadata()?.is_file() {
        return Err(io::Error::other("it is not a file"));
    }
    let file = File::open(path)?;
    check_owner(&file.metadata()?)?;
    let _ = file.set_modified(SystemTime::now());
    Ok(file)
}

/// Fails if another user can write the file or directory.
pub(super) fn check_owner(metadata: &fs::Metadata) -> io::Result<()> {
    #[cfg(unix)]
    if metadata.uid() != rustix::process::geteuid().as_raw() || metadata.mode() & 0o022 != 0 {
        return Err(io::Error::other("it is writable by another user"));
    }
    Ok(())
}

/// Creates a file that only its owner can read, since the weights may be private.
pub(super) fn create(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    #[cfg(unix)]
    options.mode(0o600);
    options.write(true).create_new(true).open(path)
}

/// Writing past `ulimit -f` would kill the process.
pub(super) fn check_file_limit(bytes: u64) -> io::Result<()> {
    #[cfg(unix)]
    if rustix::process::getrlimit(rustix::process::Resource::Fsize).current.is_some_and(|limit| limit < bytes) {
        return Err(io::Error::other(format!("the file needs {bytes} bytes, which exceeds `ulimit -f`")));
    }
    Ok(())
}

/// Takes the directory's write lock, creating the directory if necessary. Waiting ends when `check_deadline` fails.
pub(super) fn acquire_lock(cache: &Path, check_deadline: impl Fn() -> io::Result<()>) -> io::Result<FileLock> {
    fs::create_dir_all(cache)?;
    let start = Instant::now();
    let should_retry = || if start.elapsed() > LOCK_TIMEOUT { Ok(false) } else { check_deadline().map(|()| true) };
    FileLock::acquire(open_lock_file(&cache.join(LOCK_FILE))?, LOCK_POLL_INTERVAL, should_retry)?
        .ok_or_else(|| io::Error::other(format!("another process has held its lock for more than {LOCK_TIMEOUT:?}")))
}

/// The cache's size limit, where `available_bytes` would be free without the cache.
pub(super) fn compute_size_limit(available_bytes: u64) -> u64 {
    MAX_CACHE_BYTES.min(available_bytes / 2).min(available_bytes.saturating_sub(MIN_FREE_BYTES))
}

/// Removes stale partial files, then the least recently used files until `required_bytes` fit the size limit. No
/// complete file is evicted if they can never fit. The caller must hold the write lock.
pub(super) fn evict_files(cache: &Path, required_bytes: u64, mut free_bytes: u64) -> io::Result<()> {
    let mut files = Vec::new();
    for entry in fs::read_dir(cache)?.flatten() {
        let (path, Ok(metadata)) = (entry.path(), entry.metadata()) else { continue };
        match path.extension().and_then(|extension| extension.to_str()) {
            Some(PARTIAL_EXTENSION) if fs::remove_file(&path).is_ok() => {
                free_bytes = free_bytes.saturating_add(metadata.len())
            }
            Some(COMPLETE_EXTENSION) => files.push((metadata.modified()?, metadata.len(), path)),
            _ => {}
        }
    }
    let mut used_bytes: u64 = files.iter().map(|(_, bytes, _)| bytes).sum();
    let size_limit = compute_size_limit(free_bytes.saturating_add(used_bytes));
    let Some(max_used_bytes) = size_limit.checked_sub(required_bytes) else {
        let (required_mib, limit_mib) = (required_bytes >> 20, size_limit >> 20);
        let reason = format!("the file needs {required_mib} MiB, and the cache's size limit there is {limit_mib} MiB");
        return Err(io::Error::new(io::ErrorKind::StorageFull, reason));
    };
    files.sort();
    for (_, bytes, path) in files {
        if used_bytes > max_used_bytes {
            fs::remove_file(path)?;
            used_bytes -= bytes;
        }
    }
    Ok(())
}
