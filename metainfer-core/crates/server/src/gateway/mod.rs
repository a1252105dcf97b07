//! The models behind the server: loading, switching, routing with fallback, policy enforcement and metrics.

pub(crate) mod backend;
mod meter;
pub(crate) mod metrics;
pub(crate) mod models;
mod turn_markers;

use std::sync::Arc;
use std::time::Instant;

use self::backend::Backend;
use self::meter::Meter;
use self::models::{Models, Ticket};
use crate::preparation_pool::PreparationPool;
use crate::protocol::error::ApiError;
use crate::protocol::output::{BackendError, Output};
use crate::protocol::request::InferenceRequest;

/// Runs `request` on its model, or on that model's fallbacks in order.
pub(crate) async fn dispatch_request(
    models: &Arc<Models>,
    pool: &PreparationPool,
    request: InferenceRequest,
    arrival_time: Instant,
) -> Result<Output, ApiError> {
    let (mut ticket, fallbacks) = models.route(&request).await?;
    for fallback in fallbacks {
        // Each model applies its own policy, so each starts from the original request.
        match try_model(ticket, pool, request.clone(), arrival_time).await {
            Err(BackendError::Failed(error)) => {
                tracing::warn!("request {} goes to a fallback model: {}", request.id, error.message)
            }
            result => return result.map_err(BackendError::into_api_error),
        }
        models.metrics.record_failover();
        ticket = models.acquire(fallback, false);
    }
    try_model(ticket, pool, request, arrival_time).await.map_err(BackendError::into_api_error)
}

/// An error releases the lease, since a fallback model may need this model's memory.
async fn try_model(
    ticket: Ticket,
    pool: &PreparationPool,
    mut request: InferenceRequest,
    arrival_time: Instant,
) -> Result<Output, BackendError> {
    let meter = Meter::new(ticket.lease().await.map_err(BackendError::Failed)?, arrival_time);
    request.model = meter.lease.name.clone();
    let result = match meter.lease.apply_policy(&mut request) {
        Ok(()) => generate_within_context(&meter.lease.backend, pool, request).await,
        Err(error) => Err(BackendError::Rejected(error)),
    };
    meter.observe_result(result)
}

async fn generate_within_context(
    backend: &Backend,
    pool: &PreparationPool,
    request: InferenceRequest,
) -> Result<Output, BackendError> {
    let request = Arc::new(request);
    let result = backend.generate(&request, pool).await;
    if let Err(BackendError::Rejected(error)) = &result
        && let Some(retry) = request.create_retry(error)
    {
        return backend.generate(&Arc::new(retry), pool).await;
    }
    result
}
