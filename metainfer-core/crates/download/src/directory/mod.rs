//! Synchronizes a directory with a source. The directory exists under its final name only when complete, even during an
//! update.

mod manifest;
mod staging;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

pub(super) use manifest::MANIFEST_FILE;
use manifest::{Manifest, ManifestEntry};
use metainfer_model::ModelError;
use metainfer_model::checkpoint::{INDEX_FILE, ShardIndex};
use staging::StagingArea;

use super::error::{create_download_error, create_not_found_error};
use super::source::{FileListing, RemoteFile, RequestContext};
use super::transfer::DownloadSession;
use super::{BUFFER_BYTES, FetchError, Fetched};

const MAX_REPORTED_NAMES: usize = 20;

/// Whether `directory` was downloaded and its files have not been modified since.
pub(super) fn is_unmodified(directory: &Path) -> bool {
    Manifest::read(directory).ok().flatten().is_some_and(|manifest| manifest.is_unmodified(directory))
}

/// Downloads the files that `list` returns into `directory`. `origin` identifies the source across revisions, and
/// `model` is the requested name.
pub(super) fn sync_directory(
    model: &str,
    origin: &str,
    directory: &Path,
    session: &mut DownloadSession,
    list: impl FnOnce(RequestContext) -> Result<FileListing, FetchError>,
) -> Result<Fetched, FetchError> {
    let directory = &resolve_target(directory)?;
    // A complete directory on a full or read-only disk needs no staging area.
    let staging = StagingArea::acquire(directory, session.stop);
    session.check_not_stopped()?;
    let manifest = read_matching_manifest(directory, origin)?;
    let intact = manifest.as_ref().map(|manifest| manifest.find_intact_files(directory, session)).transpose()?;
    let mut local_copy = LocalCopy { directory, manifest, intact: intact.unwrap_or_default() };
    let to_fetched = |manifest: &Manifest| Fetched::new(model, directory, manifest.list_files());
    let complete_copy = local_copy.get_complete_manifest(staging.is_ok()).map(to_fetched);

    if session.options.offline {
        let reason =
            format!("{} is not a complete copy of it, and offline mode (HF_HUB_OFFLINE) is on", directory.display());
        return Ok(complete_copy.ok_or_else(|| create_not_found_error(model, reason))?);
    }
    let updated = list(session.create_context(complete_copy.is_some())).and_then(|listing| match &complete_copy {
        Some(complete_copy) if local_copy.matches_listing(&listing.files) => Ok(complete_copy.clone()),
        _ => Ok(to_fetched(&local_copy.update(&staging?, model, origin, listing, session)?)),
    });
    super::fall_back_to_cached(updated, complete_copy, session)
}

/// The absolute path with symlinks resolved, because the link's target is what gets replaced.
fn resolve_target(directory: &Path) -> Result<PathBuf, FetchError> {
    let path = fs::canonicalize(directory).or_else(|_| std::path::absolute(directory));
    let path: PathBuf = path.map_err(ModelError::io("find", directory))?.components().collect();
    if path.file_name().is_none() || path.is_symlink() {
        return Err(create_occupied_error(&path, "it cannot be used as a directory; pass another path"));
    }
    Ok(path)
}

fn create_occupied_error(directory: &Path, reason: impl Into<String>) -> FetchError {
    FetchError::Occupied { path: directory.to_owned(), why: reason.into() }
}

/// The manifest of a directory that was fetched from `origin`, or `None` for one that is missing or empty.
fn read_matching_manifest(directory: &Path, origin: &str) -> Result<Option<Manifest>, FetchError> {
    let is_empty = match fs::read_dir(directory) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        Err(_) if directory.is_file() => {
            return Err(create_occupied_error(directory, "it is a file; pass a new directory"));
        }
        entries => entries.map_err(ModelError::io("read", directory))?.next().is_none(),
    };
    let reason = match Manifest::read(directory)? {
        Some(manifest) if manifest.source == origin => return Ok(Some(manifest)),
        Some(Manifest { source, .. }) => format!("it holds {source}; remove it, or pass another directory"),
        None if !is_empty => format!("it is not empty and has no valid {MANIFEST_FILE}; pass a new directory"),
        None if is_mount_point(directory) || std::env::current_dir().is_ok_and(|current| current == directory) => {
            "it is a mount point or the current directory; pass a new directory inside it".to_owned()
        }
        None => return Ok(None),
    };
    Err(create_occupied_error(directory, reason))
}

#[cfg(unix)]
fn is_mount_point(directory: &Path) -> bool {
    let device = |path: &Path| path.metadata().ok().map(|metadata| std::os::unix::fs::MetadataExt::dev(&metadata));
    directory.parent().and_then(device) != device(directory)
}

#[cfg(not(unix))]
fn is_mount_point(_directory: &Path) -> bool {
    false
}

/// The current content of the output directory.
struct LocalCopy<'a> {
    directory: &'a Path,
    manifest: Option<Manifest>,
    intact: BTreeSet<String>,
}

