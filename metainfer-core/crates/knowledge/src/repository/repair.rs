//! Durability of the workspace's git objects, and their repair from the remote after a power cut.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use gix::ObjectId;

use super::recipes::list_history;
use super::snapshot::{blob, get_commit_tree, walk_tree};
use super::store::acquire_lock;
use super::workspace::{KNOWN_REF, Workspace, find};
use super::{KnowledgeError, Result, generate_random_name, store};

/// The resolution of the coarsest file system's timestamps.
const TIMESTAMP_MARGIN: Duration = Duration::from_secs(2);
const REPAIR_LOCK_TIMEOUT: Duration = Duration::from_secs(600);
/// git words a damaged local repository in many ways, and a fetch reports it like a remote's failure.
const DAMAGE_WORDS: [&str; 5] = ["object", "corrupt", "packfile", "index", "bad ref"];

impl Workspace {
    /// Flushes the loose objects written since `time`. gix never does, and git does so only for packs by default.
    pub(super) fn sync_objects_since(&self, time: Option<SystemTime>) -> Result<()> {
        let is_recent = |path: &PathBuf| {
            let modified = path.metadata().and_then(|metadata| metadata.modified());
            modified.is_ok_and(|modified| time.is_none_or(|time| modified + TIMESTAMP_MARGIN >= time))
        };
        let objects = self.directory.join(".git/objects");
        let directories: Vec<_> = list_directory(&objects).filter(is_recent).collect();
        let files = directories.iter().flat_map(|directory| list_directory(directory));
        let files = files.filter(|path| parse_loose_id(path).is_some() && is_recent(path));
        // Other systems cannot flush through a read-only handle.
        for path in files.chain(directories.iter().cloned()).chain([objects]).filter(|_| cfg!(unix)) {
            // `git gc` may have packed and removed it meanwhile.
            if let Ok(file) = File::open(&path) {
                file.sync_all().map_err(KnowledgeError::io("sync", &path))?;
            }
        }
        Ok(())
    }

    /// Runs `operation`, and runs it again after a repair if it fails in a way that local damage would explain.
    pub(super) fn retry_after_repair<T>(&self, operation: impl Fn() -> Result<T>) -> Result<T> {
        let result = operation();
        let is_suspect = match &result {
            Err(KnowledgeError::Git(_)) => true,
            Err(KnowledgeError::Unreachable { cause, .. } | KnowledgeError::Refused { cause, .. }) => {
                DAMAGE_WORDS.iter().any(|word| cause.contains(word))
            }
            _ => false,
        };
        if !is_suspect {
            return result;
        }
        // Also if nothing is damaged any more, as another process may just have repaired it.
        self.repair().and_then(|_| operation())
    }

    /// The cheap part of the search for damage.
    pub(super) fn has_empty_objects(&self) -> bool {
        self.list_object_files().iter().any(|path| is_empty_file(path))
    }

    /// Rebuilds pack indexes, replaces damaged objects with the remote's, and restores refs from their reflogs.
    /// Returns a summary of the damage and the repair, if there was any damage.
    pub(super) fn repair(&self) -> Result<Option<String>> {
        let _guard = acquire_lock(&self.get_private_path("repair.lock"), REPAIR_LOCK_TIMEOUT)?;
        // First, as the objects of a pack without its index would count as lost.
        let mut messages = self.rebuild_pack_indexes()?;
        let damaged_files = self.find_damaged_files()?;
        let damage = match damaged_files.first() {
            Some(path) => Some(format!("{} is empty or corrupt", path.display())),
            None => match self.check_known_commit() {
                Err(error) => Some(error.to_string()),
                Ok(()) => self.find_unreadable_refs()?.first().map(|name| format!("{name} is unreadable")),
            },
        };
        if let Some(damage) = damage {
            let ref_messages = self.repair_from_remote(&damaged_files).map_err(|error| match error {
                KnowledgeError::Stopped => error,
                _ => KnowledgeError::Git(format!(
                    "the workspace's git repository is damaged ({damage}), and its repair failed: {error}"
                )),
            })?;
            let message = format!("{damage}; the repository was repaired");
            tracing::warn!("{message}");
            messages.push(message);
            messages.extend(ref_messages);
        }
        Ok((!messages.is_empty()).then(|| messages.join("; ")))
    }

    /// Returns one message for each local ref that it changed.
    fn repair_from_remote(&self, damaged_files: &[PathBuf]) -> Result<Vec<String>> {
        let quarantine = self.create_quarantine_path();
        self.replace_objects(damaged_files, &quarantine)?;
        // After the replacement, so that only an object that the remote lacks moves a ref. A fetch needs `HEAD`.
        let messages = self.restore_refs(&quarantine)?;
        messages.iter().for_each(|message| tracing::warn!("{message}"));
        self.restore_index(damaged_files, self.fetch_without_repair()?.commit)?;
        Ok(messages)
    }

    /// A new path under `damaged/`. The directory is created with its first file.
    pub(super) fn create_quarantine_path(&self) -> PathBuf {
        self.get_private_path("damaged").join(generate_random_name())
    }

    fn create_scratch_directory(&self) -> Result<tempfile::TempDir> {
        let private_directory = self.get_private_path("");
        let scratch = tempfile::Builder::new().prefix("repair-").tempdir_in(&private_directory);
        scratch.map_err(KnowledgeError::io("create a directory in", &private_directory))
    }

