//! Health and model list responses. Never blocks on a model load.

use std::sync::Arc;

use serde_json::{Value, json};

use super::Models;
use crate::SystemPolicy;
use crate::gateway::backend;
use crate::gateway::backend::{Backend, hardware};
use crate::protocol::error::ApiError;
use crate::protocol::unix_seconds;
use crate::upstream::UpstreamHealth;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Status {
    Ok,
    Loading,
    Unavailable,
}

/// A snapshot of one model's state.
pub(crate) struct ModelView {
    pub name: String,
    pub backend: Option<Arc<Backend>>,
    pub health: UpstreamHealth,
    /// Requests in flight.
    pub running: usize,
    /// Requests that wait for it to be loaded.
    pub waiting: usize,
    status: Status,
    label: &'static str,
    path: Option<String>,
    system_policy: SystemPolicy,
}

impl ModelView {
    pub fn of(name: String, backend: Arc<Backend>) -> Self {
        let health = backend.health();
        let status = if health.ready { Status::Ok } else { Status::Unavailable };
        let (label, path) = (backend.label, health.model.clone());
        let system_policy = SystemPolicy::Keep;
        Self { name, backend: Some(backend), health, running: 0, waiting: 0, status, label, path, system_policy }
    }

    /// Its entry in a list of models. `max_model_len` is where vLLM's clients look for the context size.
    pub fn entry(&self) -> Value {
        let mut entry = json!({"id": self.name, "object": "model", "created": self.loaded_at().unwrap_or(0), "owned_by": "metainfer"});
        if let Some(length) = self.health.max_model_len {
            entry["max_model_len"] = length.into();
        }
        entry
    }

    /// The health of a server that has only this model.
    pub fn health(&self, server_id: &str) -> Value {
        self.build_health(self.status, self, server_id)
    }

    /// `serving` is the model that handles requests: this one or a fallback.
    fn build_health(&self, status: Status, serving: &Self, server_id: &str) -> Value {
        let model =
            json!({"name": self.name, "path": self.path, "loaded_at": self.loaded_at(), "ready": self.health.ready});
        let mut report = json!({
            "status": match status {
                Status::Ok => "ok",
                Status::Loading => "loading",
                Status::Unavailable => "unavailable",
            },
            "ready": status == Status::Ok,
            "server_id": server_id,
            "gpu": serving.health.gpu,
            "tier": serving.health.tier,
            "model": (!self.name.is_empty()).then_some(model),
            "system_policy": serving.system_policy,
        });
        let notice = self.backend.as_ref().and_then(|backend| backend.notice.as_ref());
        let problem = self.health.problem.as_ref().filter(|_| self.status == Status::Unavailable);
        let fallback = (serving.name != self.name).then_some(&serving.name);
        for (key, text) in [("problem", problem), ("notice", notice), ("spare", fallback)] {
            if let Some(text) = text {
                report[key] = text.as_str().into();
            }
        }
        report
    }

    fn loaded_at(&self) -> Option<u64> {
        self.backend.as_ref().map(|backend| unix_seconds(backend.loaded_at))
    }
}

impl Models {
    /// `status` reports whether a request without `model` would be served without waiting for a running load.
    pub fn health(&self) -> Value {
        let (active, is_loading) = {
            let state = self.state();
            (state.active, state.switching_to.is_some_and(|index| state.slots[index].backend.is_none()))
        };
        let views: Vec<_> = self.list_fallback_chain(active).into_iter().map(|index| self.build_view(index)).collect();
        let serving = views.iter().find(|view| view.status != Status::Unavailable).unwrap_or(&views[0]);
        views[0].build_health(if is_loading { Status::Loading } else { serving.status }, serving, &self.server_id)
    }

    pub fn active_model(&self) -> Value {
        let (health, since) = (self.health(), unix_seconds(self.state().active_since));
        json!({"name": health["model"]["name"], "since": since, "ready": health["ready"], "gpu": health["gpu"]})
    }

    pub fn current_model(&self) -> Value {
        let view = self.get_active_view();
        json!({"model": Some(view.name).filter(|name| !name.is_empty()), "backend": view.label})
    }

    /// Resolves `name` as a request does.
    pub fn get_view(&self, name: &str) -> Result<ModelView, ApiError> {
        Ok(self.resolve_name(Some(name))?.map_or_else(|| self.get_active_view(), |index| self.build_view(index)))
    }

    pub fn get_active_view(&self) -> ModelView {
        let active = self.state().active;
        self.build_view(active)
    }

    /// The active model comes first, since clients that want one model take the first.
    pub fn views(&self) -> Vec<ModelView> {
        let active = self.state().active;
        let others = (0..self.entries.len()).filter(|&index| index != active);
        [active].into_iter().chain(others).map(|index| self.build_view(index)).collect()
    }

    fn build_view(&self, index: usize) -> ModelView {
        let (model, system_policy) = (&self.entries[index].model, self.entries[index].policy.system);
        let (name, backend, running, waiting, is_pending, problem) = {
            let slot = &self.state().slots[index];
            let waiting = slot.waiters.iter().filter(|waiter| !waiter.is_closed()).count();
            let problem = slot.failure.as_ref().map(|(_, reason)| reason.clone());
            (slot.name.clone(), slot.backend.clone(), slot.leases, waiting, slot.is_pending, problem)
        };
        if let Some(backend) = backend {
            return ModelView { running, waiting, system_policy, ..ModelView::of(name, backend) };
        }
        let status = match (is_pending, &problem) {
            _ if self.state().is_closed => Status::Unavailable,
            (true, _) => Status::Loading,
            (false, Some(_)) => Status::Unavailable,
            // The next request loads it.
            (false, None) => Status::Ok,
        };
        let health = hardware::fill_missing_fields(UpstreamHealth { problem, ..UpstreamHealth::default() }, None);
        let (label, path) = (backend::get_label(&model.runner), model.path.clone());
        ModelView { name, backend: None, health, running, waiting, status, label, path, system_policy }
    }
}
