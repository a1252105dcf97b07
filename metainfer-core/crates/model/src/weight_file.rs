//! An open file of a checkpoint, and whether it has changed since it was opened.

use std::fs::{File, Metadata};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use metainfer_compute::MappedFile;

use super::ModelError;

/// The timestamp resolution of a file system that keeps whole seconds or pairs of them, and of any other.
const COARSE_RESOLUTION: Duration = Duration::from_secs(2);
const FINE_RESOLUTION: Duration = Duration::from_millis(20);

#[derive(Debug)]
#[doc(hidden)]
pub struct WeightFile {
    path: PathBuf,
    pub handle: File,
    pub(super) mapping: MappedFile,
    metadata_at_open: Metadata,
}

impl WeightFile {
    pub(super) fn open(path: &Path) -> Result<Self, ModelError> {
        let open = || {
            let handle = File::open(path)?;
            let metadata_at_open = handle.metadata()?;
            Ok(Self { path: path.to_owned(), mapping: MappedFile::new(&handle)?, handle, metadata_at_open })
        };
        open().map_err(ModelError::io("read", path))
    }

    /// Waits until any write would change the file's timestamps, which only a file that was just written needs.
    pub fn wait_until_settled(&self) {
        let Some(changed) = get_change_time(&self.metadata_at_open) else { return };
        let resolution = if changed.subsec_nanos() == 0 { COARSE_RESOLUTION } else { FINE_RESOLUTION };
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        // A time further ahead comes from another machine's clock.
        let remaining = changed.saturating_add(resolution).checked_sub(now);
        std::thread::sleep(remaining.filter(|&remaining| remaining <= COARSE_RESOLUTION).unwrap_or_default());
    }

    /// Fails if what was read from the file may be a mix of two versions.
    pub fn check_unchanged(&self) -> Result<(), ModelError> {
        let before = &self.metadata_at_open;
        let now = self.handle.metadata().map_err(ModelError::io("read", &self.path))?;
        let is_modified = (before.len(), before.modified().ok()) != (now.len(), now.modified().ok());
        let reason = if is_modified || is_replaced(before, &now) {
            "the file changed while the model was loading; load it again once it has been written"
        } else if self.mapping.has_read_error() {
            "reading the file failed while the model was loading; check its disk or mount"
        } else {
            return Ok(());
        };
        Err(ModelError::invalid(&self.path, reason))
    }
}

/// The inode's change time since the Unix epoch, which no program can set back.
#[cfg(unix)]
fn get_change_time(metadata: &Metadata) -> Option<Duration> {
    use std::os::unix::fs::MetadataExt;
    Some(Duration::new(metadata.ctime().try_into().ok()?, metadata.ctime_nsec().try_into().ok()?))
}

#[cfg(not(unix))]
fn get_change_time(metadata: &Metadata) -> Option<Duration> {
    metadata.modified().ok()?.duration_since(SystemTime::UNIX_EPOCH).ok()
}

/// Whether the file was rewritten with its modification time restored, or removed, as a trainer replaces one shard after
/// another. A new hard link, mode or owner moves the change time too, and is harmless.
#[cfg(unix)]
fn is_replaced(before: &Metadata, now: &Metadata) -> bool {
    use std::os::unix::fs::MetadataExt;
    let get_attributes = |metadata: &Metadata| (metadata.nlink(), metadata.mode(), metadata.uid(), metadata.gid());
    get_change_time(before) != get_change_time(now)
        && (now.nlink() == 0 || get_attributes(before) == get_attributes(now))
}

#[cfg(not(unix))]
fn is_replaced(_: &Metadata, _: &Metadata) -> bool {
    false
}
