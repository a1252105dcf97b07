//! Probes a server's readiness and model list.

use std::time::Duration;

use serde_json::Value;
use tokio::time::timeout;

use super::{Remote, TransportError};
use crate::protocol::error::create_excerpt;
use crate::protocol::normalize_model_name;
use crate::protocol::paths::{HEALTH, MODELS};
use crate::protocol::request_fields::ServerKind;

const MAX_BODY_BYTES: usize = 4 << 20;
const MAX_NAMES_IN_ERROR: usize = 50;

/// Why a server cannot take requests. The message is a predicate, to follow the server's address.
#[derive(Clone, Debug, thiserror::Error)]
pub enum NotReadyError {
    #[error(transparent)]
    Transport(#[from] TransportError),
    #[error("refuses {} set for it (HTTP {status})", if *has_key { "the key that was" } else { "access, and no key was" })]
    Unauthorized { status: u16, has_key: bool },
    #[error("is not ready: {HEALTH} says {status:?}")]
    Unhealthy { status: String },
    #[error("is not ready: {path} responds with HTTP {status}")]
    ErrorStatus { path: &'static str, status: u16 },
    #[error("has neither {HEALTH} with `ready` nor {MODELS} with a model")]
    UnknownApi,
    #[error("serves several models, and none is named `{name}`; set `upstream_model` to one of: {listed}")]
    UnknownModel { name: String, listed: String },
}

/// The entries of `/v1/models`. There are none if the server lacks the route.
#[derive(Clone, Debug, Default)]
pub struct ModelList(Vec<ListedModel>);

#[derive(Clone, Debug)]
pub struct ListedModel {
    pub id: String,
    pub max_model_len: Option<u64>,
    /// It is another MetaInfer's, which has an active model of its own.
    pub is_metainfer: bool,
    pub server_kind: Option<ServerKind>,
}

impl ModelList {
    fn read(document: &Value) -> Self {
        let entries = document["data"].as_array().into_iter().flatten().filter_map(|entry| {
            Some(ListedModel {
                id: entry["id"].as_str()?.to_owned(),
                max_model_len: entry["max_model_len"].as_u64().or(entry["meta"]["n_ctx"].as_u64()),
                is_metainfer: entry["owned_by"] == "metainfer",
                server_kind: entry["owned_by"].as_str().and_then(ServerKind::from_owner),
            })
        });
        Self(entries.collect())
    }

    pub fn get_first(&self) -> Option<&ListedModel> {
        self.0.first()
    }

    /// An exact match takes precedence over a case-insensitive one.
    pub fn find_model(&self, name: &str) -> Option<&ListedModel> {
        let exact = self.0.iter().find(|model| model.id == name);
        exact.or_else(|| self.0.iter().find(|model| normalize_model_name(&model.id) == normalize_model_name(name)))
    }

    /// The `model` to send for the configured model `name`, or `None` to omit the field.
    pub fn resolve_name(&self, name: &str) -> Result<Option<String>, NotReadyError> {
        match (self.find_model(name), &self.0[..]) {
            (Some(model), _) => Ok(Some(model.id.clone())),
            (None, []) => Ok(Some(name.to_owned())),
            // MetaInfer needs no name, so a restart with another model cannot make this one stale.
            (None, [only]) => Ok((!only.is_metainfer).then(|| only.id.clone())),
            (None, models) => {
                let names: Vec<_> =
                    models.iter().take(MAX_NAMES_IN_ERROR).map(|model| create_excerpt(&model.id)).collect();
                Err(NotReadyError::UnknownModel { name: name.to_owned(), listed: names.join(", ") })
            }
        }
    }
}

/// The metadata that a ready server reports.
#[derive(Clone, Debug, Default)]
pub struct ProbeResult {
    pub model: Option<String>,
    pub gpu: Value,
    pub tier: Value,
    pub listing: ModelList,
}

impl Remote {
    pub async fn probe(&self, read_timeout: Duration) -> Result<ProbeResult, NotReadyError> {
        let request = async {
            let health = self.get_json(HEALTH, read_timeout).await?;
            let reports_ready = health["ready"].as_bool();
            let status = health["status"].as_str();
            if reports_ready == Some(false)
                || reports_ready.is_none() && matches!(status, Some("loading" | "unavailable"))
            {
                let status = self.redact_key(status.unwrap_or("not ready"));
                return Err(NotReadyError::Unhealthy { status: status.chars().take(80).collect() });
            }
            // Also requested from a ready server, since the health route is unauthenticated and does not validate the key.
            let listing = match self.fetch_models(read_timeout).await {
                Err(NotReadyError::ErrorStatus { .. }) if reports_ready.is_some() => ModelList::default(),
                listing => listing?,
            };
            let first = listing.get_first().map(|model| model.id.as_str());
            if reports_ready.is_none() && first.is_none() {
                return Err(NotReadyError::UnknownApi);
            }
            let named = [&health["model"]["name"], &health["model"], &health["active_model"]];
            let model = named.into_iter().find_map(Value::as_str).or(first).map(str::to_owned);
            Ok(ProbeResult { model, gpu: health["gpu"].clone(), tier: health["tier"].clone(), listing })
        };
        timeout(read_timeout, request).await.or(Err(TransportError::ReadTimeout(read_timeout)))?
    }

    pub async fn fetch_models(&self, read_timeout: Duration) -> Result<ModelList, NotReadyError> {
        Ok(ModelList::read(&self.get_json(MODELS, read_timeout).await?))
    }

    /// Null where the route is missing, or is not JSON, as when a web page is served at every path.
    async fn get_json(&self, route: &'static str, read_timeout: Duration) -> Result<Value, NotReadyError> {
        let reply = self.get(route, read_timeout).await?;
        let status = reply.status;
        let body = reply.whole(MAX_BODY_BYTES).await?;
        match status {
            200 => Ok(serde_json::from_slice(&body).unwrap_or_default()),
            401 | 403 => Err(self.create_unauthorized_error(status)),
            429 | 500 | 502.. => Err(NotReadyError::ErrorStatus { path: route, status }),
            _ => Ok(Value::Null),
        }
    }
}
