//! The model registry: the active model, loaded backends and their leases.
//!
//! A request holds a [`Lease`] until its last byte, and a model is unloaded only when it has none. One task, in
//! `loader`, does all loading and unloading, and another, in `switch`, changes the active model.

pub(crate) mod health;
mod loader;
mod switch;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant, SystemTime};

use metainfer_util::sync::lock_ignoring_poison;
use tokio::sync::{Notify, RwLock, mpsc, oneshot, watch};

pub use self::switch::SwitchError;
pub(crate) use self::switch::SwitchQueue;
use crate::config::{Config, Model};
use crate::gateway::backend::download::has_remote_files;
use crate::gateway::backend::{Backend, BackendFactory};
use crate::gateway::metrics::Metrics;
use crate::gateway::turn_markers::enforce_system_policy;
use crate::policy::Policy;
use crate::protocol::error::{ApiError, create_excerpt};
use crate::protocol::normalize_model_name;
use crate::protocol::request::InferenceRequest;
use crate::{ServerError, ServerOptions};

/// After a failed load, requests get the cached error for this long. Otherwise each would evict the active model.
const LOAD_RETRY_DELAY: Duration = Duration::from_secs(10);
/// LiteLLM's provider prefix, which some of its clients send as part of the name.
const PROVIDER_PREFIX: &str = "openai/";

pub(crate) struct Models {
    entries: Vec<Entry>,
    factory: BackendFactory,
    on_demand: bool,
    drain_timeout: Duration,
    /// Differs on every start, so that a client can tell a restart.
    pub server_id: String,
    state: Mutex<State>,
    /// A switch holds it, so that requests for the active model wait. It is fair, so they pass between two switches.
    switch_lock: RwLock<()>,
    /// Notified when a model is queued or its last lease is dropped.
    wake_loader: Notify,
    switches: mpsc::UnboundedSender<switch::SwitchRequest>,
    /// True once the default model has started.
    started: watch::Sender<bool>,
    pub metrics: Metrics,
}

struct Entry {
    model: Arc<Model>,
    policy: Policy,
}

struct State {
    active: usize,
    active_since: SystemTime,
    switching_to: Option<usize>,
    /// Indices of the models to load, in FIFO order.
    queue: VecDeque<usize>,
    is_closed: bool,
    slots: Vec<Slot>,
}

type Grant = Result<Lease, ApiError>;

struct Slot {
    /// Empty for a caller-owned engine until it is installed.
    name: String,
    backend: Option<Arc<Backend>>,
    leases: usize,
    waiters: Vec<oneshot::Sender<Grant>>,
    /// It is in the queue, or being loaded.
    is_pending: bool,
    /// Being evicted, so no new lease is granted.
    is_draining: bool,
    /// Deactivated by a switch. Unloaded when its last lease is dropped, unless it is requested again.
    is_retired: bool,
    last_used: Instant,
    failure: Option<(Instant, String)>,
}

/// Keeps a model in memory.
pub(crate) struct Lease {
    models: Arc<Models>,
    index: usize,
    pub name: String,
    pub backend: Arc<Backend>,
}

/// A lease, or a pending request for one.
pub(crate) enum Ticket {
    Ready(Grant),
    Pending(oneshot::Receiver<Grant>),
}

