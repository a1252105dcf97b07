//! Resolves an upstream's current address, which changes with its endpoint file or when its child restarts.

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use metainfer_util::sync::lock_ignoring_poison;
use tokio::sync::Notify;

use super::Spec;
use super::target::Target;
use crate::config::Runner;
use crate::endpoint::{Endpoint, file};

pub(super) struct Resolver {
    spec: Arc<Spec>,
    state: Mutex<State>,
    /// Triggers a probe before the interval elapses.
    pub probe_now: Notify,
    /// Cancels a running probe of a stale address.
    pub address_changed: Notify,
}

struct State {
    /// The error is the reason that there is no target.
    target: Result<Arc<Target>, String>,
    /// The last result of reading the endpoint file, so that each change is parsed and logged once.
    last_read: Option<Result<Vec<u8>, String>>,
}

impl Resolver {
    pub fn new(spec: Arc<Spec>) -> Self {
        let state = State { target: Err("the upstream has not been probed yet".to_owned()), last_read: None };
        Self { spec, state: Mutex::new(state), probe_now: Notify::new(), address_changed: Notify::new() }
    }

    pub fn set(&self, target: Result<Arc<Target>, String>) {
        self.state().target = target;
    }

    pub fn get_cached(&self) -> Result<Arc<Target>, String> {
        self.state().target.clone()
    }

    /// Reads an endpoint file first. That takes microseconds, and unlike its modification time it misses no change.
    /// Running calls keep the target that they have.
    pub fn resolve(&self) -> Result<Arc<Target>, String> {
        let Runner::EndpointFile(path) = &self.spec.model.runner else { return self.get_cached() };
        // Not under the lock: health takes that, and must not wait for a disk.
        let mut found = Some(file::read_bytes(path).map_err(|error| error.to_string()));
        let mut state = self.state();
        if state.last_read != found {
            // Another call may have seen a newer file in the meantime.
            found = Some(file::read_bytes(path).map_err(|error| error.to_string()));
        }
        if state.last_read != found
            && let Some(content) = &found
        {
            let target = content.as_deref().map_err(String::clone).and_then(|bytes| self.parse_target(path, bytes));
            match (target, &state.target) {
                (Ok(new), Ok(old)) if new.remote.is_same_as(&old.remote) => {}
                (Ok(new), _) => {
                    tracing::info!("{} points at {}", path.display(), new.remote.address);
                    state.target = Ok(Arc::new(new));
                    self.address_changed.notify_waiters();
                }
                (Err(reason), Ok(old)) => tracing::warn!("{reason}; staying with {}", old.remote.address),
                (Err(reason), Err(_)) => state.target = Err(reason),
            }
            state.last_read = found;
            self.probe_now.notify_one();
        }
        state.target.clone()
    }

    fn parse_target(&self, path: &Path, bytes: &[u8]) -> Result<Target, String> {
        let Endpoint { address, key } = file::parse(path, bytes).map_err(|error| error.to_string())?;
        Target::new(address, key, self.spec.clone())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock_ignoring_poison(&self.state)
    }
}
