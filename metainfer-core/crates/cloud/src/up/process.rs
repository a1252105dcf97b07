//! The server process. It is identified by a random marker on its command line, so process id reuse is harmless.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::process::{Command, ExitStatus};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use metainfer_util::StopFlag;
use sysinfo::{Pid, Process, ProcessRefreshKind, ProcessStatus, ProcessesToUpdate, Signal, System, UpdateKind};

use super::directory::{ServerDirectory, State};
use super::{Step, UpError};

pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// The grace period of a server with no requests to finish.
pub(super) const NO_GRACE_PERIOD: Duration = Duration::ZERO;
/// Time allowed after the grace period for unloading models.
const UNLOAD_TIMEOUT: Duration = Duration::from_secs(3);
/// A process that holds much GPU memory is slow to exit.
const EXIT_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct Server {
    marker: OsString,
    /// Set if this call spawned the server. The thread also prevents a zombie in a long-lived parent.
    reaper: Option<JoinHandle<io::Result<ExitStatus>>>,
}

/// A server's command line, environment and working directory.
pub(super) struct Invocation {
    /// The program first. It holds `serve`, followed by [`Server::get_marker_argument`].
    pub arguments: Vec<OsString>,
    pub variables: BTreeMap<OsString, OsString>,
    /// `None` is that of this process.
    pub working_directory: Option<PathBuf>,
}

/// Memory usage and cumulative disk I/O of a server and its descendants, in bytes.
#[derive(Clone, Copy, Default)]
pub(super) struct ResourceUsage {
    pub memory: u64,
    pub disk: u64,
}

impl Server {
    pub fn from_state(state: &State) -> Self {
        Self { marker: format!("--up-id={}", state.id).into(), reaper: None }
    }

    /// The server starts its own session when it sees the marker argument.
    pub fn start(invocation: &Invocation, directory: &ServerDirectory, state: &State) -> Result<Self, String> {
        let [stdin, stdout, stderr] = directory.open_streams()?;
        // Saved before spawning, so that the server can be found even if this process dies.
        directory.save_state(state)?;
        let (Self { marker, .. }, command) = (Self::from_state(state), &invocation.arguments);
        let mut serve = Command::new(&command[0]);
        serve.args(&command[1..]).env_clear().envs(&invocation.variables);
        if let Some(directory) = &invocation.working_directory {
            serve.current_dir(directory);
        }
        let child = serve.stdin(stdin).stdout(stdout).stderr(stderr).spawn();
        let thread = thread::Builder::new().name("metainfer-up".into());
        let started = child.and_then(|mut child| thread.spawn(move || child.wait()));
        let reaper = started.map_err(|error| format!("cannot run `{}`: {error}", command[0].display()))?;
        Ok(Self { marker, reaper: Some(reaper) })
    }

    pub fn get_marker_argument(&self) -> OsString {
        self.marker.clone()
    }

