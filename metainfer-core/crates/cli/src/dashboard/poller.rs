//! Polls the remote on a thread. It only fetches, and only while a page is sending requests.

use std::sync::mpsc::{self, RecvTimeoutError, SyncSender};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use metainfer_knowledge::{KnowledgeError, WorkspaceOptions};
use metainfer_util::StopFlag;
use metainfer_util::sync::lock_ignoring_poison;

use super::index::Index;

const STOP_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// The result of the last poll.
#[derive(Clone)]
pub(super) struct PollState {
    pub index: Arc<Index>,
    /// With credentials redacted.
    pub remote: String,
    /// If set, the index may be stale.
    pub error: Option<String>,
}

#[derive(Clone)]
pub(super) struct PollerHandle {
    state: Arc<Mutex<PollState>>,
    poll_sender: SyncSender<()>,
}

impl PollerHandle {
    /// Returns immediately, and schedules another poll.
    pub(super) fn get_state(&self) -> PollState {
        let _ = self.poll_sender.try_send(());
        lock_ignoring_poison(&self.state).clone()
    }
}

/// Dropping it stops the thread and any git subprocess.
pub(super) struct Poller {
    handle: PollerHandle,
    stop: StopFlag,
    thread: Option<JoinHandle<()>>,
}

impl Poller {
    /// Starts from the last fetched commit, so the remote need not be reachable.
    pub fn start(mut options: WorkspaceOptions, interval: Duration) -> Result<Self, KnowledgeError> {
        let workspace = options.open()?;
        options.folder = Some(workspace.folder().into());
        let index = Arc::new(Index::read(workspace.snapshot()?, None)?);
        let state = Arc::new(Mutex::new(PollState { index, remote: workspace.shown_remote(), error: None }));
        let ((poll_sender, poll_receiver), stop) = (mpsc::sync_channel(1), StopFlag::default());
        let (handle, thread_stop, workspace) =
            (PollerHandle { state: state.clone(), poll_sender }, stop.clone(), workspace.interruptible(&stop));
        let thread = std::thread::spawn(move || {
            while !thread_stop.is_stopped() {
                if poll_receiver.recv_timeout(STOP_CHECK_INTERVAL) != Err(RecvTimeoutError::Timeout) {
                    let mut next = lock_ignoring_poison(&state).clone();
                    next.error = poll_remote(&options, &thread_stop, &mut next).err().map(|error| error.to_string());
                    *lock_ignoring_poison(&state) = next;
                    workspace.pause(interval);
                }
            }
        });
        Ok(Self { handle, stop, thread: Some(thread) })
    }

    pub fn handle(&self) -> PollerHandle {
        self.handle.clone()
    }
}

impl Drop for Poller {
    fn drop(&mut self) {
        self.stop.stop();
        drop(self.thread.take().map(JoinHandle::join));
    }
}

fn poll_remote(options: &WorkspaceOptions, stop: &StopFlag, state: &mut PollState) -> Result<(), KnowledgeError> {
    // Reopened on every poll, since a changed remote URL has different credentials to redact.
    let workspace = options.open()?.interruptible(stop);
    state.remote = workspace.shown_remote();
    let fetched = workspace.fetch();
    // Even if the fetch failed, a loop in the same workspace may have fetched new commits.
    let snapshot = workspace.snapshot()?;
    if snapshot.id() != state.index.snapshot.id() {
        state.index = Arc::new(Index::read(snapshot, Some(&state.index))?);
        workspace.collect_garbage();
    }
    fetched.map(drop)
}
