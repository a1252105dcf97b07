//! A keep-alive connection pool for one server.
//!
//! A connection has no task of its own: the reader of the response polls it. So tokens cross no thread in the
//! gateway, buffered chunks can be read in one batch, and dropping a response closes its connection.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http_body_util::Full;
use hyper::body::{Body, Incoming};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::CONTENT_TYPE;
use hyper::service::Service;
use hyper::{Request, Response, Uri};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder, MaybeHttpsStream};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use metainfer_util::sync::lock_ignoring_poison;
use tokio::net::TcpStream;
use tokio::sync::OnceCell;
use tokio::time::timeout;

use super::{TransportError, root_cause};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Routers drop idle connections without notifying either peer.
const MAX_IDLE_TIME: Duration = Duration::from_secs(20);
const MAX_IDLE: usize = 256;
const KEEPALIVE: Duration = Duration::from_secs(15);
/// A slow client makes the read buffer grow to this, and a thousand of them must still fit.
const MAX_BUFFER: usize = 32 << 10;
/// How long to wait for the end of a body after its last event, so that the connection can be reused.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

type Connection = http1::Connection<MaybeHttpsStream<TokioIo<TcpStream>>, Full<Bytes>>;
type HttpRequest = Request<Full<Bytes>>;

pub(super) struct Pool {
    origin: Uri,
    /// Initialized lazily, so that plain HTTP works on a machine without certificates.
    tls: OnceCell<HttpsConnector<HttpConnector>>,
    /// The oldest first.
    idle: Mutex<VecDeque<(Instant, PooledConnection)>>,
}

impl Pool {
    pub fn new(origin: Uri) -> Self {
        Self { origin, tls: OnceCell::new(), idle: Mutex::default() }
    }

    pub async fn send(self: &Arc<Self>, request: HttpRequest, read_timeout: Duration) -> Result<Reply, TransportError> {
        let (pooled, response) = timeout(read_timeout, self.exchange(request))
            .await
            .or(Err(TransportError::ReadTimeout(read_timeout)))??;
        let content_type = response.headers().get(CONTENT_TYPE).map(|content_type| content_type.as_bytes());
        Ok(Reply {
            status: response.status().as_u16(),
            is_json: content_type.is_some_and(|content_type| content_type.starts_with(b"application/json")),
            body: response.into_body(),
            pooled: Some(pooled),
            pool: self.clone(),
            read_timeout,
        })
    }

    async fn exchange(&self, request: HttpRequest) -> Result<(PooledConnection, Response<Incoming>), TransportError> {
        if let Some(mut pooled) = self.take_idle() {
            match pooled.send(request.clone()).await {
                Ok(response) => return Ok((pooled, response)),
                // The server may have closed the idle connection concurrently. Every route that we call is safe to retry.
                Err(error) => tracing::debug!("a kept connection failed, so a new one is made: {error}"),
            }
        }
        // Boxed, so that the TLS handshake's state does not enlarge every request future.
        let connecting = timeout(CONNECT_TIMEOUT, Box::pin(self.connect())).await;
        let connected = connecting.unwrap_or_else(|_| Err(format!("no connection within {CONNECT_TIMEOUT:?}")));
        let mut pooled = connected.map_err(|cause| TransportError::Unreachable { cause })?;
        let response = pooled.send(request).await;
        let response = response.map_err(|error| TransportError::ConnectionReset { cause: root_cause(&error) })?;
        Ok((pooled, response))
    }

    async fn connect(&self) -> Result<PooledConnection, String> {
        let origin = self.origin.clone();
        let socket = if origin.scheme_str() == Some("https") {
            let connector = TowerToHyperService::new(self.tls.get_or_try_init(tls_connector).await?.clone());
            connector.call(origin).await.map_err(|error| root_cause(&*error))?
        } else {
            let connector = TowerToHyperService::new(tcp_connector());
            MaybeHttpsStream::Http(connector.call(origin).await.map_err(|error| root_cause(&error))?)
        };
        let handshake = http1::Builder::new().max_buf_size(MAX_BUFFER).handshake(socket);
        let (sender, connection) = handshake.await.map_err(|error| root_cause(&error))?;
        Ok(PooledConnection { sender, driver: Driver(Some(Box::pin(connection))) })
    }

    fn take_idle(&self) -> Option<PooledConnection> {
        loop {
            let (_, mut pooled) = self.lock_and_prune_idle().pop_back()?;
            pooled.driver.advance(&mut Context::from_waker(Waker::noop()));
            if pooled.driver.0.is_some() {
                return Some(pooled);
            }
        }
    }

    fn put_idle(&self, pooled: PooledConnection) {
        let mut idle = self.lock_and_prune_idle();
        if idle.len() < MAX_IDLE && pooled.driver.0.is_some() {
            idle.push_back((Instant::now(), pooled));
        }
    }

