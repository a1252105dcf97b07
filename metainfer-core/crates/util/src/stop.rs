//! Cooperative cancellation.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

/// The interval at which a wait polls its stop flag.
pub const POLL: Duration = Duration::from_millis(20);

/// A cancellation flag, which any thread can set and none can reset. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct StopFlag(Arc<AtomicBool>);

impl StopFlag {
    /// Asks the work that holds this flag to end soon.
    pub fn stop(&self) {
        self.0.store(true, Ordering::Release);
    }

    /// Whether [`stop`](Self::stop) has been called.
    pub fn is_stopped(&self) -> bool {
        self.0.load(Ordering::Acquire)
    }

    /// Sleeps for `duration`, or until the flag is set.
    #[doc(hidden)]
    pub fn sleep(&self, duration: Duration) {
        let start = Instant::now();
        while let Some(remaining) = duration.checked_sub(start.elapsed()).filter(|_| !self.is_stopped()) {
            std::thread::sleep(remaining.min(POLL));
        }
    }

    /// Runs `work`, while another thread polls `is_due` and sets the flag once it returns true.
    #[doc(hidden)]
    pub fn raise_when<T>(&self, is_due: impl Fn() -> bool + Send, work: impl FnOnce() -> T) -> T {
        std::thread::scope(|scope| {
            let (_working, ended) = mpsc::channel::<()>();
            scope.spawn(move || {
                while ended.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) {
                    if is_due() {
                        self.stop();
                    }
                }
            });
            work()
        })
    }
}
