//! A response that is independent of the HTTP library.

use std::fmt;
use std::pin::Pin;

use futures_util::{Stream, StreamExt, stream};
use serde_json::Value;

use super::heartbeat::Heartbeat;
use crate::protocol::error::{ApiError, create_excerpt};
use crate::protocol::output::{Batch, Output};
use crate::protocol::{ApiFormat, Encoder};

/// What the server would send.
#[derive(Debug)]
#[non_exhaustive]
pub struct Response {
    /// The HTTP status.
    pub status: u16,
    /// The reply, or an error in the shape that the route's clients read.
    pub body: Body,
}

/// The body of a [`Response`]. A host must be able to send every kind, so there will be no third.
pub enum Body {
    /// One JSON document.
    Json(String),
    /// Server-sent events; each item has one or more complete events. Dropping the stream cancels generation.
    Events(Pin<Box<dyn Stream<Item = String> + Send>>),
}

impl fmt::Debug for Body {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Json(text) => formatter.debug_tuple("Json").field(text).finish(),
            Self::Events(_) => formatter.debug_tuple("Events").finish_non_exhaustive(),
        }
    }
}

impl Response {
    /// `application/json` or `text/event-stream`.
    pub fn content_type(&self) -> &'static str {
        match self.body {
            Body::Json(_) => "application/json",
            Body::Events(_) => "text/event-stream",
        }
    }

    /// Every header to send, the content type included.
    pub fn headers(&self) -> impl Iterator<Item = (&'static str, &'static str)> + use<> {
        let extra: &[_] = match (&self.body, self.status) {
            (Body::Events(_), _) => &[("cache-control", "no-cache"), ("x-accel-buffering", "no")],
            (_, 401) => &[("www-authenticate", "Bearer")],
            (_, 429 | 503) => &[("retry-after", "1")],
            _ => &[],
        };
        [("content-type", self.content_type())].into_iter().chain(extra.iter().copied())
    }

    #[doc(hidden)]
    pub fn from_api_error(error: ApiError) -> Self {
        Self { status: error.status, body: Body::Json(error.body().to_string()) }
    }

    pub(crate) fn json(document: &Value) -> Self {
        Self { status: 200, body: Body::Json(document.to_string()) }
    }

    pub(super) fn from_error(format: ApiFormat, error: &ApiError) -> Self {
        let (status, body) = format.encode_error(error);
        Self { status, ..Self::json(&body) }
    }

    /// Without `heartbeat`, a stream needs no runtime.
    pub(crate) fn from_output(
        output: Output,
        encoder: Encoder,
        heartbeat: Option<Heartbeat>,
    ) -> Result<Self, ApiError> {
        let body = match output {
            Output::Complete(payload) => Body::Json(encoder.encode_complete(payload)?),
            Output::Stream(batches) => Body::Events(Box::pin(encode_stream(batches, encoder, heartbeat))),
        };
        Ok(Self { status: 200, body })
    }
}

fn encode_stream(
    batches: impl Stream<Item = Batch> + Unpin,
    encoder: Encoder,
    heartbeat: Option<Heartbeat>,
) -> impl Stream<Item = String> {
    let events = stream::unfold(Some((batches, encoder, heartbeat)), |state| async {
        let (mut batches, mut encoder, mut heartbeat) = state?;
        loop {
            let next = match &mut heartbeat {
                Some(heartbeat) => heartbeat.run_until_due(batches.next()).await,
                None => Some(batches.next().await),
            };
            let (text, is_last) = match next {
                Some(Some(batch)) => encoder.encode_batch(batch),
                Some(None) => encoder.encode_batch(Batch::from_error(ApiError::invalid_output(
                    "closed the stream before the end of its response",
                ))),
                None => (encoder.encode_heartbeat(), false),
            };
            if is_last || !text.is_empty() {
                heartbeat.iter_mut().for_each(Heartbeat::reset);
                return Some((text, (!is_last).then_some((batches, encoder, heartbeat))));
            }
        }
    });
    events.fuse()
}

pub(crate) fn too_large(limit: usize) -> ApiError {
    ApiError::new(413, "body_too_large", format!("the request body is over the limit of {limit} bytes"))
}

pub(crate) fn no_such_route(path: &str, routes: impl Iterator<Item = &'static str>) -> ApiError {
    let routes = routes.collect::<Vec<_>>().join(", ");
    ApiError::new(404, "not_found", format!("there is no route `{}`; there are {routes}", create_excerpt(path)))
}
