//! Runs a program with an idle timeout: its process group is terminated once it has written no stderr for that long.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use metainfer_util::StopFlag;
use metainfer_util::process::{set_new_process_group, terminate_group};

/// The time that git gets to remove its lock files before it is killed.
const GRACE_PERIOD: Duration = Duration::from_secs(1);

pub(super) struct ProcessOutput {
    pub success: bool,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

pub(super) enum ProcessOutcome {
    Exited(ProcessOutput),
    TimedOut,
    Stopped,
}

pub(super) fn run(command: &mut Command, idle_timeout: Duration, stop: &StopFlag) -> io::Result<ProcessOutcome> {
    if stop.is_stopped() {
        return Ok(ProcessOutcome::Stopped);
    }
    // Files, not pipes: a shared ssh connection would hold a pipe open, and our death would kill git mid-write.
    let (stdout, stderr) = (tempfile::tempfile()?, tempfile::tempfile()?);
    command.stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
    let mut child = set_new_process_group(command).spawn()?;

    let start = Instant::now();
    let (mut written, mut last_output_at) = (0, start);
    loop {
        if let Some(status) = child.try_wait()? {
            let (stdout, stderr) = (read_contents(stdout)?, String::from_utf8_lossy(&read_contents(stderr)?).into());
            return Ok(ProcessOutcome::Exited(ProcessOutput { success: status.success(), stdout, stderr }));
        }
        let now_written = stderr.metadata().map_or(written, |file| file.len());
        if now_written != written {
            (written, last_output_at) = (now_written, Instant::now());
        }
        if stop.is_stopped() || last_output_at.elapsed() > idle_timeout {
            terminate_group(child, GRACE_PERIOD);
            return Ok(if stop.is_stopped() { ProcessOutcome::Stopped } else { ProcessOutcome::TimedOut });
        }
        std::thread::sleep((start.elapsed() / 20).clamp(Duration::from_millis(1), Duration::from_millis(20)));
    }
}

fn read_contents(mut file: File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(bytes)
}
