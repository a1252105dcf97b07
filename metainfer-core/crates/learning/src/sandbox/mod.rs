//! Sandboxes for untrusted programs: coding agents, and the servers that they generate.
//!
//! `docs/reference/agents.md` says what each kind stops, and what it does not.

#[cfg(target_os = "linux")]
mod bubblewrap;
pub(crate) mod credentials;
mod installed_engines;
#[cfg(target_os = "linux")]
mod job;
#[cfg(target_os = "linux")]
mod landlocked;
#[cfg(target_os = "linux")]
mod syscalls;
#[cfg(all(test, target_os = "linux"))]
pub(crate) mod tests;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::str::FromStr;
use std::sync::Mutex;
use std::time::{Duration, Instant};

pub(crate) use installed_engines::find_installed_engines;
use metainfer_util::process::spawn_group_leader;
use metainfer_util::stop::POLL;
use metainfer_util::sync::lock_ignoring_poison;
use serde::{Deserialize, Serialize};

use crate::process::{OutputListener, Process};

/// Relative to a workspace: results, earlier work, the owner's variables, and the git history that contains them.
pub(crate) const PRIVATE_WORKSPACE_PATHS: [&str; 7] =
    [".git", ".env_agent_infer", "evolution", "master", "engine", "iterations", "phase_report"];
const SHELL: &str = "/bin/sh";
const PROBE_TIMEOUT: Duration = Duration::from_secs(60);

/// The sandbox backend for agents and candidates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "snake_case")]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Sandbox {
    /// Bubblewrap if it works here, or else Landlock. Where neither does, nothing is run.
    #[default]
    Auto,
    /// The `bwrap` program, which needs the right to make namespaces.
    Bubblewrap,
    /// The kernel's Landlock, which needs no program and no privilege, and so works in most containers.
    Landlock,
    /// No sandbox: a program has all the permissions of its user.
    Off,
}

/// An error from selecting a sandbox or starting a program in it.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SandboxError {
    /// The selected sandbox does not work on this machine. The text gives the cause and the remedy.
    #[error("no sandbox: {0}. To run agents and candidates unconfined, pass `--sandbox off`")]
    Unavailable(String),
    /// The program itself could not be started.
    #[error(transparent)]
    Start(#[from] io::Error),
    /// The text names no sandbox.
    #[error("{0:?} is not a sandbox; choose auto, bubblewrap, landlock or off")]
    Unknown(String),
}

/// A program's permissions. For nested paths the longest match applies. A path need not exist.
#[derive(Clone, Debug, Default)]
pub(crate) struct Confinement {
    /// All else is read-only. A private temporary directory is added, as `TMPDIR`.
    pub writable: Vec<PathBuf>,
    /// Cannot be read, by any name or symbolic link.
    pub hidden: Vec<PathBuf>,
    /// Readable even under a hidden path. Writable paths are always readable.
    pub readable: Vec<PathBuf>,
    /// It may listen, but connect nowhere.
    pub offline: bool,
}

impl Sandbox {
    /// Probes this sandbox, and returns the backend that would be used: never [`Auto`](Self::Auto).
    pub fn check(self) -> Result<Self, SandboxError> {
        self.select(Self::probe)
    }

    fn select(self, probe: impl Fn(Self) -> Result<(), String>) -> Result<Self, SandboxError> {
        let kinds = match self {
            Self::Off => return Ok(self),
            Self::Auto => &[Self::Bubblewrap, Self::Landlock][..],
            _ => &[self],
        };
        let mut causes = Vec::new();
        for &kind in kinds {
            match probe(kind) {
                Ok(()) => return Ok(kind),
                Err(cause) if kind == Self::Bubblewrap => causes.push(format!(
                    "bubblewrap does not work ({cause}); it needs the package `bubblewrap` and the right to make \
                     namespaces, which most containers lack"
                )),
                Err(cause) => causes.push(format!(
                    "Landlock does not work ({cause}); it needs Linux 5.13 with `landlock` among the `lsm=` modules, \
                     and in a container a seccomp profile that allows it, as Docker's has since version 23"
                )),
            }
        }
        Err(SandboxError::Unavailable(causes.join(". ")))
    }

    /// Runs a program in the sandbox, because a version number does not show whether a container allows it.
    fn probe(self) -> Result<(), String> {
        static VERIFIED: Mutex<Vec<Sandbox>> = Mutex::new(Vec::new());
        let mut verified = lock_ignoring_poison(&VERIFIED);
        if verified.contains(&self) {
            return Ok(());
        }
        let mut command = Command::new(SHELL);
        command.args(["-c", ":"]).current_dir("/");
        let started = self.start(command, &Confinement::default(), None, Box::new(|_| ()));
        let mut process = started.map_err(|cause| cause.to_string())?;
        let start = Instant::now();
        while process.poll_exit_status().is_none() && start.elapsed() < PROBE_TIMEOUT {
            std::thread::sleep(POLL);
        }
        if !process.poll_exit_status().is_some_and(|status| status.success()) {
            return Err(process.kill_and_describe());
        }
        verified.push(self);
        Ok(())
    }

    /// As [`Process::spawn_logged`]. Nothing that the program starts outlives the `Process`.
    pub(crate) fn spawn(self, command: Command, confinement: &Confinement) -> Result<Process, SandboxError> {
        Ok(self.check()?.start(command, confinement, None, Box::new(|_| ()))?)
    }

    /// Like [`spawn`](Self::spawn), for a backend that [`check`](Self::check) returned, with the file `input` as stdin
    /// and a `listener` for the full log.
    #[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
    pub(crate) fn start(
        self,
        mut command: Command,
        confinement: &Confinement,
        input: Option<&Path>,
        listener: OutputListener,
    ) -> io::Result<Process> {
        let temp_directory = tempfile::Builder::new().prefix("metainfer-").tempdir()?;
        command.env("TMPDIR", temp_directory.path());
        let (log, output) = io::pipe()?;
        let (child, cleanup_hook) = match self {
            Self::Off => {
                command.stdin(input.map(File::open).transpose()?.map_or(Stdio::null(), Stdio::from));
                command.stdout(output.try_clone()?).stderr(output);
                (spawn_group_leader(command)?, None)
            }
            #[cfg(target_os = "linux")]
            _ => {
                // Through the host's shared memory, a candidate could leak held-out prompts to its author.
                let has_private_shm = self == Self::Bubblewrap && confinement.offline;
                let job = job::Job::new(command, confinement, temp_directory.path(), has_private_shm, input, output)?;
                let (child, cleanup_hook) = match self {
                    Self::Bubblewrap => bubblewrap::start(job)?,
                    _ => landlocked::start(job, landlocked::MAX_ABI)?,
                };
                (child, Some(cleanup_hook))
            }
            #[cfg(not(target_os = "linux"))]
            _ => return Err(io::Error::other("this system is not Linux")),
        };
        let mut process = Process::from_group_leader(child, log, listener, cleanup_hook)?;
        process.temp_directory = Some(temp_directory);
        Ok(process)
    }
}

impl FromStr for Sandbox {
    type Err = SandboxError;

    fn from_str(text: &str) -> Result<Self, SandboxError> {
        let all = [Self::Auto, Self::Bubblewrap, Self::Landlock, Self::Off];
        let is_named = |sandbox: &Self| sandbox.to_string().eq_ignore_ascii_case(text.trim());
        all.into_iter().find(is_named).ok_or_else(|| SandboxError::Unknown(text.into()))
    }
}
