//! The one task that loads and unloads models.
//!
//! Models are loaded in FIFO order, and all waiters of a model get their leases together.
//! A model being evicted grants no new lease while it drains. So two models that do not fit together alternate, and
//! neither starves.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::time::timeout;

use super::Models;
use crate::ServerError;
use crate::config::Runner;
use crate::gateway::backend::{Backend, StartError};
use crate::protocol::error::ApiError;

/// How long startup waits for the first probe of each upstream.
const STARTUP_PROBE_TIMEOUT: Duration = Duration::from_secs(2);

impl Models {
    /// Creates the permanent backend of each remote model, without waiting for readiness.
    pub async fn connect(self: &Arc<Self>) -> Result<(), ServerError> {
        for (index, entry) in self.entries.iter().enumerate().filter(|(_, entry)| entry.model.is_remote()) {
            let backend =
                self.factory.start(&entry.model).await.map_err(|error| error.into_server_error(&entry.model))?;
            self.finish_load(index, Ok(backend));
        }
        Ok(())
    }

    /// Starts the default model. A failure is fatal unless the model is remote or has a fallback.
    pub async fn start_default(self: &Arc<Self>) -> Result<(), ServerError> {
        let index = self.state().active;
        let model = &self.entries[index].model;
        if !model.is_remote() {
            match self.load(index).await {
                Err(error) if model.fallback.is_none() => return Err(error.into_server_error(model)),
                Err(error) => tracing::warn!("{}", self.format_load_error(index, &error)),
                Ok(()) => {}
            }
        }
        let backends =
            self.list_fallback_chain(index).into_iter().map(|index| (index, self.state().slots[index].backend.clone()));
        let probes = backends.map(async |(index, backend)| {
            if let Ok(Err(reason)) = timeout(STARTUP_PROBE_TIMEOUT, backend?.probe()).await {
                tracing::warn!("`{}` is not ready: {reason}", self.entries[index].model.name);
            }
            Some(())
        });
        join_all(probes).await;
        Ok(())
    }

    #[cfg(feature = "engine")]
    pub fn install(self: &Arc<Self>, engine: metainfer_engine::Engine) {
        self.state().slots[0].name = engine.info().name.clone();
        self.finish_load(0, Ok(Backend::built_in(engine)));
    }

    pub async fn run_loader(self: &Arc<Self>) -> Infallible {
        self.started.send_replace(true);
        loop {
            if let Some((index, backend)) = self.take_retired() {
                self.unload(index, &backend).await;
            } else if let Some(index) = self.pop_pending() {
                if let Err(error) = self.load(index).await {
                    tracing::warn!("{}", self.format_load_error(index, &error));
                }
            } else {
                self.wake_loader.notified().await;
            }
        }
    }

    /// Runs outside the loader's task, so that a download delays no other model's load.
    pub(super) async fn download_and_enqueue(self: Arc<Self>, index: usize) {
        match self.factory.download(&self.entries[index].model).await {
            Ok(()) => self.enqueue(index),
            Err(error) => {
                let message = self.format_load_error(index, &error);
                tracing::warn!("{message}");
                self.finish_load(index, Err(message));
            }
        }
    }

    /// Stops every backend except a caller-owned engine.
    pub async fn stop_all(&self) {
        let own =
            self.take_all().into_iter().filter(|&(index, _)| self.entries[index].model.runner != Runner::CallerOwned);
        let own: Vec<_> = own.map(|(_, backend)| backend).collect();
        join_all(own.iter().map(|backend| backend.stop())).await;
        self.factory.wait_for_children().await;
    }

    pub fn take_all(&self) -> Vec<(usize, Arc<Backend>)> {
        let mut state = self.state();
        state.slots.iter_mut().enumerate().filter_map(|(index, slot)| Some((index, slot.backend.take()?))).collect()
    }

    fn take_retired(&self) -> Option<(usize, Arc<Backend>)> {
        let mut state = self.state();
        let mut idle = state.slots.iter_mut().enumerate().filter(|(_, slot)| slot.is_retired && slot.leases == 0);
        idle.find_map(|(index, slot)| Some((index, slot.backend.take()?)))
    }

