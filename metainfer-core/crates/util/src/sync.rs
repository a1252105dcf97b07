//! Synchronization between threads.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// For data that stays valid if a holder of the lock panics.
pub fn lock_ignoring_poison<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
