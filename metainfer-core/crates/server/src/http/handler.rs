//! Handles an inference route: reads and parses the body, dispatches the request, and encodes the output.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::Request;
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, HeaderValue};

use super::bodies::BodyReader;
use super::heartbeat::Heartbeat;
use super::response::Response;
use crate::gateway::dispatch_request;
use crate::gateway::models::Models;
use crate::options::ServerOptions;
use crate::preparation_pool::PreparationPool;
use crate::protocol::error::{ApiError, create_excerpt};
use crate::protocol::request::{InferenceRequest, VIA};
use crate::protocol::{ApiFormat, Encoder};

/// A body up to this size is parsed in less time than it takes to hand it to another thread.
const MAX_INLINE_BODY_BYTES: usize = 32 << 10;
const MAX_HOPS: usize = 16;

pub(super) struct Handler {
    pub models: Arc<Models>,
    pub bodies: BodyReader,
    preparation_pool: PreparationPool,
    heartbeat_period: Duration,
}

impl Handler {
    pub fn new(models: Arc<Models>, options: &ServerOptions) -> Self {
        // Clamped so that adding it to an `Instant` cannot overflow.
        let heartbeat_period = options.heartbeat.min(Duration::from_secs(1 << 24));
        Self {
            models,
            bodies: BodyReader::new(options),
            preparation_pool: PreparationPool::default(),
            heartbeat_period,
        }
    }

    pub async fn handle_request(
        self: Arc<Self>,
        format: ApiFormat,
        id: String,
        request: Request,
    ) -> Result<Response, ApiError> {
        let arrival_time = Instant::now();
        let (head, body) = request.into_parts();
        let (bytes, reservation) = self.bodies.read(body).await?;
        let via = self.read_via(&head.headers)?;
        let (mut request, encoder) = self.parse_request(format, id, head.headers, bytes).await?;
        request.via = via;

        let mut heartbeat = request.body.is_streamed().then(|| Heartbeat::new(self.heartbeat_period));
        let pending_output = async move {
            let _reservation = reservation;
            dispatch_request(&self.models, &self.preparation_pool, request, arrival_time).await
        };
        let output = match &mut heartbeat {
            Some(heartbeat) => heartbeat.open_stream_when_due(pending_output).await?,
            None => pending_output.await?,
        };
        Response::from_output(output, encoder, heartbeat)
    }

    fn read_via(&self, headers: &HeaderMap) -> Result<Vec<String>, ApiError> {
        let earlier = headers.get(VIA).and_then(|ids| ids.to_str().ok()).unwrap_or_default().split_whitespace();
        if earlier.clone().any(|id| id == self.models.server_id) {
            return Err(ApiError::new(508, "loop_detected", "this gateway is its own upstream"));
        }
        Ok(earlier.take(MAX_HOPS).chain([self.models.server_id.as_str()]).map(str::to_owned).collect())
    }

    async fn parse_request(
        &self,
        format: ApiFormat,
        id: String,
        headers: HeaderMap,
        bytes: Vec<u8>,
    ) -> Result<(InferenceRequest, Encoder), ApiError> {
        let size = bytes.len();
        let parse = move || {
            format.parse_request(&bytes, id.clone()).map_err(|error| add_content_type_hint(error, &headers, &bytes))
        };
        if size <= MAX_INLINE_BODY_BYTES { parse() } else { self.preparation_pool.spawn(size, parse).await? }
    }
}

/// JSON is accepted under any content type, since `curl -d` labels it a form. An actual form gets this hint.
fn add_content_type_hint(mut error: ApiError, headers: &HeaderMap, body: &[u8]) -> ApiError {
    if error.code == "invalid_json"
        && !body.trim_ascii_start().starts_with(b"{")
        && let Some(Ok(content_type)) = headers.get(CONTENT_TYPE).map(HeaderValue::to_str)
        && !content_type.to_ascii_lowercase().contains("json")
    {
        error.message +=
            &format!(" (it was sent as `{}`; this route takes application/json)", create_excerpt(content_type));
    }
    error
}
