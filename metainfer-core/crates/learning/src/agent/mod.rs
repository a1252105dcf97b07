//! Coding agents: the command, the role prompts, and sandboxed calls with time, output and cost limits.
//!
//! An agent's output is the files in its working directory. The gates decide whether it is accepted.

mod access;
mod cost;
mod environment;
mod output_parser;
mod presets;
mod program;
mod role;
mod run;
mod secrets;
#[cfg(all(test, target_os = "linux"))]
mod tests;
mod transcript;
mod working_directory;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use metainfer_knowledge::{KnowledgeError, Workspace};
use metainfer_util::StopFlag;
pub use program::Agent;
pub use role::Role;
pub(crate) use run::invoke;

use crate::sandbox::{Sandbox, SandboxError};

/// The agent to run, and its limits.
#[derive(Clone, derive_more::Debug)]
#[non_exhaustive]
pub struct AgentOptions {
    /// The agent's command.
    pub agent: Agent,
    /// Maximum duration of one call. Default: 30 minutes.
    pub call_timeout: Duration,
    /// Idle timeout: maximum time without output. Default: 10 minutes.
    pub silence_timeout: Duration,
    /// Maximum bytes that one call may write to stdout and stderr. Default: 64 MiB.
    pub output_limit: u64,
    /// The sandbox that the agent runs in.
    pub sandbox: Sandbox,
    /// The agent's entire environment, such as `PATH` and its API key. `HOME` locates its credentials.
    #[debug(skip)] // They may contain secrets.
    pub variables: BTreeMap<String, String>,
    /// Paths that the agent may write, besides its working directory and its preset's config directory.
    pub state: Vec<PathBuf>,
}

impl AgentOptions {
    /// The default limits, and an empty environment.
    pub fn new(agent: Agent) -> Self {
        Self {
            agent,
            call_timeout: Duration::from_secs(30 * 60),
            silence_timeout: Duration::from_secs(10 * 60),
            output_limit: 64 << 20,
            sandbox: Sandbox::default(),
            variables: BTreeMap::new(),
            state: Vec::new(),
        }
    }

    /// As [`new`](Self::new), with the allow-listed part of this process's environment as
    /// [`variables`](Self::variables): paths, locale, proxies, and the variables of the agent's own model provider.
    pub fn from_env(agent: Agent) -> Self {
        let variables =
            std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
        let mut options = Self { variables: variables.collect(), ..Self::new(agent) };
        environment::apply_allow_list(&mut options);
        options
    }

    /// Adds this process's variable `name` to [`variables`](Self::variables). It fails if that is not set.
    pub fn inherit_variable(&mut self, name: &str) -> Result<(), AgentError> {
        // The error does not quote the argument, which may be a key.
        if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') {
            return Err(AgentError::Invalid("name the agent's environment variable without its value".into()));
        }
        let value = std::env::var(name).map_err(|_| {
            let name = if name == name.to_uppercase() { name } else { "specified" };
            AgentError::Invalid(format!("the variable {name} for the agent's environment is not set"))
        })?;
        self.variables.insert(name.into(), value);
        Ok(())
    }

    fn get_variable(&self, name: &str) -> Option<&str> {
        self.variables.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }
}

/// An error that prevents the agent from running. The loop pauses, and no round counts as failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum AgentError {
    /// The agent's command or options are invalid.
    #[error("{0}")]
    Invalid(String),
    /// The program could not be started.
    #[error("cannot run the agent {program}: {cause}")]
    #[non_exhaustive]
    NotInstalled {
        /// The program's name or path.
        program: String,
        /// The OS error, and a hint.
        cause: String,
    },
    /// The provider reported an exhausted quota or credit balance, or a rate limit.
    #[error("the agent hit a quota: {0}")]
    Quota(String),
    /// The provider rejected the login or API key.
    #[error("the agent is not logged in: {0}")]
    Login(String),
    /// The provider is down, overloaded or unreachable.
    #[error("the agent cannot reach its model: {0}")]
    Unreachable(String),
    /// The role's prompt in the knowledge repository, or the call's cost record, cannot be read or written.
    #[error(transparent)]
    Knowledge(#[from] KnowledgeError),
    /// The working directory, the prompt file or the transcript cannot be written.
    #[error("cannot write {}: {cause}", path.display())]
    #[non_exhaustive]
    Write {
        /// The file or directory.
        path: PathBuf,
        /// The OS error.
        cause: io::Error,
    },
    /// No sandbox is available.
    #[error(transparent)]
    Sandbox(SandboxError),
    /// The stop flag was set.
    #[error("stopped")]
    Stopped,
}

impl AgentError {
    fn from_write_error(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Write { path: path.into(), cause }
    }
}

pub(crate) struct Call<'a> {
    pub role: Role,
    /// Appended to the role's prompt.
    pub task: &'a str,
    pub workspace: &'a Workspace,
    pub model: &'a Path,
    /// The only directory that the agent may write. Created if missing.
    pub working_directory: &'a Path,
    /// Readable paths inside the workspace's private directories, such as `iterations/`, which are otherwise hidden.
    /// An agent without tools (aider) is passed the text files in these.
    pub readable: &'a [PathBuf],
    /// Paths that contain held-out cases.
    pub hidden: &'a [PathBuf],
    pub open_source: bool,
    /// The file that receives the prompt and all output, with secrets redacted.
    pub transcript: &'a Path,
    /// The file that stores the call's cost. A retried call uses the same path.
    pub cost_record: &'a Path,
    /// Remaining budget in USD before the call's first attempt.
    pub budget: Option<f64>,
    pub stop: &'a StopFlag,
}

impl Call<'_> {
    fn can_read_open_source(&self) -> bool {
        self.open_source && self.role != Role::Verifier
    }

    fn can_search_web(&self) -> bool {
        self.open_source && self.role == Role::Explorer
    }
}

#[derive(Debug)]
pub(crate) struct Reply {
    /// Includes earlier attempts. 0 if the program reports neither cost nor tokens.
    pub cost_usd: f64,
    /// Fails the round: a timeout, an exceeded output or spend limit, an error exit, or no changed file.
    pub error: Option<String>,
}
