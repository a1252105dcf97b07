//! HTTP serving: one response for a route of the caller's own server, or the whole server on a thread.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::{self, Stream};
use futures_util::{FutureExt, StreamExt};
use metainfer_cli::options::ServerOverrides;
use metainfer_server::api_error::ApiError;
use metainfer_server::{Body, GatewayHandle, Response, Server, ServerError, ServerOptions};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::engine::get_engine;
use super::runtime::handle::Resource;
use super::runtime::job;
use super::runtime::operation::{Created, Polled, operations};
use super::runtime::task::block_on;
use super::{Error, Event, Handle, Job, Result, error};

operations! {
    "engine.respond": Detachable => respond,
    "server.start": Detachable => start_server,
    "server.wait"(): Detachable => wait_for_server,
}

/// How long a stopped server waits for a load or a download, which cannot be interrupted.
const RUNTIME_SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Deserialize, JsonSchema)]
struct RespondArguments {
    path: Option<String>,
    body: Option<Value>,
    /// A body that is not UTF-8, with one character per byte.
    latin1: Option<String>,
}

/// The first item of a response. If `body` is null, server-sent events follow as strings.
#[derive(Serialize, JsonSchema)]
pub(super) struct ResponseHead {
    status: u16,
    content_type: String,
    headers: BTreeMap<String, String>,
    body: Option<String>,
}

fn respond(job: &Job, arguments: RespondArguments) -> Result<Polled<ResponseHead>> {
    let path = arguments.path.as_deref().unwrap_or(metainfer_server::CHAT);
    let body = match arguments.body {
        Some(Value::String(text)) => text.into_bytes(),
        Some(parsed) => metainfer_util::exact_number::unmark(parsed.to_string()).into_bytes(),
        None => arguments.latin1.unwrap_or_default().chars().map(|byte| byte as u8).collect(),
    };
    match get_engine(job) {
        Ok(loaded) => {
            let response = loaded.prepare(job, body.len(), |engine| metainfer_server::respond(engine, path, &body))?;
            job.defer(response.map(stream_response).flatten_stream())
        }
        // The HTTP client still needs a response.
        Err(error) if error.code == error::CLOSED.1 => {
            job.defer(stream_response(Response::from_api_error(ApiError::new(503, "unavailable", error.message))))
        }
        Err(error) => Err(error),
    }
}

fn stream_response(response: Response) -> impl Stream<Item = Event> {
    let headers = response.headers().map(|(name, value)| (name.to_owned(), value.into())).collect();
    let (status, content_type) = (response.status, response.content_type().into());
    let (body, events) = match response.body {
        Body::Json(text) => (Some(text), None),
        Body::Events(events) => (None, Some(events)),
    };
    let head = json!(ResponseHead { status, content_type, headers, body });
    stream::iter([head]).chain(stream::iter(events).flatten().map(Value::String)).map(Event::Item)
}

/// A server on its own thread. Dropping this stops it.
pub(super) struct RunningServer {
    stopping: watch::Sender<bool>,
    /// The error that ended the server, if any. The sender is dropped when the server exits.
    exit_error: watch::Receiver<Option<Error>>,
    pub gateway: Option<GatewayHandle>,
}

impl Resource for RunningServer {
    fn name() -> &'static str {
        "server"
    }

    fn close(&self) {
        self.stopping.send_replace(true);
        block_on(self.wait_for_exit());
    }

    fn has_ended(&self) -> bool {
        self.exit_error.has_changed().unwrap_or(true)
    }
}

impl RunningServer {
    /// `serve` receives a future that completes when it should stop.
    pub fn start(
        serve: impl AsyncFnOnce(BoxFuture<'static, ()>) -> Result<(), ServerError> + Send + 'static,
    ) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|cause| Error::new(error::RESOURCES, format_args!("cannot serve: {cause}")))?;
        let ((stopping, mut stop), (error_sender, exit_error)) = (watch::channel(false), watch::channel(None));
        job::spawn_thread(move || {
            let outcome = runtime.block_on(serve(async move { drop(stop.wait_for(|&stop| stop).await) }.boxed()));
            runtime.shutdown_timeout(RUNTIME_SHUTDOWN_TIMEOUT);
            error_sender.send_replace(outcome.err().map(Error::from));
        })?;
        Ok(Self { stopping, exit_error, gateway: None })
    }

    pub fn wait_for_exit(&self) -> impl Future<Output = Option<Error>> + use<> {
        let mut exit_error = self.exit_error.clone();
        async move {
            while exit_error.changed().await.is_ok() {}
            exit_error.borrow().clone()
        }
    }
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Address {
    pub url: String,
    pub host: String,
    pub port: u16,
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self { url: format!("http://{address}"), host: address.ip().to_string(), port: address.port() }
    }
}

fn start_server(job: &Job, overrides: ServerOverrides) -> Result<Created<Address, RunningServer>> {
    let loaded = get_engine(job)?;
    let mut options = ServerOptions::from_env();
    overrides.apply(&mut options);
    let server = Server::bind(&options)?;
    let (address, mut engine_closing) = (server.local_addr().into(), loaded.closing.subscribe());
    let running = RunningServer::start(async move |stop| {
        let shutdown = async {
            tokio::select! {
                () = stop => {}
                _ = engine_closing.wait_for(|&closing| closing) => {}
            }
        };
        let outcome = server.run(loaded.engine.clone(), shutdown).await;
        // In this order: closing the engine waits for `engine_closing`, and `loaded` must be released by then.
        drop((loaded, engine_closing));
        outcome.inspect_err(|error| tracing::error!("the server ended: {error}"))
    })?;
    Ok(Created(address, running))
}

fn wait_for_server(job: &Job) -> Result<Polled<()>> {
    match job.get_resource::<RunningServer>() {
        Ok(server) => job.defer(server.wait_for_exit().map(|_| Event::Done(Value::Null, None)).into_stream()),
        // A close is in progress or finished, and a second one waits for it.
        Err(error) if error.code == error::CLOSED.1 => {
            job.handles.iter().for_each(Handle::close);
            job.defer(stream::empty())
        }
        Err(error) => Err(error),
    }
}