    /// Skips a model whose clients have all disconnected.
    fn pop_pending(&self) -> Option<usize> {
        let mut state = self.state();
        loop {
            let index = state.queue.pop_front()?;
            let slot = &mut state.slots[index];
            slot.is_pending = slot.backend.is_none() && slot.waiters.iter().any(|waiter| !waiter.is_closed());
            if slot.is_pending {
                return Some(index);
            }
        }
    }

    /// On failure, reloads the evicted active model before notifying the waiters.
    async fn load(self: &Arc<Self>, index: usize) -> Result<(), StartError> {
        let mut unloaded = Vec::new();
        let started = async {
            self.evict_until_fits(index, &mut unloaded).await?;
            self.finish_load(index, Ok(self.factory.start(&self.entries[index].model).await?));
            Ok(())
        };
        let Err(error) = started.await else { return Ok(()) };
        let active = self.state().active;
        if unloaded.contains(&active) {
            self.state().slots[active].is_pending = true;
            let restored = self.factory.start(&self.entries[active].model).await;
            let restored = restored.map_err(|error| self.format_load_error(active, &error));
            let restored = restored.inspect_err(|reason| tracing::error!("cannot reload the active model: {reason}"));
            self.finish_load(active, restored);
        }
        self.finish_load(index, Err(self.format_load_error(index, &error)));
        Err(error)
    }

    /// Evicts models in LRU order, and the active model last.
    async fn evict_until_fits(self: &Arc<Self>, index: usize, unloaded: &mut Vec<usize>) -> Result<(), StartError> {
        let model = &self.entries[index].model;
        while let Some(other) = self.select_victim() {
            if self.factory.can_fit(model).await? && !self.entries[other].model.exclusive {
                break;
            }
            let Ok(backend) = timeout(self.drain_timeout, self.drain(other)).await else {
                self.grant_leases(other);
                let loaded_model = self.entries[other].model.name.clone();
                return Err(StartError::DrainTimeout { loaded_model, timeout: self.drain_timeout });
            };
            if let Some(backend) = backend {
                self.unload(other, &backend).await;
            }
            unloaded.push(other);
        }
        Ok(())
    }

    fn select_victim(&self) -> Option<usize> {
        let state = self.state();
        let in_memory = (0..self.entries.len())
            .filter(|&index| state.slots[index].backend.is_some() && !self.entries[index].model.is_remote());
        in_memory.min_by_key(|&index| (index == state.active, state.slots[index].last_used))
    }

    async fn drain(&self, index: usize) -> Option<Arc<Backend>> {
        loop {
            {
                let slot = &mut self.state().slots[index];
                slot.is_draining = slot.leases > 0;
                if !slot.is_draining {
                    return slot.backend.take();
                }
            }
            self.wake_loader.notified().await;
        }
    }

    async fn unload(&self, index: usize, backend: &Backend) {
        backend.stop().await;
        tracing::info!("unloaded `{}`", self.entries[index].model.name);
    }

    /// Records the result of a load and notifies its waiters.
    fn finish_load(self: &Arc<Self>, index: usize, result: Result<Backend, String>) {
        let mut state = self.state();
        let slot = &mut state.slots[index];
        slot.is_pending = false;
        if !self.entries[index].model.is_remote() {
            self.metrics.record_load(&slot.name, result.is_ok());
        }
        match result {
            Ok(backend) => {
                (slot.backend, slot.failure) = (Some(Arc::new(backend)), None);
                drop(state);
                self.grant_leases(index);
            }
            Err(reason) => {
                for waiter in slot.waiters.drain(..) {
                    let _ = waiter.send(Err(ApiError::unavailable(&reason)));
                }
                slot.failure = Some((Instant::now(), reason));
            }
        }
    }

    fn grant_leases(self: &Arc<Self>, index: usize) {
        let grants: Vec<_> = {
            let slot = &mut self.state().slots[index];
            slot.is_draining = false;
            let waiters = std::mem::take(&mut slot.waiters);
            waiters.into_iter().filter_map(|waiter| Some((waiter, slot.lease(self, index)?))).collect()
        };
        for (waiter, lease) in grants {
            let _ = waiter.send(Ok(lease));
        }
    }

    pub(super) fn format_load_error(&self, index: usize, error: &StartError) -> String {
        format!("the model `{}` did not start: {error}", self.entries[index].model.name)
    }
}
