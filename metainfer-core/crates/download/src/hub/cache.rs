//! One model's entry in the cache, in the `huggingface_hub` layout: content in `blobs/<etag>`, symlinks to it in
//! `snapshots/<commit>/`, and a commit in `refs/<revision>`.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use metainfer_model::ModelError;
use metainfer_util::file_lock::FileLock;
use metainfer_util::{StopFlag, atomic};

use super::ModelId;
use crate::FetchError;
use crate::checksum::is_hex;
use crate::disk::{acquire_lock, create_parent_directory};

pub(super) fn is_commit(text: &str) -> bool {
    is_hex(text, 40)
}

pub(super) struct Cache {
    directory: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub(super) fn new(root: &Path, id: &ModelId) -> Self {
        let name = format!("models--{}", id.repository.replace('/', "--"));
        Self { directory: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub(super) fn get_snapshot_path(&self, commit: &str) -> PathBuf {
        self.directory.join("snapshots").join(commit)
    }

    pub(super) fn get_blob_path(&self, etag: &str) -> PathBuf {
        self.directory.join("blobs").join(etag)
    }

    /// The commit that `revision` resolved to at the last download.
    fn resolve_revision(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.to_owned());
        }
        let saved = fs::read_to_string(self.directory.join("refs").join(revision)).ok()?;
        Some(saved.trim().to_owned()).filter(|commit| is_commit(commit))
    }

    /// The snapshot of `revision`, which may be incomplete.
    pub(super) fn find_snapshot(&self, revision: &str) -> Option<PathBuf> {
        Some(self.get_snapshot_path(&self.resolve_revision(revision)?)).filter(|path| path.is_dir())
    }

    pub(super) fn set_commit(&self, revision: &str, commit: &str) -> Result<(), ModelError> {
        if self.resolve_revision(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        let path = self.directory.join("refs").join(revision);
        create_parent_directory(&path)?;
        let options = atomic::Options { drafts: Some(&self.directory), ..Default::default() };
        atomic::replace(&path, commit, options).map_err(ModelError::io("write", &path))
    }

    fn get_no_exist_path(&self, commit: &str, file: &str) -> PathBuf {
        self.directory.join(".no_exist").join(commit).join(file)
    }

    pub(super) fn is_known_absent(&self, commit: &str, file: &str) -> bool {
        self.get_no_exist_path(commit, file).exists()
    }

    /// The marker only saves a later request, so a read-only cache is not an error.
    pub(super) fn mark_absent(&self, commit: &str, file: &str) {
        let marker_path = self.get_no_exist_path(commit, file);
        if create_parent_directory(&marker_path).is_ok() {
            let _ = File::create(marker_path);
        }
    }

    /// Waits until no other process is writing this blob.
    pub(super) fn lock(&self, etag: &str, model: &str, stop: &StopFlag) -> Result<FileLock, FetchError> {
        acquire_lock(&self.locks.join(format!("{etag}.lock")), model, stop)
    }

    /// Links a completed blob into a snapshot.
    pub(super) fn publish(&self, etag: &str, commit: &str, file: &str, keeps_blob: bool) -> Result<(), ModelError> {
        let path = self.get_snapshot_path(commit).join(file);
        create_parent_directory(&path)?;
        if path.is_symlink() {
            fs::remove_file(&path).map_err(ModelError::io("replace", &path))?;
        }
        let target = format!("{}blobs/{etag}", "../".repeat(file.split('/').count() + 1));
        // Without symlinks, `huggingface_hub` also stores the file itself in the snapshot.
        let blob = self.get_blob_path(etag);
        let copy_or_move = |_| if keeps_blob { fs::copy(&blob, &path).map(drop) } else { fs::rename(&blob, &path) };
        #[cfg(unix)]
        let linked = std::os::unix::fs::symlink(target, &path);
        #[cfg(not(unix))]
        let linked = Err(format!("cannot link to {target}"));
        linked.or_else(copy_or_move).map_err(ModelError::io("create", &path))
    }
}
