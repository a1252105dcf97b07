//! The HTTP client layer: addresses, connection pool, SSE parsing and readiness probes.
//! Upstreams, the endpoint file's refresh and the public [`Client`] are built on this.

pub(crate) mod address;
mod client;
mod pool;
pub(crate) mod probe;
pub(crate) mod sse;
pub(crate) mod upstream_error;

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HOST, HeaderValue};
use hyper::{Method, Request};

use self::address::Address;
pub use self::client::{ChatStream, Client, ClientError};
use self::pool::Pool;
pub(crate) use self::pool::Reply;
use crate::ApiKey;

/// The size limit of a buffered response body.
pub(crate) const MAX_RESPONSE_BYTES: usize = 64 << 20;

/// Why there is no complete response. The message is a predicate, to follow the server's address.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[doc(hidden)]
pub enum TransportError {
    #[error("cannot be reached: {cause}")]
    Unreachable { cause: String },
    #[error("broke off: {cause}")]
    ConnectionReset { cause: String },
    #[error("broke off: the stream ended without [DONE]")]
    MissingDone,
    #[error("sent no data within the read timeout of {0:?}")]
    ReadTimeout(Duration),
    #[error("sent a reply of more than {limit} bytes")]
    BodyTooLarge { limit: usize },
    #[error("sent {cause}")]
    InvalidEvent { cause: String },
    #[error("sent what is not JSON: {cause}")]
    InvalidJson { cause: String },
    #[error("sent a reply that is not a JSON object")]
    ExpectedObject,
    #[error("sent one document where a stream was asked for")]
    ExpectedStream,
}

/// A server's address, API key and connection pool.
#[derive(Clone)]
#[doc(hidden)]
pub struct Remote {
    pub address: Address,
    key: Option<ApiKey>,
    host: HeaderValue,
    authorization: Option<HeaderValue>,
    pool: Arc<Pool>,
}

impl Remote {
    /// An empty key is none.
    pub fn new(address: Address, key: Option<ApiKey>) -> Result<Self, String> {
        let key = key.filter(|key| !key.secret().is_empty());
        let authorization = key.as_ref().map(create_authorization).transpose().map_err(|error| error.to_string())?;
        let host = HeaderValue::try_from(address.authority()).map_err(|error| error.to_string())?;
        let origin = address.origin().parse().map_err(|error| format!("`{address}` is not a URL: {error}"))?;
        Ok(Self { address, key, host, authorization, pool: Arc::new(Pool::new(origin)) })
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        self.address == other.address && self.authorization == other.authorization
    }

    pub async fn get(&self, route: &str, read_timeout: Duration) -> Result<Reply, TransportError> {
        self.pool.send(self.request(Method::GET, route, Bytes::new())?, read_timeout).await
    }

    /// `read_timeout` applies to the response headers, and then to each read of the body.
    pub async fn post(
        &self,
        route: &str,
        body: Bytes,
        headers: &[(&'static str, &str)],
        read_timeout: Duration,
    ) -> Result<Reply, TransportError> {
        let mut request = self.request(Method::POST, route, body)?;
        request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        for &(name, value) in headers {
            if let Ok(value) = HeaderValue::try_from(value) {
                request.headers_mut().insert(name, value);
            }
        }
        self.pool.send(request, read_timeout).await
    }

    fn request(&self, method: Method, route: &str, body: Bytes) -> Result<Request<Full<Bytes>>, TransportError> {
        let mut request =
            Request::builder().method(method).uri([self.address.prefix(), route].concat()).header(HOST, &self.host);
        if let Some(authorization) = &self.authorization {
            request = request.header(AUTHORIZATION, authorization);
        }
        request.body(Full::new(body)).map_err(|error| TransportError::Unreachable { cause: error.to_string() })
    }

    /// Some servers quote the key that they were sent.
    pub fn redact_key(&self, text: &str) -> String {
        self.key.as_ref().map_or_else(|| text.to_owned(), |key| key.hidden_in(text))
    }

    /// For the status 401 or 403.
    pub(crate) fn create_unauthorized_error(&self, status: u16) -> probe::NotReadyError {
        probe::NotReadyError::Unauthorized { status, has_key: self.key.is_some() }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the key must be ASCII with no spaces, as it travels in a header")]
pub(crate) struct InvalidKey;

pub(crate) fn create_authorization(key: &ApiKey) -> Result<HeaderValue, InvalidKey> {
    let value = HeaderValue::try_from(format!("Bearer {}", key.secret())).ok();
    let mut value = value.filter(|_| key.is_sendable()).ok_or(InvalidKey)?;
    value.set_sensitive(true);
    Ok(value)
}

/// The outer errors of hyper say only which step failed.
fn root_cause(mut error: &dyn Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}
