//! The compare-and-swap loop: fetch, decide, push on exactly the fetched commit, and retry until the result is known.

use std::time::{Duration, Instant};

use super::RaceError;
use crate::{Change, PushResult, Snapshot, Workspace, Writer};

/// Consecutive pushes that may fail while the remote is unchanged. Then the cause is not a peer.
const MAX_STALLED_PUSHES: u32 = 5;
/// Total pushes, on a remote with contention.
const MAX_PUSHES: u32 = 200;
const MAX_BACKOFF: Duration = Duration::from_secs(4);

/// The decision for one fetched commit.
pub(super) enum Step<T> {
    Done(T),
    /// The change, and the result if it lands.
    Push(Change, T),
}

/// A push that was rejected or unconfirmed is followed by a new fetch, so `decide` must recognise its own change.
/// A push that arrives late does no harm: it can land only on the base that it was decided on.
pub(super) fn compare_and_swap<T>(
    workspace: &Workspace,
    writer: Writer,
    mut decide: impl FnMut(&Snapshot) -> Result<Step<T>, RaceError>,
) -> Result<T, RaceError> {
    let (mut pushes, mut stalls) = (0, 0);
    let mut base = workspace.fetch()?;
    loop {
        let (change, result) = match decide(&base)? {
            Step::Done(result) => return Ok(result),
            Step::Push(..) if pushes == MAX_PUSHES || stalls == MAX_STALLED_PUSHES => {
                return Err(RaceError::Unsettled { pushes });
            }
            Step::Push(change, result) => (change, result),
        };
        let start = Instant::now();
        if workspace.push_on(&base, writer, change)? == PushResult::Accepted {
            return Ok(result);
        }
        pushes += 1;
        // Most rejected claims have lost, which is reported at once. Later retries use random backoff.
        if pushes > 1 {
            workspace.pause(start.elapsed().min(MAX_BACKOFF).mul_f64(fastrand::f64()));
        }
        let next = workspace.fetch()?;
        stalls = if next.id() == base.id() { stalls + 1 } else { 0 };
        base = next;
    }
}
