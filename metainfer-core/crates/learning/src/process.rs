//! A supervised child process with a captured log. Dropping the handle kills the child and its descendants.

use std::io::{self, Read};
use std::process::{Child, ChildStdin, ChildStdout, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use metainfer_util::process::{CleanupHook, OutputTail, SupervisedChild, spawn_group_leader};

const LOG_TAIL_BYTES: usize = 2000;

/// Receives each chunk of log output.
pub(crate) type OutputListener = Box<dyn FnMut(&[u8]) + Send>;

pub(crate) struct Process {
    child: SupervisedChild,
    /// Declared after `child`, so that it is removed only once the child has been killed.
    pub(crate) temp_directory: Option<tempfile::TempDir>,
    tail: OutputTail,
    /// Disconnects once the log has been read to its end.
    log_closed: Receiver<()>,
}

impl Process {
    /// Starts a program whose stdout and stderr are both its log.
    pub(crate) fn spawn_logged(mut command: Command) -> io::Result<Self> {
        let (log, writer) = io::pipe()?;
        command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
        Self::spawn(command, log)
    }

    /// Spawns a program with piped stdin and stdout. Its stderr is the log.
    pub(crate) fn spawn_piped(mut command: Command) -> io::Result<(Self, ChildStdin, ChildStdout)> {
        let (log, writer) = io::pipe()?;
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(writer);
        let mut process = Self::spawn(command, log)?;
        let pipes = process.child.child.stdin.take().zip(process.child.child.stdout.take());
        let (input, output) = pipes.ok_or(io::ErrorKind::BrokenPipe)?;
        Ok((process, input, output))
    }

    fn spawn(command: Command, log: io::PipeReader) -> io::Result<Self> {
        Self::from_group_leader(spawn_group_leader(command)?, log, Box::new(|_| ()), None)
    }

    /// Takes ownership of a child of [`spawn_group_leader`].
    pub(crate) fn from_group_leader(
        child: Child,
        mut log: io::PipeReader,
        mut listener: OutputListener,
        cleanup_hook: Option<CleanupHook>,
    ) -> io::Result<Self> {
        let (log_open, log_closed) = mpsc::channel();
        let child = SupervisedChild::from_group_leader(child, cleanup_hook);
        let process = Self { child, temp_directory: None, tail: OutputTail::new(LOG_TAIL_BYTES), log_closed };
        let tail = process.tail.clone();
        std::thread::Builder::new().name("metainfer-child-log".into()).spawn(move || {
            let (_log_open, mut buffer) = (log_open, [0; 4096]);
            while let Ok(count @ 1..) = log.read(&mut buffer) {
                listener(&buffer[..count]);
                tail.push(&buffer[..count]);
            }
        })?;
        Ok(process)
    }

    /// The exit status, if the child has exited. Its remaining descendants are then killed.
    pub(crate) fn poll_exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().ok().flatten()
    }

    /// Kills the child if it is still running, and formats its exit status and the tail of its log.
    pub(crate) fn kill_and_describe(&mut self) -> String {
        let status = self.child.kill_and_wait().map_or_else(|error| error.to_string(), |status| status.to_string());
        // A process that left the group may hold the log open for ever.
        let _ = self.log_closed.recv_timeout(Duration::from_secs(1));
        match self.tail.to_string_lossy().trim() {
            "" => format!("{status}, with no output"),
            output => format!("{status}, after writing: {output}"),
        }
    }
}
