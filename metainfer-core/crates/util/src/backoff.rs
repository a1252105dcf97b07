//! Exponential backoff.

use std::time::Duration;

/// `initial_delay * 2^retry_count`, at most `max_delay`. It saturates instead of overflowing.
pub fn compute_delay(initial_delay: Duration, max_delay: Duration, retry_count: u32) -> Duration {
    initial_delay.saturating_mul(2u32.saturating_pow(retry_count)).min(max_delay)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delay_doubles_up_to_the_maximum_without_overflow() {
        let compute_seconds = |count| compute_delay(Duration::from_secs(3), Duration::from_secs(20), count).as_secs();
        assert_eq!([0, 1, 2, 3, u32::MAX].map(compute_seconds), [3, 6, 12, 20, 20]);
    }
}
