//! Bubblewrap backend: mounts hide and protect files, and a PID namespace kills all processes at once.

use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{fs, io};

use metainfer_util::process::{CleanupHook, spawn_group_leader};
use metainfer_util::stop::POLL;
use rustix::process::{Pid, Signal, getuid, kill_process};

use super::job::{Access, Job, SHARED_MEMORY, list_accelerator_devices};
use super::{SHELL, syscalls};

/// The shell remains as PID 1: it reaps orphans, and the kernel kills the other processes when it exits.
const SCRIPT: &str = r#""$@" <"$0"; exit $?"#;
/// Freeing a large model's memory takes a while.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) fn start(job: Job) -> io::Result<(Child, CleanupHook)> {
    let (offline, shell) = (job.offline, build_bwrap_command(&job)?);
    let mut command = job.wrap_in_shell(shell, SCRIPT)?;
    command.stdin(Stdio::null());
    let ((sender, started), (keep_alive, released)) = (mpsc::channel(), mpsc::channel::<()>());
    // `--die-with-parent` tracks the spawning thread, so that thread must live as long as the sandbox.
    std::thread::Builder::new().name("metainfer-sandbox".into()).spawn(move || {
        let _ = sender.send(syscalls::apply_base_filters(offline).and_then(|()| spawn_group_leader(command)));
        let _ = released.recv();
    })?;
    let child = started.recv().map_err(io::Error::other)??;
    let cleanup_hook = move |bwrap: &mut Child| {
        kill_namespace(bwrap);
        drop(keep_alive);
    };
    Ok((child, Box::new(cleanup_hook)))
}

fn build_bwrap_command(job: &Job) -> io::Result<Command> {
    let mut bwrap = Command::new(which::which("bwrap").map_err(|_| io::Error::other("bwrap is not installed"))?);
    bwrap.args(["--die-with-parent", "--new-session", "--unshare-pid", "--as-pid-1", "--unshare-ipc"]);
    if getuid().is_root() {
        // Root often reads models that belong to other accounts.
        bwrap.args(["--cap-drop", "ALL", "--cap-add", "CAP_DAC_OVERRIDE"]);
    }
    bwrap.args(["--ro-bind", "/", "/", "--proc", "/proc", "--ro-bind-try", "/proc/sys", "/proc/sys", "--dev", "/dev"]);
    // NVIDIA's container runtime mounts its own view of the driver there.
    bwrap.args(["--ro-bind-try", "/proc/driver", "/proc/driver"]);
    for device in list_accelerator_devices() {
        bwrap.arg("--dev-bind").args([&device, &device]);
    }
    let present = || job.tree.0.iter().filter(|(path, _)| path.exists());
    for (path, access) in present() {
        match access {
            Access::Hidden if path.is_dir() => bwrap.arg("--tmpfs"),
            // A device on an ordinary bind mount cannot be opened.
            Access::Hidden => bwrap.arg("--ro-bind").arg(Path::new("/dev/null")),
            Access::Read => bwrap.arg("--ro-bind").arg(path),
            Access::Write => bwrap.arg("--bind").arg(path),
        };
        bwrap.arg(path);
    }
    // Remounted last, because nested mounts had to create directories. The empty `/dev/shm` stays writable.
    let hidden = present().filter(|(path, access)| **access == Access::Hidden && path.is_dir());
    for (path, _) in hidden.filter(|(path, _)| *path != Path::new(SHARED_MEMORY)) {
        bwrap.arg("--remount-ro").arg(path);
    }
    bwrap.arg("--chdir").arg(&job.directory).args(["--", SHELL]);
    Ok(bwrap)
}

/// Kills the namespace's PID 1, so that bwrap exits only after all processes have. Killing bwrap would be asynchronous.
fn kill_namespace(bwrap: &mut Child) {
    let (children, start) = (format!("/proc/{0}/task/{0}/children", bwrap.id()), Instant::now());
    while matches!(bwrap.try_wait(), Ok(None)) && start.elapsed() < SHUTDOWN_TIMEOUT {
        let Ok(children) = fs::read_to_string(&children) else { return };
        for first in children.split_whitespace().filter_map(|id| Pid::from_raw(id.parse().ok()?)) {
            let _ = kill_process(first, Signal::KILL);
        }
        std::thread::sleep(POLL);
    }
}
