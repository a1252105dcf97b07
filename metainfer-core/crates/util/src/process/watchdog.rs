//! Watchdog shells, which kill children when this process dies. Each blocks on a pipe that is never written to, and
//! so sees end-of-file even after SIGKILL. `PR_SET_PDEATHSIG` is Linux-only, per thread, and misses grandchildren.

use std::io;
use std::process::{Child, Command, Stdio};

use super::{Signal, reap_in_background, set_new_process_group, signal_group};

const PROCESS_SCRIPT: &str = r#"read -r line; kill -s KILL "$1""#;
const GROUP_SCRIPT: &str = "trap '' HUP INT TERM; read -r line; kill -s TERM 0; sleep 2; kill -s KILL 0";

fn create_shell_command(script: &str) -> Command {
    let mut command = Command::new("/bin/sh");
    set_new_process_group(&mut command).args(["-c", script, "metainfer-watcher"]);
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
    command
}

pub(super) fn spawn_process_watchdog(process_id: u32) -> io::Result<Child> {
    // The script needs no variables, and they may hold passwords.
    create_shell_command(PROCESS_SCRIPT).arg(process_id.to_string()).env_clear().spawn()
}

/// Leads a process group, whose id therefore cannot be reused. When this value is dropped or this process dies, the
/// group gets SIGTERM, and SIGKILL two seconds later. No method waits, so async code can use it. A no-op off Unix.
pub struct GroupWatchdog {
    shell: Option<Child>,
    is_reaped: bool,
}

impl GroupWatchdog {
    /// Starts the watchdog, and configures `command` to join its group.
    #[cfg_attr(not(unix), allow(unused_variables))]
    pub fn spawn_for(command: &mut Command) -> io::Result<Self> {
        let shell = cfg!(unix).then(|| create_shell_command(GROUP_SCRIPT).spawn()).transpose();
        let shell = shell.map_err(|error| io::Error::other(format!("cannot start the watchdog /bin/sh: {error}")))?;
        #[cfg(unix)]
        if let Some(shell) = &shell {
            std::os::unix::process::CommandExt::process_group(command, shell.id().cast_signed());
        }
        Ok(Self { shell, is_reaped: false })
    }

    /// Sends SIGTERM, and returns whether it was sent.
    pub fn terminate_group(&self) -> bool {
        self.send_signal(Signal::Terminate)
    }

    /// Sends SIGKILL, which also ends the watchdog.
    pub fn kill_group(&self) {
        self.send_signal(Signal::Kill);
    }

    /// Poll with a timeout after [`Self::kill_group`]: where nothing reaps orphans, zombies stay in the group.
    pub fn has_group_exited(&mut self) -> bool {
        let Some(shell) = &mut self.shell else { return true };
        self.is_reaped = !matches!(shell.try_wait(), Ok(None));
        self.is_reaped && !signal_group(shell, Signal::Probe)
    }

    fn send_signal(&self, signal: Signal) -> bool {
        // Once the leader is reaped, the group id may be reused.
        !self.is_reaped && self.shell.as_ref().is_some_and(|shell| signal_group(shell, signal))
    }
}

impl Drop for GroupWatchdog {
    fn drop(&mut self) {
        if let Some(mut shell) = self.shell.take().filter(|_| !self.is_reaped) {
            drop(shell.stdin.take());
            reap_in_background(shell);
        }
    }
}