impl Models {
    pub fn new(config: &Config) -> Result<(Arc<Self>, SwitchQueue), ServerError> {
        let entries: Vec<_> = config.models.iter().map(|model| Entry::new(model, &config.server)).collect();
        let mut warnings = Vec::new();
        for Entry { model, policy } in &entries {
            policy.check().map_err(|error| {
                let owner = if model.name.is_empty() { String::new() } else { format!("of `{}` ", model.name) };
                ServerError::Invalid { option: "the policy", why: format!("{owner}cannot work: {error}") }
            })?;
            warnings.extend(policy.list_warnings());
        }
        warnings.sort();
        warnings.dedup();
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));

        let active = config.default_model;
        let slots = config.models.iter().enumerate().map(|(index, model)| Slot::new(model, index == active)).collect();
        let active_since = SystemTime::now();
        let state = State { active, active_since, switching_to: None, queue: VecDeque::new(), is_closed: false, slots };
        let (switches, receiver) = mpsc::unbounded_channel();
        let models = Self {
            entries,
            factory: BackendFactory::new(config),
            on_demand: config.on_demand,
            drain_timeout: config.drain_timeout,
            server_id: format!("{:016x}", fastrand::u64(..)),
            state: Mutex::new(state),
            switch_lock: RwLock::new(()),
            wake_loader: Notify::new(),
            switches,
            started: watch::Sender::new(false),
            metrics: Metrics::new(),
        };
        Ok((Arc::new(models), receiver))
    }

    /// Returns a ticket for the request's model, and the indices of its fallbacks in order.
    pub async fn route(self: &Arc<Self>, request: &InferenceRequest) -> Result<(Ticket, Vec<usize>), ApiError> {
        let name = match self.entries.len() {
            1 => None,
            _ => request.requested_model.as_ref().map_err(ApiError::clone)?.as_deref(),
        };
        let named = self.resolve_name(name)?.filter(|_| self.on_demand);
        // It is held until the ticket is taken, so that no switch retires the model in between.
        let _guard = if named.is_none() { Some(self.switch_lock.read().await) } else { None };
        let index = named.unwrap_or_else(|| self.state().active);
        // A gateway in front would label the active model's response with the name that it asked for.
        if let Some(name) = name.filter(|name| request.via.len() > 1 && self.find(name).is_some_and(|own| own != index))
        {
            let active = &self.entries[index].model.name;
            let message =
                format!("`{}` is not active, and `on_demand` is false; `{active}` is active", create_excerpt(name));
            return Err(ApiError::new(404, "model_not_found", message).with_param("model"));
        }
        let mut chain = self.list_fallback_chain(index);
        // A request to a model that is known to be down may block for a full timeout.
        if chain.len() > 1 && self.readiness(chain[0]) == Some(false) && self.readiness(chain[1]) == Some(true) {
            chain.swap(0, 1);
        }
        Ok((self.acquire(chain.remove(0), false), chain))
    }

    /// The index of the model called `name`, or `None` for the active model.
    fn resolve_name(&self, name: Option<&str>) -> Result<Option<usize>, ApiError> {
        let Some(name) = name.map(str::trim).filter(|name| !name.is_empty()) else { return Ok(None) };
        let index = self.find(name);
        if index.is_none() && self.on_demand && self.entries.len() > 1 {
            return Err(ApiError::new(404, "model_not_found", self.reject_name(name).to_string()).with_param("model"));
        }
        Ok(index)
    }

    fn reject_name(&self, name: &str) -> SwitchError {
        let known = self.state().slots.iter().map(|slot| slot.name.clone()).collect();
        SwitchError::Unknown { name: create_excerpt(name.trim()), known }
    }

    /// The lease comes once the model is in memory. A switch retries a load that just failed, and has already
    /// downloaded the model.
    pub fn acquire(self: &Arc<Self>, index: usize, is_switch: bool) -> Ticket {
        let mut state = self.state();
        if state.is_closed {
            return Ticket::Ready(Err(create_stopped_error()));
        }
        let slot = &mut state.slots[index];
        (slot.is_retired, slot.last_used) = (false, Instant::now());
        if let Some(lease) = slot.lease(self, index) {
            return Ticket::Ready(Ok(lease));
        }
        let should_retry = is_switch || slot.is_pending;
        if let Some((_, reason)) =
            slot.failure.as_ref().filter(|(at, _)| at.elapsed() < LOAD_RETRY_DELAY && !should_retry)
        {
            return Ticket::Ready(Err(ApiError::unavailable(reason)));
        }
        let (waiter, ticket) = oneshot::channel();
        slot.waiters.retain(|waiter| !waiter.is_closed());
        slot.waiters.push(waiter);
        if !std::mem::replace(&mut slot.is_pending, true) {
            drop(state);
            if !is_switch && has_remote_files(&self.entries[index].model) {
                tokio::spawn(self.clone().download_and_enqueue(index));
            } else {
                self.enqueue(index);
            }
        }
        Ticket::Pending(ticket)
    }

    fn enqueue(&self, index: usize) {
        self.state().queue.push_back(index);
        self.wake_loader.notify_one();
    }

    /// Returns true once the default model has started, or false if the server stops first.
    pub async fn started(&self) -> bool {
        let mut started = self.started.subscribe();
        tokio::select! {
            biased;
            started = started.wait_for(|&started| started) => started.is_ok(),
            () = self.switches.closed() => false,
        }
    }

    /// Rejects pending and future lease requests. Existing leases stay valid.
    pub fn close(&self) {
        let mut state = self.state();
        state.is_closed = true;
        state.slots.iter_mut().for_each(|slot| slot.waiters.clear());
    }

    fn find(&self, name: &str) -> Option<usize> {
        let (name, state) = (normalize_model_name(name), self.state());
        let mut candidates = [Some(name.as_str()), name.strip_prefix(PROVIDER_PREFIX)].into_iter().flatten();
        candidates.find_map(|name| state.slots.iter().position(|slot| normalize_model_name(&slot.name) == name))
    }

    /// `first` and its transitive fallbacks, without duplicates.
    fn list_fallback_chain(&self, first: usize) -> Vec<usize> {
        let mut chain = vec![first];
        while let Some(fallback) = self.entries[chain[chain.len() - 1]].model.fallback.filter(|i| !chain.contains(i)) {
            chain.push(fallback);
        }
        chain
    }

    /// `None` for a model that has not been tried. One that failed to load stays down, or it would unload its fallback.
    fn readiness(&self, index: usize) -> Option<bool> {
        let (backend, has_failed) = {
            let slot = &self.state().slots[index];
            (slot.backend.clone(), slot.failure.is_some())
        };
        backend.map_or(has_failed.then_some(false), |backend| backend.readiness())
    }

    /// Dropping a lease takes this lock, so none may be dropped under it.
    fn state(&self) -> MutexGuard<'_, State> {
        lock_ignoring_poison(&self.state)
    }
}