    fn lock_and_prune_idle(&self) -> MutexGuard<'_, VecDeque<(Instant, PooledConnection)>> {
        let mut idle = lock_ignoring_poison(&self.idle);
        while idle.pop_front_if(|(since, _)| since.elapsed() > MAX_IDLE_TIME).is_some() {}
        idle
    }
}

fn tcp_connector() -> HttpConnector {
    let mut connector = HttpConnector::new();
    connector.enforce_http(false);
    connector.set_nodelay(true);
    // A machine that is switched off during a long prefill sends no reset.
    connector.set_keepalive(Some(KEEPALIVE));
    connector.set_keepalive_interval(Some(KEEPALIVE));
    connector.set_keepalive_retries(Some(3));
    connector
}

async fn tls_connector() -> Result<HttpsConnector<HttpConnector>, String> {
    let loading = tokio::task::spawn_blocking(|| {
        HttpsConnectorBuilder::new().with_provider_and_platform_verifier(rustls::crypto::aws_lc_rs::default_provider())
    });
    let builder = loading.await.map_err(|error| error.to_string())?;
    let builder = builder.map_err(|error| format!("cannot load this system's certificates: {error}"))?;
    Ok(builder.https_only().enable_http1().wrap_connector(tcp_connector()))
}

struct PooledConnection {
    sender: SendRequest<Full<Bytes>>,
    driver: Driver,
}

impl PooledConnection {
    async fn send(&mut self, request: HttpRequest) -> hyper::Result<Response<Incoming>> {
        poll_fn(|context| self.driver.drive_until(context, |context| self.sender.poll_ready(context))).await?;
        let mut response = pin!(self.sender.send_request(request));
        poll_fn(|context| self.driver.drive_until(context, |context| response.as_mut().poll(context))).await
    }
}

/// Performs the socket I/O until the connection closes. Errors surface in the affected request or body.
struct Driver(Option<Pin<Box<Connection>>>);

impl Driver {
    fn advance(&mut self, context: &mut Context<'_>) {
        self.0.take_if(|connection| connection.as_mut().poll(context).is_ready());
    }

    fn drive_until<T>(
        &mut self,
        context: &mut Context<'_>,
        mut poll: impl FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        let mut attempt = |context: &mut Context<'_>| match poll(context) {
            Poll::Pending => {
                self.advance(context);
                poll(context)
            }
            ready => ready,
        };
        // The driver and the future wake each other. With the task's own waker that would schedule it once more for
        // every token and wake another worker thread, so the real waker is registered only before waiting.
        match attempt(&mut Context::from_waker(Waker::noop())) {
            Poll::Pending => attempt(context),
            ready => ready,
        }
    }
}

/// A response whose headers have been received.
pub struct Reply {
    pub status: u16,
    pub is_json: bool,
    body: Incoming,
    /// Back in the pool once the body has ended.
    pooled: Option<PooledConnection>,
    pool: Arc<Pool>,
    read_timeout: Duration,
}

type ChunkResult = Result<Option<Bytes>, TransportError>;

impl Reply {
    /// The next chunk of the body, or `None` at its end.
    pub async fn next_chunk(&mut self) -> ChunkResult {
        let read_timeout = self.read_timeout;
        timeout(read_timeout, poll_fn(|context| self.poll_chunk(context)))
            .await
            .or(Err(TransportError::ReadTimeout(read_timeout)))?
    }

    /// The next chunk, if it is available without waiting.
    pub fn try_next_chunk(&mut self) -> Poll<ChunkResult> {
        self.poll_chunk(&mut Context::from_waker(Waker::noop()))
    }

    fn poll_chunk(&mut self, context: &mut Context<'_>) -> Poll<ChunkResult> {
        let Some(pooled) = &mut self.pooled else { return Poll::Ready(Ok(None)) };
        let frame = pooled.driver.drive_until(context, |context| Pin::new(&mut self.body).poll_frame(context));
        frame.map(|frame| match frame {
            Some(Ok(frame)) => Ok(Some(frame.into_data().unwrap_or_default())),
            Some(Err(error)) => {
                self.pooled = None;
                Err(TransportError::ConnectionReset { cause: root_cause(&error) })
            }
            None => {
                self.pooled.take().into_iter().for_each(|pooled| self.pool.put_idle(pooled));
                Ok(None)
            }
        })
    }

    pub async fn whole(mut self, limit: usize) -> Result<Vec<u8>, TransportError> {
        let mut body = Vec::new();
        while let Some(chunk) = self.next_chunk().await? {
            if body.len() + chunk.len() > limit {
                return Err(TransportError::BodyTooLarge { limit });
            }
            body.extend_from_slice(&chunk);
        }
        Ok(body)
    }

    /// Drains the remaining body without blocking the caller, so that the connection can be reused.
    pub fn finish(mut self) {
        if self.try_next_chunk().is_pending()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(async move { timeout(DRAIN_TIMEOUT, self.whole(MAX_BUFFER)).await });
        }
    }
}
