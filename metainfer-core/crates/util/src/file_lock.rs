//! Advisory locks between processes. The operating system releases the lock of a process that dies.

use std::fs::{File, TryLockError};
use std::io;
use std::path::Path;
use std::time::Duration;

/// An exclusive lock, held until it is dropped.
#[derive(Debug)]
#[must_use = "the lock is released when it is dropped"]
pub struct FileLock(File);

/// Creates the file if necessary, but not its directory.
pub fn open_lock_file(path: &Path) -> io::Result<File> {
    // Windows cannot lock a file that is open only for appending.
    File::options().read(true).append(true).create(true).open(path)
}

/// Takes a shared lock for an instant, so a concurrent [`FileLock::acquire`] may need a retry.
pub fn is_locked(path: &Path) -> bool {
    File::open(path).is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

impl FileLock {
    /// Calls `should_retry` after each contended attempt. Returns `None` once that is `false`, and passes on its error.
    pub fn acquire(
        file: File,
        poll_interval: Duration,
        mut should_retry: impl FnMut() -> io::Result<bool>,
    ) -> io::Result<Option<Self>> {
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Some(Self(file))),
                Err(TryLockError::Error(error)) => return Err(error),
                Err(TryLockError::WouldBlock) if should_retry()? => std::thread::sleep(poll_interval),
                Err(TryLockError::WouldBlock) => return Ok(None),
            }
        }
    }

    /// Whether `path` still names the locked file. The previous holder may have unlinked it. Always `true` off Unix.
    #[cfg_attr(not(unix), allow(unused_variables))]
    pub fn is_linked_at(&self, path: &Path) -> bool {
        #[cfg(unix)]
        {
            use std::os::unix::fs::MetadataExt;
            matches!((self.0.metadata(), path.metadata()), (Ok(locked), Ok(linked)) if locked.ino() == linked.ino())
        }
        #[cfg(not(unix))]
        true
    }
}

impl Drop for FileLock {
    fn drop(&mut self) {
        // Closing does not release the lock while a forked child still shares the descriptor.
        let _ = self.0.unlock();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lock_is_exclusive_until_dropped_even_if_the_descriptor_is_shared() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("lock");
        let file = open_lock_file(&path).unwrap();
        let _duplicate = file.try_clone().unwrap();
        let try_acquire = |file| FileLock::acquire(file, Duration::ZERO, || Ok(false));
        let mut first = try_acquire(file).unwrap();
        assert!(is_locked(&path));
        assert!(try_acquire(open_lock_file(&path).unwrap()).unwrap().is_none());

        let second = FileLock::acquire(open_lock_file(&path).unwrap(), Duration::ZERO, || Ok(first.take().is_some()));
        let second = second.unwrap().unwrap();
        assert!(second.is_linked_at(&path));
        std::fs::remove_file(&path).unwrap();
        assert_eq!(second.is_linked_at(&path), cfg!(not(unix)));
    }
}
