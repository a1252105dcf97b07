//! The hidden staging directory next to the output directory. Files are downloaded into it, then moved with one rename.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use metainfer_model::ModelError;
use metainfer_util::StopFlag;
use metainfer_util::file_lock::FileLock;

use crate::FetchError;
use crate::checksum::hash_to_file_name;
use crate::disk::{acquire_lock, create_parent_directory, ignore_not_found};
use crate::source::RemoteFile;

/// Only one process holds a directory's staging area at a time.
pub(super) struct StagingArea {
    directory: PathBuf,
    root: PathBuf,
    /// Holds the previous content of `directory` during a commit.
    backup_path: PathBuf,
    parts_path: PathBuf,
    /// The directory under construction.
    pub(super) build_path: PathBuf,
    _lock: FileLock,
}

impl StagingArea {
    /// `directory` is absolute and has a name.
    pub(super) fn acquire(directory: &Path, stop: &StopFlag) -> Result<Self, FetchError> {
        let root = directory.with_file_name(format!(".{}.fetch", directory.file_name().unwrap_or_default().display()));
        let lock = acquire_lock(&root.join("lock"), &format!("to {}", directory.display()), stop)?;
        let [backup_path, parts_path, build_path] = ["old", "parts", "next"].map(|name| root.join(name));
        let staging = Self { directory: directory.to_owned(), root, backup_path, parts_path, build_path, _lock: lock };
        // A process may have been killed between the two renames in `commit`.
        if staging.backup_path.exists() && !directory.exists() {
            fs::rename(&staging.backup_path, directory).map_err(ModelError::io("restore", directory))?;
        }
        for leftover in [&staging.backup_path, &staging.build_path] {
            ignore_not_found(fs::remove_dir_all(leftover)).map_err(ModelError::io("remove", leftover))?;
        }
        Ok(staging)
    }

    pub(super) fn get_part_path(&self, remote: &RemoteFile) -> PathBuf {
        let checksum = remote.checksum.as_ref().map(|checksum| &checksum.hex);
        let identity = serde_json::json!([remote.name, remote.size, remote.version_tag, remote.etag, checksum]);
        self.parts_path.join(hash_to_file_name(&identity.to_string()))
    }

    /// Deletes partial downloads other than `retained`.
    pub(super) fn remove_parts_except(&self, retained: &[(RemoteFile, PathBuf)]) {
        let retained: std::collections::HashSet<_> = retained.iter().map(|(_, path)| path).collect();
        for path in fs::read_dir(&self.parts_path).into_iter().flatten().flatten().map(|entry| entry.path()) {
            if !retained.contains(&path.with_extension("")) {
                let _ = fs::remove_file(path);
            }
        }
    }

    /// Links or copies a file into the build directory, keeping the original so that a failure loses nothing. Without
    /// hard links, a downloaded part is moved instead.
    pub(super) fn add(&self, from: &Path, name: &Path) -> Result<(), ModelError> {
        let to = self.build_path.join(name);
        create_parent_directory(&to)?;
        match fs::hard_link(from, &to) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Err(error),
            Err(_) if from.starts_with(&self.parts_path) => fs::rename(from, &to),
            Err(_) => fs::copy(from, &to).and_then(|_| File::open(&to)?.sync_all()),
            linked => linked,
        }
        .map_err(ModelError::io("create", &self.directory.join(name)))
    }

    /// Renames the build directory to the output directory.
    pub(super) fn commit(&self) -> Result<(), ModelError> {
        fsync_directories(&self.build_path);
        if let Ok(before) = self.directory.metadata() {
            let _ = fs::set_permissions(&self.build_path, before.permissions());
            fs::rename(&self.directory, &self.backup_path).map_err(ModelError::io("replace", &self.directory))?;
        }
        if let Err(error) = fs::rename(&self.build_path, &self.directory) {
            let _ = fs::rename(&self.backup_path, &self.directory);
            return Err(ModelError::io("create", &self.directory)(error));
        }
        let _ = self.directory.parent().map(|parent| File::open(parent)?.sync_all());
        let _ = fs::remove_dir_all(&self.backup_path);
        self.remove_parts_except(&[]);
        Ok(())
    }
}

/// Best effort: not every platform can fsync a directory, and the file contents are already synced.
fn fsync_directories(directory: &Path) {
    for entry in walkdir::WalkDir::new(directory).into_iter().flatten().filter(|entry| entry.file_type().is_dir()) {
        let _ = File::open(entry.path()).and_then(|directory| directory.sync_all());
    }
}

impl Drop for StagingArea {
    /// Keeps only resumable partial downloads.
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.build_path);
        let _ = fs::remove_dir(&self.parts_path);
        // On other platforms, a waiting process cannot detect that its lock file was deleted.
        if cfg!(unix) {
            let _ = fs::remove_file(self.root.join("lock"));
            let _ = fs::remove_dir(&self.root);
        }
    }
}