impl LocalCopy<'_> {
    /// The manifest, if all its files are intact. New mtimes are saved, so that a copied directory is verified only
    /// once.
    fn get_complete_manifest(&mut self, may_write: bool) -> Option<&Manifest> {
        let manifest = self.manifest.as_mut().filter(|manifest| manifest.files.len() == self.intact.len())?;
        if may_write && !manifest.is_unmodified(self.directory) {
            let _ = manifest.save(self.directory);
        }
        Some(manifest)
    }

    fn get_current_entry(&self, remote: &RemoteFile) -> Option<&ManifestEntry> {
        let entry = self.manifest.as_ref()?.files.get(&remote.name).filter(|_| self.intact.contains(&remote.name));
        entry.filter(|entry| (entry.bytes, &entry.version_tag) == (remote.size, &remote.version_tag))
    }

    fn matches_listing(&self, files: &[RemoteFile]) -> bool {
        files.len() == self.intact.len() && files.iter().all(|remote| self.get_current_entry(remote).is_some())
    }

    fn update(
        &self,
        staging: &StagingArea,
        model: &str,
        origin: &str,
        FileListing { source, files, skipped }: FileListing,
        session: &mut DownloadSession,
    ) -> Result<Manifest, FetchError> {
        if !skipped.is_empty() {
            tracing::warn!("{}", describe_skipped(origin, &skipped));
        }
        let (kept, missing): (Vec<_>, Vec<_>) =
            files.into_iter().partition(|remote| self.get_current_entry(remote).is_some());
        let context = session.create_context(false);
        let missing = context.map_parallel(&missing, |remote| {
            let remote = context.fetch_checksum(&*source, remote.clone())?;
            let part = staging.get_part_path(&remote);
            Ok((remote, part))
        })?;
        staging.remove_parts_except(&missing);
        session.download(source, &missing)?;

        let kept = kept.into_iter().map(|remote| {
            let checksum = self.get_current_entry(&remote).and_then(|entry| entry.checksum.clone());
            let path = self.directory.join(&remote.name);
            (RemoteFile { checksum, ..remote }, path)
        });
        let mut manifest = Manifest { source: origin.to_owned(), files: BTreeMap::new() };
        for (RemoteFile { name, size, version_tag, checksum, .. }, path) in kept.chain(missing) {
            staging.add(&path, name.as_ref())?;
            manifest.files.insert(name, ManifestEntry { bytes: size, version_tag, checksum, modified: None });
        }
        let build_path = &staging.build_path;
        check_shards_present(model, build_path)?;
        self.preserve_local_files(staging, &skipped)?;
        manifest.save(build_path)?;
        staging.commit()?;

        let unchecked = manifest.files.values().filter(|entry| entry.checksum.is_none()).count();
        if unchecked > 0 {
            tracing::warn!(
                "{origin} gives no checksum for {unchecked} of its {} files, so only their size was checked; \
                 add a SHA256SUMS file to verify them",
                manifest.files.len()
            );
        }
        Ok(manifest)
    }

    /// Preserves local copies of the `skipped` files, and files that the user added or edited. A file whose name the
    /// source also uses is renamed.
    fn preserve_local_files(&self, staging: &StagingArea, skipped: &BTreeSet<String>) -> Result<(), ModelError> {
        if !self.directory.exists() {
            return Ok(());
        }
        let mut conflicts = Vec::new();
        for entry in walkdir::WalkDir::new(self.directory).min_depth(1) {
            let entry = entry.map_err(|error| ModelError::io("read", self.directory)(error.into()))?;
            let name = entry.path().strip_prefix(self.directory).unwrap_or(entry.path()).to_owned();
            let relative_name = name.iter().map(|part| part.to_string_lossy()).collect::<Vec<_>>().join("/");
            let is_managed = self.intact.contains(&relative_name) && !skipped.contains(&relative_name);
            if entry.file_type().is_dir() || relative_name == MANIFEST_FILE || is_managed {
                continue;
            }
            let staged_path = staging.build_path.join(&name);
            match staged_path.exists() {
                true if is_prefix_of(entry.path(), &staged_path).unwrap_or(false) => {}
                true => conflicts.push((entry.into_path(), name)),
                false => staging.add(entry.path(), &name)?,
            }
        }
        for (path, mut name) in conflicts {
            while staging.build_path.join(&name).exists() {
                name.add_extension("local");
            }
            tracing::warn!("{} differed from the source's, and is kept as {}", path.display(), name.display());
            staging.add(&path, &name)?;
        }
        Ok(())
    }
}

/// The log message for the skipped `paths`. Files at the top level come first, as serving is likeliest to need those.
pub(crate) fn describe_skipped(origin: &str, paths: &BTreeSet<String>) -> String {
    let mut names: Vec<&str> = paths.iter().map(String::as_str).collect();
    names.sort_by_key(|name| name.contains('/'));
    if names.len() > MAX_REPORTED_NAMES {
        names.splice(MAX_REPORTED_NAMES.., ["..."]);
    }
    let (count, names) = (paths.len(), names.join(", "));
    format!("skipped {count} of the files in {origin} as trainer state or duplicate weights: {names}")
}

/// Whether `part` is a prefix of `full`, as after an interrupted copy.
fn is_prefix_of(part: &Path, full: &Path) -> io::Result<bool> {
    let (mut part, mut full) = (File::open(part)?, File::open(full)?);
    let (mut prefix_buffer, mut full_buffer) = (vec![0; BUFFER_BYTES], vec![0; BUFFER_BYTES]);
    while let count @ 1.. = part.read(&mut prefix_buffer)? {
        full.read_exact(&mut full_buffer[..count])?;
        if prefix_buffer[..count] != full_buffer[..count] {
            return Ok(false);
        }
    }
    Ok(true)
}

/// An object store also lists the files of an unfinished upload.
fn check_shards_present(model: &str, directory: &Path) -> Result<(), ModelError> {
    let index = ShardIndex::read(directory).ok().flatten().filter(|index| !index.is_stale(directory));
    if let Some(shard) = index.iter().flat_map(ShardIndex::list_shards).find(|shard| !directory.join(shard).exists()) {
        let reason = format!("{INDEX_FILE} lists the shard {shard}, which is missing; has the upload finished?");
        return Err(create_download_error(model, reason));
    }
    Ok(())
}
