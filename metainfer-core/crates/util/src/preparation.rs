//! The time budget of preparing one request: parsing, rendering its template, tokenizing and compiling its grammar.
//! A thread cannot be killed, so that work runs in bounded steps and calls [`check_budget`] between them. The budget is
//! thread-local, since the checks are inside callbacks of minijinja and of other libraries.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use crate::StopFlag;

pub const TIMEOUT: Duration = Duration::from_secs(30);

/// Why preparation ended early.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Interrupted {
    #[error("the request was cancelled during preparation")]
    Cancelled,
    #[error("rendering, tokenizing and compiling the request exceeded the preparation timeout of {0:?}")]
    TimedOut(Duration),
}

struct Scope {
    started_at: Instant,
    timeout: Duration,
    cancellation: StopFlag,
    interruption: Option<Interrupted>,
}

thread_local! {
    static SCOPE: RefCell<Option<Scope>> = const { RefCell::new(None) };
}

/// Clears the thread's scope, also on a panic.
struct ScopeGuard;

impl Drop for ScopeGuard {
    fn drop(&mut self) {
        SCOPE.set(None);
    }
}

/// Runs `work` under a budget. If a check fails, the result of `work` is discarded, whichever error it has become.
/// A nested call uses the budget of the outermost one.
pub fn run_with_budget<T>(
    timeout: Duration,
    cancellation: &StopFlag,
    work: impl FnOnce() -> T,
) -> Result<T, Interrupted> {
    let _guard = SCOPE.with_borrow(Option::is_none).then(|| {
        let cancellation = cancellation.clone();
        SCOPE.set(Some(Scope { started_at: Instant::now(), timeout, cancellation, interruption: None }));
        ScopeGuard
    });
    check_budget()?;
    let output = work();
    SCOPE.with_borrow(|scope| scope.as_ref()?.interruption).map_or(Ok(output), Err)
}

/// Fails once the thread's request has been cancelled or has timed out. Outside [`run_with_budget`] it never fails.
pub fn check_budget() -> Result<(), Interrupted> {
    SCOPE.with_borrow_mut(|scope| {
        let Some(scope) = scope else { return Ok(()) };
        if scope.cancellation.is_stopped() {
            scope.interruption = Some(Interrupted::Cancelled);
        } else if scope.started_at.elapsed() >= scope.timeout {
            scope.interruption = Some(Interrupted::TimedOut(scope.timeout));
        }
        scope.interruption.map_or(Ok(()), Err)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_outermost_budget_applies_and_ends_with_its_scope() {
        let cancellation = StopFlag::default();
        let outer = run_with_budget(TIMEOUT, &cancellation, || {
            cancellation.stop();
            assert_eq!(run_with_budget(TIMEOUT, &StopFlag::default(), || ()), Err(Interrupted::Cancelled));
        });
        assert_eq!(outer, Err(Interrupted::Cancelled));
        let timeout = Duration::from_millis(1);
        let result = run_with_budget(timeout, &StopFlag::default(), || while check_budget().is_ok() {});
        assert_eq!(result, Err(Interrupted::TimedOut(timeout)));
        assert_eq!(check_budget(), Ok(()));
    }
}
