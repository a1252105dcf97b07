//! Scans an agent's working directory. Symlinks are not followed, since the agent may have created them.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use walkdir::{DirEntry, WalkDir};

use super::AgentError;
use super::secrets::Secrets;

const MAX_ENTRIES: usize = 50_000;
/// Larger files are never published.
const MAX_TEXT_FILE_BYTES: u64 = 4 << 20;

/// Size and modification time of each file.
#[derive(PartialEq, Eq)]
pub(super) struct DirectoryListing(BTreeMap<PathBuf, (u64, Option<SystemTime>)>);

impl DirectoryListing {
    pub(super) fn scan(working_directory: &Path) -> Self {
        let get_fingerprint = |metadata: fs::Metadata| (metadata.len(), metadata.modified().ok());
        let files = walk_files(working_directory);
        Self(files.filter_map(|file| Some((file.path().into(), get_fingerprint(file.metadata().ok()?)))).collect())
    }

    /// Redacts secrets in place, since an agent's files may be pushed to the fleet.
    pub(super) fn redact_secrets(&self, secrets: &Secrets) -> Result<(), AgentError> {
        for (path, _) in self.0.iter().filter(|(_, (size, _))| *size <= MAX_TEXT_FILE_BYTES) {
            if let Some(redacted) = fs::read(path).ok().and_then(|bytes| secrets.redact_file(&bytes)) {
                fs::write(path, redacted).map_err(AgentError::from_write_error(path))?;
            }
        }
        Ok(())
    }
}

/// Lists the text files under `paths` in order, without duplicate contents, up to `remaining_bytes` in total.
pub(super) fn list_text_files(paths: &[PathBuf], mut remaining_bytes: u64) -> Vec<PathBuf> {
    let mut seen = HashSet::new();
    let mut fits = |file: &DirEntry| {
        let remaining_after = remaining_bytes.checked_sub(file.metadata().ok()?.len())?;
        let text = fs::read_to_string(file.path()).ok().filter(|text| !text.contains('\0'))?;
        seen.insert(text).then(|| remaining_bytes = remaining_after)
    };
    let files = paths.iter().flat_map(|path| walk_files(path));
    files.filter(|file| fits(file).is_some()).map(DirEntry::into_path).collect()
}

/// Skips dotfiles, which hold the agent programs' internal state.
fn walk_files(directory: &Path) -> impl Iterator<Item = DirEntry> + use<> {
    let is_visible = |entry: &DirEntry| entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".");
    // Files sort before subdirectories, so that a large build directory cannot push the output past `MAX_ENTRIES`.
    let walk = WalkDir::new(directory).sort_by_key(|entry| (entry.file_type().is_dir(), entry.file_name().to_owned()));
    walk.into_iter().filter_entry(is_visible).take(MAX_ENTRIES).flatten().filter(|entry| entry.file_type().is_file())
}
