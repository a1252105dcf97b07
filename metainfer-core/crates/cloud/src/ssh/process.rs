//! One `ssh` process, which has no terminal and cannot outlive this process, and its stderr.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{ChildStderr, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use metainfer_util::process::{OutputTail, SupervisedChild, set_new_process_group};

/// Delays `ssh` until its watchdog is running, so that it cannot be orphaned if this process dies in between.
const STARTUP_BARRIER_SCRIPT: &str = r#"read -r go && exec "$@""#;
const MAX_STDERR_BYTES: usize = 1 << 16;

/// Dropping it kills `ssh` and waits for it.
pub(super) struct SshProcess {
    pub ssh: SupervisedChild,
    is_logged_in: Arc<AtomicBool>,
    /// Cleared at login.
    stderr_tail: OutputTail,
    reader: Option<JoinHandle<()>>,
    /// A random token that the remote host cannot guess.
    pub marker: String,
}

pub(super) fn find_program(name: &str) -> Option<PathBuf> {
    std::path::absolute(which::which(name).ok()?).ok()
}

/// Returns a command without arguments, and the marker that `ssh` writes to stderr once logged in and listening.
pub(super) fn build_command(ssh: &Path) -> (Command, String) {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", STARTUP_BARRIER_SCRIPT, "metainfer-ssh"]);
    // Before 8.4, OpenSSH uses `SSH_ASKPASS` only without a terminal. macOS lacks setsid, but has a newer OpenSSH.
    match find_program("setsid") {
        Some(setsid) => _ = command.arg(setsid),
        None => _ = set_new_process_group(&mut command),
    }
    let marker = format!("metainfer-{:016x}", fastrand::u64(..));
    command.arg(ssh).args(["-o", "PermitLocalCommand=yes", "-o", &format!("LocalCommand=echo {marker} >&2")]);
    // A service account's login shell would not run `LocalCommand`.
    command.env("SHELL", "/bin/sh");
    (command, marker)
}

impl SshProcess {
    /// Calls `on_line` with each line of stderr after login.
    pub fn spawn(mut command: Command, marker: String, on_line: impl FnMut(&str) + Send + 'static) -> io::Result<Self> {
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let mut ssh = SupervisedChild::with_watchdog(child)?;
        let (is_logged_in, stderr_tail) = (Arc::new(AtomicBool::new(false)), OutputTail::new(MAX_STDERR_BYTES));
        let read = {
            let (stderr, marker) = (ssh.child.stderr.take(), marker.clone());
            let (is_logged_in, stderr_tail) = (Arc::clone(&is_logged_in), stderr_tail.clone());
            move || read_stderr(stderr, &stderr_tail, &is_logged_in, &marker, on_line)
        };
        let reader = Some(std::thread::Builder::new().name("metainfer-ssh".into()).spawn(read)?);
        let mut process = Self { ssh, is_logged_in, stderr_tail, reader, marker };
        process.ssh.child.stdin.as_mut().map_or(Ok(()), |stdin| stdin.write_all(b"\n"))?;
        Ok(process)
    }

    pub fn has_logged_in(&self) -> bool {
        self.is_logged_in.load(Ordering::Acquire)
    }

    /// The exit status, or `None` while running. Death by signal maps to ssh's own failure status, 255.
    pub fn poll_exit_status(&mut self) -> Option<i32> {
        let status = self.ssh.try_wait().transpose()?;
        self.terminate();
        Some(status.ok().and_then(|status| status.code()).unwrap_or(255))
    }

    pub fn get_stderr(&self) -> String {
        self.stderr_tail.to_string_lossy()
    }

    pub fn terminate(&mut self) {
        let _ = self.ssh.kill_and_wait();
        let _ = self.reader.take().map(JoinHandle::join);
    }
}

impl Drop for SshProcess {
    fn drop(&mut self) {
        self.terminate();
    }
}

fn read_stderr(
    stderr: Option<ChildStderr>,
    tail: &OutputTail,
    is_logged_in: &AtomicBool,
    marker: &str,
    mut on_line: impl FnMut(&str),
) {
    let Some(mut stderr) = stderr.map(BufReader::new) else { return };
    let mut bytes = Vec::new();
    while let Ok(1..) = (&mut stderr).take(MAX_STDERR_BYTES as u64).read_until(b'\n', &mut bytes) {
        let line = String::from_utf8_lossy(&bytes);
        if line.trim_end().ends_with(marker) {
            tail.clear();
            is_logged_in.store(true, Ordering::Release);
        } else {
            tail.push(&bytes);
            if is_logged_in.load(Ordering::Acquire) {
                on_line(&line);
            } else if line.starts_with("Failed to add the host") {
                tracing::warn!(
                    "ssh could not pin the host key, and will accept any key at the next login; is the disk full?"
                );
            }
        }
        bytes.clear();
    }
}
