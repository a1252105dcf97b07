//! Reads request bodies, with per-request size and time limits and a shared memory budget.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use futures_util::StreamExt;

use crate::ServerOptions;
use crate::http::response::too_large;
use crate::protocol::error::ApiError;
use crate::protocol::json_size::ValueCounter;

/// Bytes per request that are exempt from the budget, so that large requests cannot starve small ones.
const EXEMPT_BYTES: usize = 64 << 10;
/// The raw, parsed and forwarded copies of a body.
const COPIES: usize = 3;
/// Estimated size of a parsed value or key, including its container's unused capacity and its typed form.
const VALUE_BYTES: usize = 224;

pub(crate) struct BodyReader {
    limit: usize,
    timeout: Duration,
    budget: usize,
    used: Arc<AtomicUsize>,
}

/// A part of the memory budget, released on drop.
pub(crate) struct Reservation {
    bytes: usize,
    used: Arc<AtomicUsize>,
}

impl BodyReader {
    pub fn new(options: &ServerOptions) -> Self {
        let limit = options.max_body_bytes;
        // A body of the maximum size must fit in the budget.
        let budget = options.max_buffered_bytes.max(limit.saturating_mul(COPIES + 1));
        Self { limit, timeout: options.body_timeout, budget, used: Arc::default() }
    }

    /// The reservation tracks received bytes, not `Content-Length`, so a slow sender holds little.
    /// In the end it covers the body's parsed form too.
    pub async fn read(&self, body: Body) -> Result<(Vec<u8>, Reservation), ApiError> {
        if body.size_hint().lower() > self.limit as u64 {
            return Err(too_large(self.limit));
        }
        let read = async {
            let mut reservation = Reservation { bytes: 0, used: self.used.clone() };
            let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::new());
            let mut values = ValueCounter::default();
            while let Some(chunk) = chunks.next().await {
                let chunk = chunk.map_err(|cause| {
                    ApiError::new(400, "invalid_body", format!("the request body broke off: {cause}"))
                })?;
                if bytes.len() + chunk.len() > self.limit {
                    return Err(too_large(self.limit));
                }
                self.grow(&mut reservation, bytes.len() + chunk.len())?;
                values.read(&chunk);
                bytes.extend_from_slice(&chunk);
            }
            let parsed = self.estimate_parsed_bytes(bytes.len(), values.count)?;
            self.grow(&mut reservation, parsed)?;
            Ok((bytes, reservation))
        };
        tokio::time::timeout(self.timeout, read).await.map_err(|_| {
            ApiError::new(408, "body_timeout", format!("the request body did not arrive within {:?}", self.timeout))
        })?
    }

    /// Applies the limits of a single body to one that another transport has read.
    #[cfg(feature = "engine")]
    pub fn check_body(&self, bytes: &[u8]) -> Result<(), ApiError> {
        if bytes.len() > self.limit {
            return Err(too_large(self.limit));
        }
        self.estimate_parsed_bytes(bytes.len(), ValueCounter::count_text(bytes)).map(drop)
    }

    fn estimate_parsed_bytes(&self, length: usize, value_count: usize) -> Result<usize, ApiError> {
        let parsed = length.saturating_mul(COPIES).saturating_add(value_count.saturating_mul(VALUE_BYTES));
        if parsed > self.budget {
            let budget = self.budget >> 20;
            let message = format!("the request body has {value_count} JSON values, too many to parse in {budget} MiB");
            return Err(ApiError::new(413, "body_too_large", message));
        }
        Ok(parsed)
    }

    /// Fails instead of waiting, since two partially read bodies could deadlock.
    fn grow(&self, reservation: &mut Reservation, size: usize) -> Result<(), ApiError> {
        let additional = size.saturating_sub(EXEMPT_BYTES).saturating_sub(reservation.bytes);
        if additional > 0 {
            reservation.bytes += additional;
            if self.used.fetch_add(additional, Relaxed) + additional > self.budget {
                let reason = format!("other requests' bodies fill the server's {} MiB; try again", self.budget >> 20);
                return Err(ApiError::new(503, "overloaded", reason));
            }
        }
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.used.fetch_sub(self.bytes, Relaxed);
    }
}
