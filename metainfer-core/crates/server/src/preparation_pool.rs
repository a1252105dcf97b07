//! Limits how many requests are prepared at once, with separate capacity for cheap ones.
//!
//! A request starts in the first tier that its size fits. If it outlasts that tier's time slice, it starts over in the
//! next, so neither large requests nor small costly ones hold the capacity of the cheap.

use std::sync::Arc;
use std::time::Duration;

use metainfer_util::StopFlag;
use metainfer_util::preparation::{Interrupted, TIMEOUT, run_with_budget};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::protocol::error::ApiError;

/// The largest request in bytes, the concurrency and the time slice of each tier.
const TIERS: [(usize, usize, Duration); 3] =
    [(32 << 10, 8, Duration::from_millis(100)), (512 << 10, 4, Duration::from_secs(2)), (usize::MAX, 2, TIMEOUT)];

struct Tier {
    max_bytes: usize,
    permits: Arc<Semaphore>,
    time_slice: Duration,
}

#[doc(hidden)]
pub struct PreparationPool([Tier; 3]);

impl Default for PreparationPool {
    fn default() -> Self {
        Self(TIERS.map(|(max_bytes, concurrency, time_slice)| Tier {
            max_bytes,
            permits: Arc::new(Semaphore::new(concurrency)),
            time_slice,
        }))
    }
}

/// Cancels the work on another thread when the future that awaits it is dropped.
#[derive(Default)]
struct CancelOnDrop(StopFlag);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.stop();
    }
}

impl Tier {
    async fn acquire(&self) -> OwnedSemaphorePermit {
        self.permits.clone().acquire_owned().await.expect("the semaphore is never closed")
    }
}

impl PreparationPool {
    fn list_tiers(&self, request_bytes: usize) -> impl Iterator<Item = &Tier> {
        self.0.iter().filter(move |tier| request_bytes <= tier.max_bytes)
    }

    /// Runs `work` on a blocking thread, possibly more than once. Dropping the future cancels it.
    pub(super) async fn spawn<T: Send + 'static>(
        &self,
        request_bytes: usize,
        work: impl Fn() -> T + Send + Sync + 'static,
    ) -> Result<T, ApiError> {
        let (work, cancellation) = (Arc::new(work), CancelOnDrop::default());
        for tier in self.list_tiers(request_bytes) {
            let permit = tier.acquire().await;
            let (work, flag, time_slice) = (work.clone(), cancellation.0.clone(), tier.time_slice);
            let attempt = tokio::task::spawn_blocking(move || {
                let _permit = permit;
                run_with_budget(time_slice, &flag, &*work)
            });
            if let Ok(output) = attempt.await.map_err(ApiError::internal)? {
                return Ok(output);
            }
        }
        Err(Interrupted::TimedOut(TIMEOUT).into())
    }

    /// As [`Self::spawn`], on the thread that polls the future.
    pub async fn run<T>(
        &self,
        request_bytes: usize,
        cancellation: &StopFlag,
        work: impl Fn() -> T,
    ) -> Result<T, Interrupted> {
        for tier in self.list_tiers(request_bytes) {
            let _permit = tier.acquire().await;
            match run_with_budget(tier.time_slice, cancellation, &work) {
                Err(Interrupted::TimedOut(_)) => {}
                result => return result,
            }
        }
        Err(Interrupted::TimedOut(TIMEOUT))
    }
}

impl From<Interrupted> for ApiError {
    fn from(error: Interrupted) -> Self {
        Self::new(400, "preparation_timeout", error.to_string())
    }
}

#[cfg(test)]
mod tests {
    use metainfer_util::preparation::check_budget;
    use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
    use tokio::task::JoinSet;

    use super::*;

    /// Runs until it is interrupted, and reports its start and the interruption.
    fn create_endless_work(events: UnboundedSender<Option<Interrupted>>) -> impl Fn() + Send + Sync {
        move || {
            let _ = events.send(None);
            while check_budget().is_ok() {
                std::thread::sleep(Duration::from_millis(1));
            }
            let _ = events.send(check_budget().err());
        }
    }

    #[tokio::test]
    async fn large_requests_leave_capacity_for_smaller_ones_and_stop_when_their_clients_disconnect() {
        let (pool, (sender, mut events)) = (Arc::new(PreparationPool::default()), unbounded_channel());
        let mut clients = JoinSet::new();
        for _ in 0..16 {
            let (pool, work) = (pool.clone(), create_endless_work(sender.clone()));
            clients.spawn(async move { pool.spawn(800 << 10, work).await });
        }
        assert_eq!([events.recv().await, events.recv().await], [Some(None); 2]);
        for request_bytes in [100, 100 << 10] {
            assert_eq!(pool.spawn(request_bytes, || 7).await, Ok(7));
        }
        assert!(events.is_empty());

        clients.shutdown().await;
        assert_eq!([events.recv().await, events.recv().await], [Some(Some(Interrupted::Cancelled)); 2]);
        assert_eq!(pool.spawn(800 << 10, || 7).await, Ok(7));
    }

    #[tokio::test]
    async fn a_small_costly_request_leaves_the_first_tier() {
        let (pool, (sender, mut events)) = (Arc::new(PreparationPool::default()), unbounded_channel());
        let client_pool = pool.clone();
        let client = tokio::spawn(async move { client_pool.spawn(100, create_endless_work(sender)).await });
        while events.recv().await != Some(Some(Interrupted::TimedOut(TIERS[0].2))) {}
        assert_eq!(events.recv().await, Some(None));
        assert_eq!(pool.0[0].permits.available_permits(), TIERS[0].1);
        client.abort();
    }

    #[tokio::test]
    async fn work_of_a_binding_is_retried_in_the_next_tier_until_it_is_cancelled() {
        let (cancellation, attempt_count) = (StopFlag::default(), std::cell::Cell::new(0));
        let work = || {
            if attempt_count.replace(attempt_count.get() + 1) == 1 {
                cancellation.stop();
            }
            while check_budget().is_ok() {}
        };
        assert_eq!(PreparationPool::default().run(100, &cancellation, work).await, Err(Interrupted::Cancelled));
        assert_eq!(attempt_count.get(), 2);
    }
}
