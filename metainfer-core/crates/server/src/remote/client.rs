//! A small client for a server on another machine.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use serde_json::{Map, Value, json};

use super::address::{Address, AddressError};
use super::sse::{EventReader, StreamEnd};
use super::upstream_error::UpstreamError;
use super::{MAX_RESPONSE_BYTES, Remote, Reply, TransportError};
use crate::ApiKey;
use crate::protocol::Switched;
use crate::protocol::paths::{CHAT, HEALTH, SWITCH};

const HEALTH_TIMEOUT: Duration = Duration::from_secs(10);

/// A JSON client for a remote server's health, switch and chat routes.
///
/// Clones share their connections. It needs a tokio runtime with I/O and time enabled. Dropping a call or a stream
/// closes its connection, which cancels generation.
///
/// ```no_run
/// # mod metainfer_core { pub(crate) use metainfer_server as server; }
/// use futures_util::StreamExt;
/// use metainfer_core::server::Client;
/// use serde_json::json;
///
/// # async fn ask() -> Result<(), Box<dyn std::error::Error>> {
/// let client = Client::new("http://127.0.0.1:8000", None)?;
/// client.switch("mother").await?;
/// let mut chunks = client.stream(json!({"messages": [{"role": "user", "content": "Hello"}]})).await?;
/// while let Some(chunk) = chunks.next().await {
///     print!("{}", chunk?["choices"][0]["delta"]["content"].as_str().unwrap_or_default());
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Client {
    remote: Remote,
    timeout: Duration,
}

/// The error of a [`Client`] request.
#[derive(Clone, Debug, thiserror::Error)]
pub enum ClientError {
    /// The address, the key or the request cannot be sent.
    #[error("{0}")]
    Invalid(String),
    /// A connection failure, read timeout, connection reset or invalid JSON response.
    #[error("{0}")]
    Connection(String),
    /// The server returned an error.
    #[error("{message}")]
    #[non_exhaustive]
    Refused {
        /// The HTTP status. An error in the middle of a stream has none.
        status: Option<u16>,
        /// The error's `code`, such as `context_length_exceeded`.
        code: Option<String>,
        /// The server's error message.
        message: String,
    },
}

impl Client {
    #[doc(hidden)]
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

    /// `url` is read as an [`Address`], so it may end in `/v1`. Nothing is sent yet.
    pub fn new(url: &str, key: Option<ApiKey>) -> Result<Self, ClientError> {
        let address: Address = url.parse().map_err(|error: AddressError| ClientError::Invalid(error.to_string()))?;
        Ok(Self::of(Remote::new(address, key).map_err(ClientError::Invalid)?))
    }

    pub(crate) fn of(remote: Remote) -> Self {
        Self { remote, timeout: Self::DEFAULT_TIMEOUT }
    }

    /// Sets the read timeout: ten minutes by default, and at most ten seconds for health.
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    #[doc(hidden)]
    pub fn address(&self) -> &Address {
        &self.remote.address
    }

    /// The document of `/v1/health`. A server that is not ready is no error: look at `ready`.
    pub async fn health(&self) -> Result<Value, ClientError> {
        let reply = self.remote.get(HEALTH, self.timeout.min(HEALTH_TIMEOUT)).await;
        self.read_json(self.check_status(reply).await?).await
    }

    /// Makes `name` the active model, and returns once it serves.
    pub async fn switch(&self, name: &str) -> Result<Switched, ClientError> {
        let reply = self.read_json(self.post(SWITCH, &json!({"name": name})).await?).await?;
        let text = |field: &str| reply[field].as_str().unwrap_or_default().to_owned();
        Ok(Switched { message: text("message"), model: text("model"), noop: reply["noop"] == true })
    }

