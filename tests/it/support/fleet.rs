//! Temporary knowledge repositories and workspaces.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use metainfer_core::knowledge::{self, InitOptions, Workspace, WorkspaceOptions};
use tempfile::TempDir;

use super::metainfer_in;

/// A temporary directory for a remote and its workspaces.
pub struct Fleet(pub TempDir);

impl Fleet {
    pub fn empty() -> Self {
        Self(tempfile::Builder::new().prefix("知识 库").tempdir().unwrap())
    }

    pub fn new() -> Self {
        let fleet = Self::empty();
        knowledge::init(&fleet.remote(), &InitOptions::default()).unwrap();
        fleet
    }

    pub fn with_workspaces<const N: usize>(names: [&str; N]) -> (Self, [Workspace; N]) {
        let fleet = Self::new();
        let workspaces = names.map(|name| fleet.join(name));
        (fleet, workspaces)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn remote(&self) -> String {
        self.path("remote.git").to_str().unwrap().into()
    }

    pub fn join(&self, name: &str) -> Workspace {
        Workspace::join(&self.remote(), self.path(name), name).unwrap()
    }
}

/// A temporary directory with a `METAINFER_HOME`, and so with its own knowledge repository.
pub struct Machine(TempDir);

impl Machine {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn home(&self) -> PathBuf {
        self.path("家 it's")
    }

    pub fn workspace(&self) -> Workspace {
        open_default_workspace(self.home())
    }

    /// Unlike [`Self::workspace`], it does not create the workspace.
    pub fn workspace_path(&self, name: &str) -> PathBuf {
        self.home().join("workspace").join(name)
    }

    pub fn metainfer(&self, arguments: &[&dyn AsRef<OsStr>]) -> Command {
        metainfer_in(&self.home(), arguments)
    }
}

/// The default workspace of a command whose `METAINFER_HOME` is `home`.
pub fn open_default_workspace(home: PathBuf) -> Workspace {
    let mut options = WorkspaceOptions::default();
    options.home = Some(home);
    options.open().unwrap()
}

/// Takes the lock that a loop, such as `learn`, holds in `workspace`. Returns `None` if it is already held.
pub fn try_lock_loop(workspace: &Path, name: &str) -> Option<File> {
    let locks = workspace.join(".git/metainfer/locks");
    fs::create_dir_all(&locks).unwrap();
    Some(File::create(locks.join(name)).unwrap()).filter(|file| file.try_lock().is_ok())
}
