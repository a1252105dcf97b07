//! A machine's clone of the knowledge repository: who it is, and the last commit that it knows the remote to have had.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use gix::ObjectId;
use metainfer_util::file_lock::FileLock;
use metainfer_util::{StopFlag, atomic};
use serde::{Deserialize, Serialize};

use super::git::Git;
use super::remote::Remote;
use super::store::{acquire_lock, try_acquire_lock};
use super::{KnowledgeError, Result, Snapshot, WorkspaceOptions, generate_random_name, store, to_safe_name};

/// Under `.git`, which agents cannot write.
const PRIVATE_DIRECTORY: &str = ".git/metainfer";
pub(super) const IDENTITY_FILE: &str = "workspace.json";
/// Not `origin/<branch>`: a person's git writes and locks that one.
pub(super) const KNOWN_REF: &str = "refs/metainfer/known";

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Identity {
    pub machine_id: String,
    /// Tells apart two workspaces that were given one machine id.
    pub key: String,
    pub branch: String,
}

/// One machine's clone of the knowledge repository. It is cheap to clone, and threads and processes may share it.
#[derive(Clone, derive_more::Debug)]
#[debug("Workspace {{ folder: {directory:?}, machine_id: {:?}, remote: {:?}, .. }}", self.machine_id(), remote.redact())]
pub struct Workspace {
    pub(super) directory: PathBuf,
    pub(super) identity: Identity,
    pub(super) remote: Remote,
    pub(super) options: Arc<WorkspaceOptions>,
    pub(super) stop: StopFlag,
    /// Local paths and their placeholders, longest first.
    pub(super) redacted_paths: Arc<[(String, &'static str)]>,
}

impl Workspace {
    /// Makes `directory` a workspace of `remote`, a path or any address that git takes.
    ///
    /// The directory may be new, hold files or be a clone of that remote already: nothing in it is overwritten.
    /// Joining again is harmless, and can change the machine id.
    pub fn join(remote: &str, directory: impl AsRef<Path>, machine_id: &str) -> Result<Self> {
        WorkspaceOptions::default().join(remote, directory, machine_id)
    }

    /// Opens a directory that has joined, without asking the remote.
    pub fn open(directory: impl AsRef<Path>) -> Result<Self> {
        Self::load(directory.as_ref(), &WorkspaceOptions::default())
    }

    pub(super) fn load(directory: &Path, options: &WorkspaceOptions) -> Result<Self> {
        Self::load_if_joined(directory, options)?
            .ok_or_else(|| KnowledgeError::NotAWorkspace { folder: directory.into() })
    }

    pub(super) fn load_if_joined(directory: &Path, options: &WorkspaceOptions) -> Result<Option<Self>> {
        let directory = store::absolute(directory)?;
        let identity = store::read(&directory.join(PRIVATE_DIRECTORY).join(IDENTITY_FILE))?;
        identity.map(|identity| Self::assemble(directory, identity, options)).transpose()
    }

    pub(super) fn assemble(directory: PathBuf, identity: Identity, options: &WorkspaceOptions) -> Result<Self> {
        let remote = origin(&directory)?.ok_or_else(|| KnowledgeError::NotAWorkspace { folder: directory.clone() })?;
        let options = Arc::new(options.clone());
        Ok(Self { directory, identity, remote, options, stop: StopFlag::default(), redacted_paths: Arc::default() })
    }

    /// The same workspace, whose calls stop waiting for the remote once `stop` is raised.
    #[must_use]
    pub fn interruptible(&self, stop: &StopFlag) -> Self {
        Self { stop: stop.clone(), ..self.clone() }
    }

    /// The work tree, as an absolute path.
    pub fn folder(&self) -> &Path {
        &self.directory
    }

    /// The id that this machine joined with.
    pub fn machine_id(&self) -> &str {
        &self.identity.machine_id
    }

    /// The remote's address, to join it with. It may hold a password, so log [`shown_remote`](Self::shown_remote).
    pub fn remote(&self) -> &str {
        self.remote.address()
    }

    /// The remote's address without its password or token.
    pub fn shown_remote(&self) -> String {
        self.remote.redact()
    }

    /// The remote, if it lies on this machine's file system.
    #[doc(hidden)]
    pub fn get_remote_directory(&self) -> Option<PathBuf> {
        self.remote.path()
    }

    /// Takes the workspace's lock for one kind of work, such as `learn`, or fails at once with
    /// [`KnowledgeError::Busy`]. It is freed when the guard is dropped or the process dies.
    #[doc(hidden)]
    pub fn lock(&self, purpose: &str) -> Result<FileLock> {
        let guard =
            try_acquire_lock(&self.get_private_path("locks").join(to_safe_name(purpose)), std::time::Duration::ZERO)?;
        guard.ok_or_else(|| KnowledgeError::Busy { purpose: purpose.into(), folder: self.directory.clone() })
    }

    /// The last commit that this machine knows the remote to have had. It asks the remote only to replace damaged files.
    pub fn snapshot(&self) -> Result<Snapshot> {
        self.retry_after_repair(|| {
            let repository = self.repository()?;
            let missing = || KnowledgeError::Git(format!("{KNOWN_REF} is missing; run `metainfer knowledge sync`"));
            let commit = find(&repository, KNOWN_REF)?.ok_or_else(missing)?;
            Snapshot::new(self, repository, commit)
        })
    }

    /// The remote's commit as of now. It leaves the work tree and the queue alone.
    #[doc(hidden)]
    pub fn fetch(&self) -> Result<Snapshot> {
        self.retry_after_repair(|| self.fetch_without_repair())
    }

    pub(super) fn fetch_without_repair(&self) -> Result<Snapshot> {
        let before = find(&self.repository()?, KNOWN_REF).ok().flatten();
        // With a ref of its own, a fetch neither waits for another nor meets the lock of one that was killed.
        let incoming = format!("refs/metainfer/incoming-{}", generate_random_name());
        self.git().fetch(&self.identity.branch, &incoming)?;
        let repository = self.repository()?;
        let commit =
            find(&repository, &incoming)?.ok_or_else(|| self.git().unreachable("the fetch brought nothing"))?;
        if before != Some(commit) {
            self.record_known_commit(&repository, before, commit)?;
        }
        store::remove(&self.directory.join(".git").join(incoming))?;
        Snapshot::new(self, repository, commit)
    }

    /// Records a commit that the remote had after it had `before`, unless another process has recorded a later one.
    pub(super) fn record_known_commit(
        &self,
        repository: &gix::Repository,
        before: Option<ObjectId>,
        seen: ObjectId,
    ) -> Result<()> {
        let _guard = acquire_lock(&self.get_private_path("known.lock"), self.options.timeout)?;
        let current = find(repository, KNOWN_REF).ok().flatten();
        let superseded = current.is_some_and(|current| {
            Some(current) != before && (current == seen || repository.is_ancestor(seen, current).unwrap_or(false))
        });
        if superseded {
            return Ok(());
        }
        // A loose ref, written directly. gix would wait for `packed-refs.lock`, and a stale one would stop all work.
        let (drafts, path) = (self.directory.join(PRIVATE_DIRECTORY), self.directory.join(".git").join(KNOWN_REF));
        store::make_parent(&path)?;
        // After a power cut the ref must not name an object that never reached the disk.
        self.sync_objects_since(path.metadata().and_then(|metadata| metadata.modified()).ok())?;
        let options = atomic::Options { drafts: Some(&drafts), synced: atomic::Synced::Content, ..Default::default() };
        atomic::replace(&path, format!("{seen}\n"), options).map_err(KnowledgeError::io("write", &path))
    }

    /// Packs what fetches have left, once there is much of it. Nothing depends on that.
    #[doc(hidden)]
    pub fn collect_garbage(&self) {
        if let Err(error) = self.git().collect_garbage() {
            tracing::debug!("{error}");
        }
    }

    pub(super) fn git(&self) -> Git<'_> {
        Git { directory: Some(&self.directory), remote: &self.remote, timeout: self.options.timeout, stop: &self.stop }
    }

    /// Opened anew each time, since a handle has a fixed capacity for packs beyond those that it first saw.
    pub(super) fn repository(&self) -> Result<gix::Repository> {
        open_repository(&self.directory.join(".git"))
    }

    pub(crate) fn get_private_path(&self, name: &str) -> PathBuf {
        self.directory.join(PRIVATE_DIRECTORY).join(name)
    }
}

pub(super) fn is_joined(directory: &Path) -> bool {
    directory.join(PRIVATE_DIRECTORY).join(IDENTITY_FILE).is_file()
}

/// Reads neither the environment nor the user's configuration.
pub(super) fn open_repository(git_directory: &Path) -> Result<gix::Repository> {
    gix::open_opts(git_directory, gix::open::Options::isolated().open_path_as_is(true)).map_err(KnowledgeError::objects)
}

/// The remote is git's `origin`, so that a person can move it with `git remote set-url`.
pub(super) fn origin(directory: &Path) -> Result<Option<Remote>> {
    let address = open_repository(&directory.join(".git"))?.config_snapshot().string("remote.origin.url");
    address.map(|address| Remote::parse(&address.to_string(), directory)).transpose()
}

pub(super) fn find(repository: &gix::Repository, name: &str) -> Result<Option<ObjectId>> {
    let reference = repository.try_find_reference(name).map_err(KnowledgeError::objects)?;
    Ok(reference.and_then(|reference| Some(reference.try_id()?.detach())))
}