    /// Returns the complete chat completion, regardless of the body's `stream`.
    pub async fn chat(&self, request: Value) -> Result<Value, ClientError> {
        let mut request = into_object(request)?;
        request.retain(|name, _| !matches!(name.as_str(), "stream" | "stream_options"));
        self.read_json(self.post(CHAT, &request.into()).await?).await
    }

    /// Streams the chat completion.
    pub async fn stream(&self, request: Value) -> Result<ChatStream, ClientError> {
        let mut request = into_object(request)?;
        request.insert("stream".to_owned(), true.into());
        let chunks = EventReader::new(self.post(CHAT, &request.into()).await?);
        let batches = stream::unfold(Some((self.clone(), chunks)), |state| async {
            let (client, chunks) = state?;
            let (batch, rest) = client.next_batch(chunks).await;
            Some((stream::iter(batch), rest.map(|chunks| (client, chunks))))
        });
        Ok(ChatStream(Box::pin(batches.flatten().fuse())))
    }

    async fn next_batch(&self, mut chunks: EventReader) -> (Vec<Result<Value, ClientError>>, Option<EventReader>) {
        let mut batch = Vec::new();
        let end = chunks.read_events(|data| batch.push(self.parse(data.as_bytes()))).await;
        if let Some(invalid) = batch.iter().position(Result::is_err) {
            batch.truncate(invalid + 1);
            return (batch, None);
        }
        match end {
            None => return (batch, Some(chunks)),
            Some(StreamEnd::Done) => chunks.finish(),
            Some(StreamEnd::Error(error)) => batch.push(Err(self.server_error(None, error))),
            Some(StreamEnd::Transport(cause)) => batch.push(Err(self.connection_error(cause))),
        }
        (batch, None)
    }

    async fn post(&self, route: &str, body: &Value) -> Result<Reply, ClientError> {
        let body = metainfer_util::exact_number::unmark(body.to_string());
        self.check_status(self.remote.post(route, body.into(), &[], self.timeout).await).await
    }

    async fn check_status(&self, reply: Result<Reply, TransportError>) -> Result<Reply, ClientError> {
        let reply = reply.map_err(|cause| self.connection_error(cause))?;
        match reply.status {
            200..300 => Ok(reply),
            status => Err(self.server_error(Some(status), UpstreamError::from_reply(reply).await)),
        }
    }

    async fn read_json(&self, reply: Reply) -> Result<Value, ClientError> {
        self.parse(&reply.whole(MAX_RESPONSE_BYTES).await.map_err(|cause| self.connection_error(cause))?)
    }

    fn parse(&self, text: &[u8]) -> Result<Value, ClientError> {
        serde_json::from_slice(text)
            .map_err(|error| self.connection_error(TransportError::InvalidJson { cause: error.to_string() }))
    }

    fn connection_error(&self, cause: TransportError) -> ClientError {
        ClientError::Connection(format!("{} {cause}", self.remote.address))
    }

    fn server_error(&self, status: Option<u16>, error: UpstreamError) -> ClientError {
        let message = match status {
            Some(status) if error.message.is_empty() => format!("{} responds with HTTP {status}", self.remote.address),
            _ => self.remote.redact_key(&error.message),
        };
        ClientError::Refused { status, code: error.code, message }
    }
}

fn into_object(request: Value) -> Result<Map<String, Value>, ClientError> {
    match request {
        Value::Object(fields) => Ok(fields),
        _ => Err(ClientError::Invalid("a chat request must be a JSON object with `messages`".to_owned())),
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Client").field("address", &self.remote.address).finish_non_exhaustive()
    }
}

/// The `chat.completion.chunk` documents of a response. One that is cut short ends with an error, never quietly.
pub struct ChatStream(Pin<Box<dyn Stream<Item = Result<Value, ClientError>> + Send>>);

impl Stream for ChatStream {
    type Item = Result<Value, ClientError>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.as_mut().poll_next(context)
    }
}

impl fmt::Debug for ChatStream {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("ChatStream").finish_non_exhaustive()
    }
}
