//! Child supervision: process groups, termination, and a bounded buffer for a child's output.
//! Without Unix process groups, only the child itself is terminated.

#[cfg(all(test, unix))]
mod tests;
mod watchdog;

use std::collections::VecDeque;
use std::io;
use std::process::{Child, Command, ExitStatus};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

pub use self::watchdog::GroupWatchdog;
use crate::sync::lock_ignoring_poison;

/// Makes the child the leader of a new process group, which Ctrl-C in the terminal does not reach.
pub fn set_new_process_group(command: &mut Command) -> &mut Command {
    #[cfg(unix)]
    std::os::unix::process::CommandExt::process_group(command, 0);
    command
}

/// Takes `command` by value to close this process's copies of the child's pipe ends.
pub fn spawn_group_leader(mut command: Command) -> io::Result<Child> {
    set_new_process_group(&mut command).spawn()
}

/// Sends SIGTERM to the group of `leader`, and SIGKILL if any member remains after `grace_period`.
pub fn terminate_group(mut leader: Child, grace_period: Duration) {
    let start = Instant::now();
    signal_group(&leader, Signal::Terminate);
    while cfg!(unix) && leader.try_wait().is_ok_and(|status| status.is_none() || signal_group(&leader, Signal::Probe)) {
        if start.elapsed() > grace_period {
            signal_group(&leader, Signal::Kill);
            break;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    let _ = leader.kill();
    // A process blocked on an unresponsive mount can outlast SIGKILL.
    reap_in_background(leader);
}

/// Kills descendants that have left the process group. Runs before the group is killed.
pub type CleanupHook = Box<dyn FnOnce(&mut Child) + Send>;

enum KillScope {
    Group(Option<CleanupHook>),
    Process { watchdog: Option<Child> },
}

/// A child that is killed and reaped on drop.
pub struct SupervisedChild {
    /// For its pipes and id. Wait through [`Self::try_wait`].
    pub child: Child,
    /// Taken by the first kill, since the id may be reused afterwards.
    scope: Option<KillScope>,
}

impl SupervisedChild {
    /// Supervises a child of [`spawn_group_leader`] together with its process group.
    pub fn from_group_leader(child: Child, cleanup_hook: Option<CleanupHook>) -> Self {
        Self { child, scope: Some(KillScope::Group(cleanup_hook)) }
    }

    /// Supervises only `child`, which is also killed if this process dies, even by SIGKILL. Requires `/bin/sh`.
    pub fn with_watchdog(child: Child) -> io::Result<Self> {
        // Constructed first, so that the child is killed if the watchdog fails to start.
        let mut supervised = Self { child, scope: Some(KillScope::Process { watchdog: None }) };
        let watchdog = Some(watchdog::spawn_process_watchdog(supervised.child.id())?);
        supervised.scope = Some(KillScope::Process { watchdog });
        Ok(supervised)
    }

    /// If the child has exited, also kills the rest of its group or its watchdog.
    pub fn try_wait(&mut self) -> io::Result<Option<ExitStatus>> {
        self.child.try_wait()?.map(|_| self.kill_and_wait()).transpose()
    }

    /// Idempotent.
    pub fn kill_and_wait(&mut self) -> io::Result<ExitStatus> {
        match self.scope.take() {
            Some(KillScope::Group(cleanup_hook)) => {
                if let Some(cleanup_hook) = cleanup_hook {
                    cleanup_hook(&mut self.child);
                }
                signal_group(&self.child, Signal::Kill);
            }
            Some(KillScope::Process { watchdog: Some(mut watchdog) }) => {
                // The child goes first, so that it is never alive without a watchdog.
                let _ = self.child.kill();
                // Killed before its stdin closes, or it would signal a process id that may have been reused.
                let _ = watchdog.kill();
                let _ = watchdog.wait();
            }
            _ => {}
        }
        let _ = self.child.kill();
        self.child.wait()
    }
}

impl Drop for SupervisedChild {
    fn drop(&mut self) {
        let _ = self.kill_and_wait();
    }
}

/// The last `max_bytes` of a child's output. Clones share the buffer.
#[derive(Clone)]
pub struct OutputTail {
    buffer: Arc<Mutex<VecDeque<u8>>>,
    max_bytes: usize,
}

impl OutputTail {
    pub fn new(max_bytes: usize) -> Self {
        Self { buffer: Arc::default(), max_bytes }
    }

    pub fn push(&self, bytes: &[u8]) {
        let mut buffer = lock_ignoring_poison(&self.buffer);
        buffer.extend(bytes);
        let excess = buffer.len().saturating_sub(self.max_bytes);
        buffer.drain(..excess);
    }

    pub fn clear(&self) {
        lock_ignoring_poison(&self.buffer).clear();
    }

    pub fn to_string_lossy(&self) -> String {
        String::from_utf8_lossy(lock_ignoring_poison(&self.buffer).make_contiguous()).into_owned()
    }
}

enum Signal {
    /// Signal 0: only tests whether the group has members.
    Probe,
    Terminate,
    Kill,
}

/// Returns whether the signal was sent.
#[cfg(unix)]
fn signal_group(leader: &Child, signal: Signal) -> bool {
    use rustix::process::{self, Pid};
    let group_id = Pid::from_child(leader);
    match signal {
        Signal::Probe => process::test_kill_process_group(group_id).is_ok(),
        Signal::Terminate => process::kill_process_group(group_id, process::Signal::TERM).is_ok(),
        Signal::Kill => process::kill_process_group(group_id, process::Signal::KILL).is_ok(),
    }
}

#[cfg(not(unix))]
fn signal_group(_leader: &Child, _signal: Signal) -> bool {
    false
}

fn reap_in_background(mut child: Child) {
    let _ = std::thread::Builder::new().name("metainfer-reap".into()).spawn(move || child.wait());
}
