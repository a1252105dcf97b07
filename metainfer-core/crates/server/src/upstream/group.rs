//! A child's process group, which is killed when this process exits.

use std::io;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use metainfer_util::process::{GroupWatchdog, OutputTail};
use metainfer_util::secrets::Redactor;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

/// The timeout for exit after SIGTERM, and again after SIGKILL.
const GRACE_PERIOD: Duration = Duration::from_secs(10);
const LOG_TAIL_BYTES: usize = 4096;
const MAX_LINE_BYTES: u64 = 1 << 16;

/// Dropping it kills the group without waiting.
pub(super) struct ProcessGroup {
    child: Child,
    watchdog: GroupWatchdog,
    tail: OutputTail,
    readers: JoinSet<()>,
}

impl ProcessGroup {
    /// `secrets` are redacted from the group's output.
    pub fn spawn(command: &mut Command, secrets: Vec<String>) -> io::Result<Self> {
        let watchdog = GroupWatchdog::spawn_for(command.as_std_mut())?;
        // Without process groups, only the child itself can be killed.
        command.kill_on_drop(cfg!(not(unix)));
        let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let (tail, redactor) = (OutputTail::new(LOG_TAIL_BYTES), Redactor::new(secrets, "[key]"));
        let mut readers = JoinSet::new();
        readers.spawn(forward_output(child.stdout.take(), tail.clone(), redactor.clone()));
        readers.spawn(forward_output(child.stderr.take(), tail.clone(), redactor));
        Ok(Self { child, watchdog, tail, readers })
    }

    pub async fn wait(&mut self) -> io::Result<ExitStatus> {
        self.child.wait().await
    }

    /// Waits until the group has exited, and returns its log tail. Idempotent.
    pub async fn terminate(&mut self) -> String {
        if self.watchdog.terminate_group() {
            let _ = timeout(GRACE_PERIOD, self.child.wait()).await;
        }
        let _ = self.child.start_kill();
        let exited = async {
            let _ = tokio::join!(kill_group(&mut self.watchdog), self.child.wait());
            while self.readers.join_next().await.is_some() {}
        };
        if timeout(GRACE_PERIOD, exited).await.is_err() {
            tracing::warn!("a process that the model's command started is still running, and may hold GPU memory");
        }
        self.tail.to_string_lossy().trim().to_owned()
    }
}

/// Returns when the last writer closes the pipe.
async fn forward_output(pipe: Option<impl AsyncRead + Unpin>, tail: OutputTail, redactor: Redactor) {
    let Some(mut pipe) = pipe.map(BufReader::new) else { return };
    let mut bytes = Vec::new();
    while let Ok(1..) = (&mut pipe).take(MAX_LINE_BYTES).read_until(b'\n', &mut bytes).await {
        let line = redactor.redact(&String::from_utf8_lossy(&bytes));
        bytes.clear();
        if !line.trim().is_empty() {
            tracing::info!("child: {}", line.trim_end());
        }
        tail.push(line.as_bytes());
    }
}

async fn kill_group(watchdog: &mut GroupWatchdog) {
    watchdog.kill_group();
    // Bounded: where nothing reaps orphans, as in many containers, zombies stay in the group forever.
    for _ in 0..50 {
        if watchdog.has_group_exited() {
            break;
        }
        sleep(Duration::from_millis(10)).await;
    }
}
