//! The options and progress events of `up`.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use metainfer_download::HubOptions;
use metainfer_server::{ApiKey, SystemPolicy};
use metainfer_util::home;
use serde::Serialize;

use super::Step;

/// What to serve.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// A directory, a Hugging Face id or an object-store URL, for the built-in engine.
    Model(String),
    /// A gateway's [config file](metainfer_server::Config).
    Config(PathBuf),
}

/// How [`up`](super::up) starts its server.
#[derive(Clone)]
#[non_exhaustive]
pub struct UpOptions {
    /// The directory of the files for scripts, the key, the log and the state. It has at most one server.
    pub dir: PathBuf,
    /// The program and leading arguments that run the `metainfer` command.
    pub command: Vec<OsString>,
    /// The address to listen on. `None` is the config's, or loopback.
    pub host: Option<String>,
    /// The port; 0 selects a free one. `None` is the config's, or 6006.
    pub port: Option<u16>,
    /// The key that clients must send. `None` is the one in `variables`, or the one stored in `dir`, or a new one.
    pub key: Option<ApiKey>,
    /// The system policy of every model. `None` is the config's, or the one last passed for `dir`, or `Keep`.
    pub system: Option<SystemPolicy>,
    /// The stall timeout: how long a download or a load may make no progress.
    pub patience: Duration,
    /// Accept a server that leaves this machine's GPU unused.
    pub allow_cpu: bool,
    /// The download source and cache directory.
    pub hub: HubOptions,
    /// The server's whole environment. The config's variables and the search for CUDA read it too.
    pub variables: BTreeMap<OsString, OsString>,
    /// The built-in engine's weight precision. This and the next four override the config.
    #[cfg(feature = "engine")]
    pub precision: Option<metainfer_engine::Precision>,
    /// The compute device.
    #[cfg(feature = "engine")]
    pub device: Option<metainfer_engine::Device>,
    /// The number of compute threads.
    #[cfg(feature = "engine")]
    pub threads: Option<usize>,
    /// The maximum number of concurrent requests.
    #[cfg(feature = "engine")]
    pub max_batch: Option<usize>,
    /// The maximum sequence length of a request, in tokens.
    #[cfg(feature = "engine")]
    pub max_seq: Option<usize>,
}

impl UpOptions {
    /// The defaults, with no variables. The command is `metainfer`.
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self {
            dir: dir.into(),
            command: vec!["metainfer".into()],
            host: None,
            port: None,
            key: None,
            system: None,
            patience: Duration::from_secs(180),
            allow_cpu: false,
            hub: HubOptions::default(),
            variables: BTreeMap::new(),
            #[cfg(feature = "engine")]
            precision: None,
            #[cfg(feature = "engine")]
            device: None,
            #[cfg(feature = "engine")]
            threads: None,
            #[cfg(feature = "engine")]
            max_batch: None,
            #[cfg(feature = "engine")]
            max_seq: None,
        }
    }

    /// The defaults, with this process's environment. `dir` is `up` under `METAINFER_HOME` (default `~/.metainfer`).
    pub fn from_env() -> Self {
        let dir = home::get_directory_from_env("up");
        let variables = std::env::vars_os();
        // The server may start in another directory, and must use the workspace that encloses this one.
        #[cfg(feature = "workspace")]
        let variables = {
            let workspace = metainfer_knowledge::WorkspaceOptions::from_env().folder;
            variables.chain(workspace.map(|directory| ("METAINFER_WORKSPACE".into(), directory.into())))
        };
        Self { hub: HubOptions::from_env(), variables: variables.collect(), ..Self::new(dir) }
    }

    pub(super) fn get_variable(&self, name: &str) -> Option<String> {
        self.variables.get(OsStr::new(name)).map(|value| value.to_string_lossy().into_owned())
    }

    /// The workspace in which the server finds learned recipes. `None` if it needs a home directory that `variables`
    /// lack.
    #[cfg(feature = "workspace")]
    pub(super) fn get_workspace_options(&self) -> Option<metainfer_knowledge::WorkspaceOptions> {
        let user_home = home::path_in(self.variables.get(OsStr::new("HOME")), None);
        let options = metainfer_knowledge::WorkspaceOptions::from_variables(&self.variables, user_home.as_deref());
        options.folder.as_ref().or(options.home.as_ref()).filter(|path| !path.starts_with("~"))?;
        Some(options)
    }
}

/// Omits `variables`, which may contain keys.
impl fmt::Debug for UpOptions {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("UpOptions")
            .field("dir", &self.dir)
            .field("command", &self.command)
            .field("host", &self.host)
            .field("port", &self.port)
            .field("system", &self.system)
            .field("patience", &self.patience)
            .field("allow_cpu", &self.allow_cpu)
            .finish_non_exhaustive()
    }
}

/// A progress event of [`up`](super::up). It is displayed as one line.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, derive_more::Display)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(tag = "event", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Progress {
    /// Waiting for another call that holds the directory's lock.
    #[display("Waiting for another `up` in the same directory")]
    Queued,
    /// A step has begun.
    #[display("{}", step.get_progress_label())]
    #[non_exhaustive]
    Step {
        /// The step.
        step: Step,
    },
    /// A download has advanced.
    #[display("  {model}: {} of {} MiB", progress.done >> 20, progress.total >> 20)]
    #[non_exhaustive]
    Fetch {
        /// The model's name in the config.
        model: String,
        /// The download's progress.
        #[serde(flatten)]
        progress: metainfer_download::Progress,
    },
    /// The server has logged a line while it loads.
    #[display("  {line}")]
    #[non_exhaustive]
    Log {
        /// The line, with the key redacted.
        line: String,
    },
}
