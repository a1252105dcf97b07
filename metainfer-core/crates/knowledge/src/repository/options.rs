//! Which workspace to use, and how long to wait for its remote.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::time::Duration;

use metainfer_util::home;

use super::join::{self, DEFAULT_WORKSPACE};
use super::workspace::{self, Workspace};
use super::{KnowledgeError, Result};

/// How a [`Workspace`] is found and used.
#[derive(Clone, derive_more::Debug)]
#[non_exhaustive]
pub struct WorkspaceOptions {
    /// A directory that has joined. `None` is the default workspace.
    pub folder: Option<PathBuf>,
    /// Holds the default workspace and its repository.
    pub home: Option<PathBuf>,
    /// How long git may show no progress before the remote counts as unreachable. The default is 30 seconds.
    pub timeout: Duration,
    /// What `${VAR}` stands for in `.env_agent_infer`, and the values of what that file leaves unset.
    #[debug(skip)] // They may hold keys.
    pub variables: BTreeMap<String, String>,
}

impl Default for WorkspaceOptions {
    fn default() -> Self {
        Self { folder: None, home: None, timeout: Duration::from_secs(30), variables: BTreeMap::new() }
    }
}

impl WorkspaceOptions {
    /// Reads `METAINFER_HOME` (or else takes `~/.metainfer`), `METAINFER_WORKSPACE` and `METAINFER_REMOTE_TIMEOUT`,
    /// in seconds, and keeps the process's variables. Without `METAINFER_WORKSPACE` it takes the workspace that
    /// encloses the working directory, or else `AGENT_INFER_ROOT` if that is one.
    pub fn from_env() -> Self {
        let user_home = std::env::home_dir();
        let mut options = Self::from_variables(&std::env::vars_os().collect(), user_home.as_deref());
        options.folder = options.folder.or_else(|| {
            let working_directory = std::env::current_dir().unwrap_or_default();
            let root = home::path_in(std::env::var_os("AGENT_INFER_ROOT").as_ref(), user_home.as_deref());
            let enclosing = working_directory.ancestors().find(|directory| is_trusted_workspace(directory));
            enclosing.map(PathBuf::from).or(root.filter(|root| workspace::is_joined(root)))
        });
        options
    }

    /// What [`from_env`](Self::from_env) gives outside any workspace, in a process with these variables.
    #[doc(hidden)]
    pub fn from_variables(all: &BTreeMap<OsString, OsString>, user_home: Option<&Path>) -> Self {
        let variables: BTreeMap<String, String> =
            all.iter().filter_map(|(name, value)| Some((name.to_str()?.into(), value.to_str()?.into()))).collect();
        let seconds = variables.get("METAINFER_REMOTE_TIMEOUT").and_then(|text| text.trim().parse::<u64>().ok());
        Self {
            folder: home::path_in(all.get(OsStr::new("METAINFER_WORKSPACE")), user_home),
            home: home::own(all.get(OsStr::new(home::VARIABLE)), user_home),
            timeout: seconds.map_or(Self::default().timeout, |seconds| Duration::from_secs(seconds.max(1))),
            variables,
        }
    }

    /// Opens `folder`, or else the default workspace, which is made on first use.
    pub fn open(&self) -> Result<Workspace> {
        match (&self.folder, &self.home) {
            (Some(directory), _) => Workspace::load(directory, self),
            (None, Some(home)) => join::default_workspace(home, self),
            (None, None) => Err(KnowledgeError::Invalid("there is no home directory; set METAINFER_HOME".into())),
        }
    }

    /// As [`open`](Self::open), but `None` rather than making the default workspace.
    pub fn open_existing(&self) -> Result<Option<Workspace>> {
        match (&self.folder, &self.home) {
            (Some(directory), _) => Workspace::load(directory, self).map(Some),
            (None, Some(home)) => Workspace::load_if_joined(&home.join(DEFAULT_WORKSPACE), self),
            (None, None) => Ok(None),
        }
    }

    /// As [`Workspace::join`], with this timeout and these variables.
    pub fn join(&self, remote: &str, directory: impl AsRef<Path>, machine_id: &str) -> Result<Workspace> {
        join::join(remote, directory.as_ref(), machine_id, self, &metainfer_util::StopFlag::default())
    }
}

/// A workspace names a Python to run, so one that another account put in a parent such as `/tmp` must be named.
fn is_trusted_workspace(directory: &Path) -> bool {
    if !workspace::is_joined(directory) {
        return false;
    }
    #[cfg(unix)]
    {
        use std::os::unix::fs::MetadataExt;

        let is_trusted =
            |metadata: std::fs::Metadata| [0, rustix::process::geteuid().as_raw()].contains(&metadata.uid());
        if !directory.join(".git").symlink_metadata().is_ok_and(is_trusted) {
            let directory = directory.display();
            tracing::warn!("ignoring the workspace {directory}, which another account owns; pass it as --workspace");
            return false;
        }
    }
    true
}