impl Entry {
    fn new(model: &Model, server: &ServerOptions) -> Self {
        Self { model: Arc::new(model.clone()), policy: model.policy(server) }
    }
}

impl Slot {
    fn new(model: &Model, is_pending: bool) -> Self {
        Self {
            name: model.name.clone(),
            backend: None,
            leases: 0,
            waiters: Vec::new(),
            is_pending,
            is_draining: false,
            is_retired: false,
            last_used: Instant::now(),
            failure: None,
        }
    }

    fn lease(&mut self, models: &Arc<Models>, index: usize) -> Option<Lease> {
        let backend = self.backend.clone().filter(|_| !self.is_draining)?;
        self.leases += 1;
        Some(Lease { models: models.clone(), index, name: self.name.clone(), backend })
    }
}

impl Ticket {
    pub async fn lease(self) -> Grant {
        match self {
            Self::Ready(grant) => grant,
            Self::Pending(grant) => grant.await.unwrap_or_else(|_| Err(create_stopped_error())),
        }
    }
}

impl Lease {
    pub fn apply_policy(&self, request: &mut InferenceRequest) -> Result<(), ApiError> {
        let policy = &self.models.entries[self.index].policy;
        enforce_system_policy(policy.system, request, &self.backend)?;
        policy.apply(request)
    }

    pub fn metrics(&self) -> &Metrics {
        &self.models.metrics
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let slot = &mut self.models.state().slots[self.index];
        slot.leases -= 1;
        if slot.leases == 0 && (slot.is_draining || slot.is_retired) {
            self.models.wake_loader.notify_one();
        }
    }
}

fn create_stopped_error() -> ApiError {
    ApiError::unavailable("the server stopped before its model was loaded")
}