    /// How the running process was started.
    pub fn read_invocation(&self) -> Option<Invocation> {
        let mut system = snapshot_processes();
        let pid = self.find_process(&system)?.pid();
        let details = ProcessRefreshKind::nothing().with_environ(UpdateKind::Always).with_cwd(UpdateKind::Always);
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, details);
        let process = system.process(pid)?;
        let variables = process.environ().iter().filter_map(|entry| entry.to_str()?.split_once('='));
        Some(Invocation {
            arguments: process.cmd().to_vec(),
            variables: variables.map(|(name, value)| (name.into(), value.into())).collect(),
            working_directory: process.cwd().filter(|directory| directory.is_dir()).map(PathBuf::from),
        })
    }

    pub fn find_pid(&self) -> Option<u32> {
        self.find_process(&snapshot_processes()).map(|server| server.pid().as_u32())
    }

    /// If the server has exited, the error is a phrase to follow "the server".
    pub fn measure_usage(&mut self) -> Result<ResourceUsage, String> {
        if let Some(reaper) = self.reaper.take_if(|reaper| reaper.is_finished())
            && let Ok(Ok(status)) = reaper.join()
        {
            return Err(format!("exited ({status})"));
        }
        let system = snapshot_processes();
        let mut usage = ResourceUsage::default();
        let Some(server) = self.find_process(&system) else {
            // The command line is briefly empty while a process starts or exits.
            return if self.reaper.is_some() { Ok(usage) } else { Err("exited".to_owned()) };
        };
        for process in list_process_tree(&system, server) {
            usage.memory += process.memory();
            usage.disk += process.disk_usage().total_read_bytes + process.disk_usage().total_written_bytes;
        }
        Ok(usage)
    }

    /// Waits until the server and its children have exited, and returns its process id.
    pub fn stop(&self, grace_period: Duration, skip_wait: &StopFlag) -> Result<Option<u32>, UpError> {
        let system = snapshot_processes();
        let Some(server) = self.find_process(&system) else { return Ok(None) };
        let (pid, process_tree) = (server.pid(), list_process_tree(&system, server));
        let process_tree: Vec<_> = process_tree.iter().map(|process| process.pid()).collect();
        let never = StopFlag::default();
        // The first SIGTERM lets running requests finish, and the second aborts them.
        let attempts = [
            (Signal::Term, grace_period + UNLOAD_TIMEOUT, skip_wait),
            (Signal::Term, UNLOAD_TIMEOUT, &never),
            (Signal::Kill, EXIT_TIMEOUT, &never),
        ];
        for (signal, timeout, skip_wait) in attempts {
            if self.find_process(&snapshot_processes()).and_then(|server| server.kill_with(signal)) == Some(false)
                && self.find_pid().is_some()
            {
                return Err(Step::Stop.create_failure(format!("the server, process {pid}, belongs to another user")));
            }
            if wait_for_exit(&[pid], timeout, skip_wait) {
                // The server's own watchdogs terminate its children.
                if !wait_for_exit(&process_tree, EXIT_TIMEOUT, skip_wait) {
                    tracing::warn!("a process that the server started is still running, and may hold GPU memory");
                }
                return Ok(Some(pid.as_u32()));
            }
        }
        Err(Step::Stop.create_failure(format!("the server, process {pid}, did not exit after SIGKILL")))
    }

    /// Finds the topmost process with the marker, since a forked child also has it until it calls exec.
    fn find_process<'a>(&self, system: &'a System) -> Option<&'a Process> {
        let is_marked = |process: &&Process| {
            process.cmd().windows(2).any(|arguments| arguments[0] == "serve" && arguments[1] == self.marker)
        };
        let mut marked = system.processes().values().filter(is_marked);
        marked.find(|process| process.parent().and_then(|parent| system.process(parent)).filter(is_marked).is_none())
    }
}

fn snapshot_processes() -> System {
    let details = ProcessRefreshKind::nothing().without_tasks().with_cmd(UpdateKind::Always);
    let mut system = System::new();
    system.refresh_processes_specifics(ProcessesToUpdate::All, true, details.with_memory().with_disk_usage());
    system
}

fn list_process_tree<'a>(system: &'a System, root: &'a Process) -> Vec<&'a Process> {
    let (mut process_tree, mut next) = (vec![root], 0);
    while let Some(parent) = process_tree.get(next).map(|parent| parent.pid()) {
        let is_child = |process: &&Process| process.parent() == Some(parent) && process.pid() != root.pid();
        process_tree.extend(system.processes().values().filter(is_child));
        next += 1;
    }
    process_tree
}

/// Zombies count as exited, since many containers never reap orphans.
fn wait_for_exit(pids: &[Pid], timeout: Duration, skip_wait: &StopFlag) -> bool {
    let start = Instant::now();
    loop {
        let mut system = System::new();
        system.refresh_processes_specifics(ProcessesToUpdate::Some(pids), true, ProcessRefreshKind::nothing());
        // Threads count too: the port and the GPU are held until the last one exits.
        let is_dead = |process: &Process| {
            matches!(process.status(), ProcessStatus::Zombie | ProcessStatus::Dead)
                && process.tasks().is_none_or(|threads| threads.iter().all(|&thread| thread == process.pid()))
        };
        if pids.iter().filter_map(|&pid| system.process(pid)).all(is_dead) {
            return true;
        }
        if start.elapsed() > timeout || skip_wait.is_stopped() {
            return false;
        }
        thread::sleep(POLL_INTERVAL);
    }
}
