//! Polls for a winner in the background, so that a loser does not finish a long round.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use metainfer_util::StopFlag;
use metainfer_util::sync::lock_ignoring_poison;

use super::{Race, RaceError, Victory};

/// How long dropping waits for a poll in progress. One that hangs on a dead remote is left to its timeout.
const GRACE_PERIOD: Duration = Duration::from_secs(2);

/// A thread that watches a race until it is won, by any machine. Once this is dropped, it never raises the flag.
#[must_use = "watching ends when this is dropped"]
pub struct Watch {
    state: Arc<Mutex<WatchState>>,
    wake: Sender<()>,
    /// Disconnects when the thread ends.
    ended: Receiver<()>,
}

#[derive(Default)]
struct WatchState {
    winner: Option<Victory>,
    problem: Option<String>,
    dropped: bool,
}

impl Watch {
    pub(super) fn start(race: Race, interval: Duration, stop: StopFlag) -> Result<Self, RaceError> {
        let state = Arc::<Mutex<WatchState>>::default();
        let ((wake, woken), (alive, ended)) = (mpsc::channel(), mpsc::channel());
        let shared = state.clone();
        let watch = move || {
            let _alive = alive;
            while !stop.is_stopped()
                && poll_winner(&race, &shared, &stop)
                && woken.recv_timeout(interval) == Err(RecvTimeoutError::Timeout)
            {}
        };
        thread::Builder::new().name("race-watch".into()).spawn(watch).map_err(RaceError::Thread)?;
        Ok(Self { state, wake, ended })
    }

    /// The victory that raised the flag. It is set before the flag is.
    pub fn winner(&self) -> Option<Victory> {
        lock_ignoring_poison(&self.state).winner.clone()
    }

    /// Why the latest poll failed, if it did. The watch goes on, and nothing is known of the race meanwhile.
    pub fn problem(&self) -> Option<String> {
        lock_ignoring_poison(&self.state).problem.clone()
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        lock_ignoring_poison(&self.state).dropped = true;
        let _ = self.wake.send(());
        let _ = self.ended.recv_timeout(GRACE_PERIOD);
    }
}

/// Fetches once. Returns whether polling should continue.
fn poll_winner(race: &Race, state: &Mutex<WatchState>, stop: &StopFlag) -> bool {
    let result = race.winner();
    let mut state = lock_ignoring_poison(state);
    if state.dropped {
        return false;
    }
    match result {
        Ok(winner) => (state.winner, state.problem) = (winner, None),
        Err(error) => {
            if state.problem.replace(error.to_string()).is_none() {
                tracing::warn!("cannot tell whether the race has been won, and will keep looking: {error}");
            }
        }
    }
    if state.winner.is_some() {
        stop.stop();
    }
    state.winner.is_none()
}