    /// Indexes each intact pack whose index is missing or corrupt. Returns one message for each.
    fn rebuild_pack_indexes(&self) -> Result<Vec<String>> {
        let is_intact = |path: &Path| fs::read(path).is_ok_and(|bytes| has_valid_checksum(&bytes));
        let mut messages = Vec::new();
        for pack in list_directory(&self.directory.join(".git/objects/pack")).filter(|path| is_pack_file(path)) {
            let index = pack.with_extension("idx");
            if pack == index || is_intact(&index) || !is_intact(&pack) {
                continue;
            }
            let scratch = self.create_scratch_directory()?;
            let new_index = scratch.path().join("rebuilt.idx");
            self.git().index_pack(&pack, &new_index, scratch.path())?;
            fs::rename(&new_index, &index).map_err(KnowledgeError::io("replace", &index))?;
            let message = format!("{} was missing or corrupt, and was repaired from its pack", index.display());
            tracing::warn!("{message}");
            messages.push(message);
        }
        Ok(messages)
    }

    /// Loose objects, packs and pack indexes.
    fn list_object_files(&self) -> Vec<PathBuf> {
        let directories = list_directory(&self.directory.join(".git/objects"));
        let files = directories.flat_map(|directory| list_directory(&directory));
        files.filter(|path| parse_loose_id(path).is_some() || is_pack_file(path)).collect()
    }

    fn find_damaged_files(&self) -> Result<Vec<PathBuf>> {
        let (repository, branch) = (self.repository()?, &self.identity.branch);
        let mut files = self.list_object_files();
        files.retain(|path| match parse_loose_id(path) {
            Some(id) => is_loose_object_damaged(&repository, path, id),
            None => fs::read(path).is_ok_and(|bytes| !has_valid_checksum(&bytes)),
        });
        let others = [KNOWN_REF.into(), format!("refs/remotes/origin/{branch}"), "index".into()];
        let others = others.map(|name: String| self.directory.join(".git").join(name));
        files.extend(others.into_iter().filter(|path| is_empty_file(path)));
        Ok(files)
    }

    /// Reads every commit up to the last fetched one, and every file of that one.
    fn check_known_commit(&self) -> Result<()> {
        let repository = self.repository()?;
        let Some(commit) = find(&repository, KNOWN_REF)? else { return Ok(()) };
        list_history(&repository, commit)?;
        let entries = walk_tree(&repository, get_commit_tree(&repository, commit)?, "")?;
        let mut blobs = entries.iter().filter(|entry| !entry.mode.is_commit());
        blobs.try_for_each(|entry| blob(&repository, entry.id).map(drop))
    }

    /// A fetch into the workspace would skip the objects that its refs claim it has, so this uses an empty repository.
    fn replace_objects(&self, damaged_files: &[PathBuf], quarantine: &Path) -> Result<()> {
        let scratch = self.create_scratch_directory()?;
        self.git().fetch_pack(&self.identity.branch, scratch.path())?;

        // Kept, since a damaged pack may still hold a person's unpushed commits.
        let (pack_files, other_files): (Vec<_>, Vec<_>) = damaged_files.iter().partition(|path| is_pack_file(path));
        let siblings =
            pack_files.iter().flat_map(|path| ["idx", "pack"].map(|extension| path.with_extension(extension)));
        siblings.filter(|path| path.exists()).try_for_each(|path| move_file(&path, quarantine))?;
        // A damaged pack can fail the lookup of an intact loose object, so those are checked again.
        let repository = self.repository()?;
        for path in other_files {
            if parse_loose_id(path).map_or_else(|| path.exists(), |id| is_loose_object_damaged(&repository, path, id)) {
                move_file(path, quarantine)?;
            }
        }
        // The index goes last, as it makes the pack visible.
        let mut packs: Vec<_> = list_directory(&scratch.path().join("objects/pack")).collect();
        packs.sort_by_key(|path| path.extension().is_some_and(|extension| extension == "idx"));
        packs.iter().try_for_each(|path| move_file(path, &self.directory.join(".git/objects/pack")))
    }

    /// Without its index git would see every file as deleted. A lost branch is restored by the next update.
    fn restore_index(&self, damaged_files: &[PathBuf], known_commit: ObjectId) -> Result<()> {
        if !damaged_files.contains(&self.directory.join(".git/index")) {
            return Ok(());
        }
        self.git().rebuild_index(self.repository()?.head_id().map_or(known_commit, gix::Id::detach))
    }
}

pub(super) fn list_directory(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn is_empty_file(path: &Path) -> bool {
    path.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.len() == 0)
}

fn is_loose_object_damaged(repository: &gix::Repository, path: &Path, id: ObjectId) -> bool {
    is_empty_file(path) || repository.find_object(id).is_err() && path.exists()
}

fn is_pack_file(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "pack" || extension == "idx")
        && path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"pack-"))
}

fn parse_loose_id(path: &Path) -> Option<ObjectId> {
    let (prefix, rest) = (path.parent()?.file_name()?, path.file_name()?);
    ObjectId::from_hex(&[prefix.as_encoded_bytes(), rest.as_encoded_bytes()].concat()).ok()
}

/// A pack and its index each end with the SHA-1 of all that precedes it.
fn has_valid_checksum(bytes: &[u8]) -> bool {
    let Some((content, checksum)) = bytes.split_last_chunk::<20>() else { return false };
    let mut hasher = gix::hash::hasher(gix::hash::Kind::Sha1);
    hasher.update(content);
    hasher.try_finalize().is_ok_and(|id| id.as_bytes() == checksum)
}

fn move_file(path: &Path, directory: &Path) -> Result<()> {
    store::rename(path, &directory.join(path.file_name().unwrap_or_default()))
}
