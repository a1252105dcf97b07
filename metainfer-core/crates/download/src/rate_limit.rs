//! Backs off from a rate limit for as long as the server's headers request. The hub's window is five minutes.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use chrono::{DateTime, Utc};
use metainfer_util::StopFlag;
use metainfer_util::backoff::compute_delay;
use metainfer_util::sync::lock_ignoring_poison;
use ureq::http::HeaderMap;

/// Without a header, the delays of this many retries add up to five minutes.
const MAX_RETRIES: u32 = 10;
const MAX_BACKOFF_MULTIPLE: u32 = 60;
const MAX_TOTAL_DELAY: Duration = Duration::from_secs(11 * 60);

/// A response that asks the client to wait.
#[derive(Clone, Copy, Debug)]
pub(super) struct RateLimit {
    status: u16,
    delay: Option<Duration>,
}

impl RateLimit {
    /// `Some` for a 429, and for a 503 that names a delay.
    pub fn from_response(status: u16, headers: &HeaderMap, now: DateTime<Utc>) -> Option<Self> {
        let list_values = |name: &str| headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
        let retry_after = list_values("retry-after").filter_map(|value| match value.trim().parse() {
            Ok(seconds) => Some(Duration::from_secs(seconds)),
            Err(_) => Some((DateTime::parse_from_rfc2822(value).ok()?.to_utc() - now).to_std().unwrap_or_default()),
        });
        // Each item is like `"resolvers";r=0;t=55`: the remaining quota, and the seconds until it is reset.
        let exhausted = list_values("ratelimit").flat_map(|value| value.split(',')).filter_map(|item| {
            let get_parameter = |key: &str| {
                let mut parameters = item.split(';').filter_map(|parameter| parameter.split_once('='));
                parameters.find(|(name, _)| name.trim() == key)?.1.trim().parse::<u64>().ok()
            };
            get_parameter("t").filter(|_| status == 429 && get_parameter("r") == Some(0)).map(Duration::from_secs)
        });
        let delay = retry_after.chain(exhausted).max();
        (status == 429 || status == 503 && delay.is_some()).then_some(Self { status, delay })
    }

    pub fn describe(self) -> String {
        let delay = self.delay.map(|delay| format!(", retry after {} s", delay.as_secs())).unwrap_or_default();
        format!("HTTP status {}{delay}", self.status)
    }
}

/// The deadline of the latest backoff. Clones share it.
#[derive(Clone, Default)]
pub struct RateLimitState(Arc<Mutex<Option<Instant>>>);

impl RateLimitState {
    /// Whether a request is in rate-limit backoff, which does not count as a stall.
    pub fn is_waiting(&self) -> bool {
        lock_ignoring_poison(&self.0).is_some_and(|deadline| Instant::now() < deadline)
    }
}

/// The backoff state of one request.
pub(super) struct RateLimitBackoff<'a> {
    shared: &'a RateLimitState,
    initial_delay: Duration,
    retry_count: u32,
    total_delay: Duration,
}

impl<'a> RateLimitBackoff<'a> {
    pub fn new(shared: &'a RateLimitState, initial_retry_delay: Duration) -> Self {
        Self { shared, initial_delay: initial_retry_delay * 4, retry_count: 0, total_delay: Duration::ZERO }
    }

    /// Returns whether to retry: not after `stop`, nor once the retries or the total delay are used up.
    pub fn wait_before_retry(&mut self, limit: RateLimit, stop: &StopFlag) -> bool {
        let initial_delay = self.initial_delay;
        let backoff = compute_delay(initial_delay, initial_delay * MAX_BACKOFF_MULTIPLE, self.retry_count);
        // Headers round down to whole seconds.
        let delay = limit.delay.map_or(backoff, |delay| delay.saturating_add(initial_delay));
        self.retry_count += 1;
        self.total_delay = self.total_delay.saturating_add(delay);
        if self.retry_count > MAX_RETRIES || self.total_delay > MAX_TOTAL_DELAY {
            return false;
        }
        if !self.shared.is_waiting() {
            tracing::warn!("the download is rate-limited ({}); retrying in {} s", limit.describe(), delay.as_secs());
        }
        let mut latest_deadline = lock_ignoring_poison(&self.shared.0);
        *latest_deadline = latest_deadline.max(Some(Instant::now() + delay));
        drop(latest_deadline);
        stop.sleep(delay);
        !stop.is_stopped()
    }
}
