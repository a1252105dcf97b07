//! One address of an upstream, and the cached state of the server there.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use metainfer_util::sync::lock_ignoring_poison;

use super::{Spec, UpstreamHealth};
use crate::ApiKey;
use crate::protocol::request_fields::ServerKind;
use crate::remote::Remote;
use crate::remote::address::Address;
use crate::remote::probe::{ModelList, NotReadyError};

const PROBE_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Target {
    pub remote: Remote,
    pub spec: Arc<Spec>,
    /// It has rejected a request for the number of its stop strings.
    pub has_stop_limit: AtomicBool,
    state: Mutex<TargetState>,
}

struct TargetState {
    health: UpstreamHealth,
    listing: Option<ModelList>,
    /// Distinguishes an unprobed server from one that is down.
    was_tried: bool,
}

impl Target {
    pub fn new(address: Address, key: Option<ApiKey>, spec: Arc<Spec>) -> Result<Self, String> {
        let health = UpstreamHealth::down(format!("the upstream {address} has not responded yet"));
        let remote = Remote::new(address, key.or_else(|| spec.model.key.clone()))?;
        let state = Mutex::new(TargetState { health, listing: None, was_tried: false });
        Ok(Self { remote, spec, has_stop_limit: AtomicBool::new(false), state })
    }

    /// Formats a message about this server.
    pub fn format_error(&self, predicate: impl std::fmt::Display) -> String {
        format!("the upstream {} {predicate}", self.remote.address)
    }

    pub fn health(&self) -> UpstreamHealth {
        self.state().health.clone()
    }

    pub fn readiness(&self) -> Option<bool> {
        let state = self.state();
        (state.was_tried || state.health.ready).then_some(state.health.ready)
    }

    pub async fn probe(&self) -> Result<(), String> {
        let probed = self.remote.probe(PROBE_TIMEOUT).await.map_err(|error| self.mark_down(error))?;
        let listing = &probed.listing;
        let name = match self.resolve_name(listing) {
            Ok(name) => name,
            Err(error) => {
                self.state().listing = Some(probed.listing);
                return Err(self.mark_down(error));
            }
        };
        let listed = name.as_deref().and_then(|name| listing.find_model(name));
        let max_model_len = listed.or(listing.get_first()).and_then(|listed| listed.max_model_len);
        let model = name.filter(|_| listed.is_some() || self.spec.model.upstream_model.is_some()).or(probed.model);
        let (gpu, tier) = (probed.gpu, probed.tier);
        let health = UpstreamHealth { ready: true, problem: None, model, gpu, tier, max_model_len };
        *self.state() = TargetState { health, listing: Some(probed.listing), was_tried: true };
        Ok(())
    }

    /// Whether it has listed its models, even if the configured one is not among them.
    pub fn has_listing(&self) -> bool {
        self.state().listing.is_some()
    }

    pub fn is_vllm(&self) -> bool {
        self.get_server_kind() == Some(ServerKind::Vllm)
    }

    /// The upstream's software, if it is a known one. Requests the listing unless that is cached.
    pub async fn find_server_kind(&self) -> Option<ServerKind> {
        if self.state().listing.is_none() {
            let listing = self.fetch_listing().await.ok()?;
            self.state().listing = Some(listing);
        }
        self.get_server_kind()
    }

    fn get_server_kind(&self) -> Option<ServerKind> {
        self.state().listing.as_ref()?.get_first()?.server_kind
    }

    pub fn mark_up(&self) {
        let health = &mut self.state().health;
        (health.ready, health.problem) = (true, None);
    }

    /// Returns the full error message.
    pub fn mark_down(&self, predicate: impl std::fmt::Display) -> String {
        let problem = self.format_error(predicate);
        let TargetState { health, was_tried, .. } = &mut *self.state();
        if health.ready {
            tracing::warn!("{problem}");
        }
        (health.ready, health.problem, *was_tried) = (false, Some(problem.clone()), true);
        problem
    }

    /// The `model` to send, or `None` to omit the field. `refresh` bypasses the cached listing.
    pub async fn get_model_name(&self, refresh: bool) -> Result<Option<String>, NotReadyError> {
        if self.spec.model.upstream_model.is_some() {
            return self.resolve_name(&ModelList::default());
        }
        if !refresh && let Some(Ok(name)) = self.state().listing.as_ref().map(|listing| self.resolve_name(listing)) {
            return Ok(name);
        }
        let listing = self.fetch_listing().await?;
        self.resolve_name(self.state().listing.insert(listing))
    }

    async fn fetch_listing(&self) -> Result<ModelList, NotReadyError> {
        self.remote.fetch_models(PROBE_TIMEOUT.min(self.spec.model.read_timeout)).await
    }

    fn resolve_name(&self, listing: &ModelList) -> Result<Option<String>, NotReadyError> {
        match self.spec.model.upstream_model.as_deref() {
            Some("") => Ok(None),
            Some(name) => Ok(Some(name.to_owned())),
            None => listing.resolve_name(&self.spec.model.name),
        }
    }

    fn state(&self) -> MutexGuard<'_, TargetState> {
        lock_ignoring_poison(&self.state)
    }
}
