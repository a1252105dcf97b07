//! A client for a server on another machine, and the endpoint file that points at it.

use std::panic::AssertUnwindSafe;
use std::sync::Mutex;

use futures_util::stream::{self, BoxStream, Stream};
use futures_util::{FutureExt, StreamExt, TryFutureExt};
use metainfer_cli::options::RefreshOverrides;
use metainfer_server::endpoint::{self, Endpoint, EndpointError};
use metainfer_server::{Client, ClientError};
use metainfer_util::sync::lock_ignoring_poison;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::runtime::{self, Runtime};
use tokio::sync::mpsc;

use super::runtime::handle::Resource;
use super::runtime::operation::{Created, Document, Polled, operations};
use super::server::Address;
use super::values::{FilePath, PositiveSeconds, Secret};
use super::{Error, Event, Job, Result, error};

operations! {
    "client.open": Detachable => open_client,
    "client.from_endpoint_file": Detachable => open_endpoint_file,
    "client.health"(): Detachable => |job| send_request(job, |client| async move { client.health().await.map(Document) }),
    "client.switch"(name: String): Detachable => |job| send_request(job, |client| async move { client.switch(&name).await }),
    "client.chat"(body: Value): Detachable =>
        |job| send_request(job, |client| async move { client.chat(body).await.map(Document) }),
    "client.stream"(body: Value): Detachable => |job| stream_chat(job, body),
    "endpoint.refresh": Detachable => refresh_endpoint,
}

/// The number of chunks buffered for a slow reader, beyond which the connection gets backpressure.
const MAX_BUFFERED_CHUNKS: usize = 64;

/// A thread for socket I/O, so that the caller's thread does no TLS handshake and parses no response.
struct NetworkThread {
    handle: runtime::Handle,
    runtime: Mutex<Option<Runtime>>,
}

impl NetworkThread {
    fn new() -> Result<Self> {
        let mut builder = runtime::Builder::new_multi_thread();
        let runtime = builder.worker_threads(1).thread_name("metainfer-client").enable_all().build();
        let runtime = runtime.map_err(|cause| Error::new(error::RESOURCES, format_args!("cannot connect: {cause}")))?;
        Ok(Self { handle: runtime.handle().clone(), runtime: Mutex::new(Some(runtime)) })
    }

    /// Runs `events` on the thread, for as long as the result is held.
    fn run(&self, events: impl Stream<Item = Event> + Send + 'static) -> BoxStream<'static, Event> {
        let (sender, mut receiver) = mpsc::channel(MAX_BUFFERED_CHUNKS);
        let events = AssertUnwindSafe(events).catch_unwind();
        let mut events =
            events.map(|event| event.unwrap_or_else(|panic| Event::Failed(Error::from_panic(&*panic)))).boxed();
        self.handle.spawn(async move {
            let relay = async {
                while let Some(event) = events.next().await {
                    let _ = sender.send(event).await;
                }
            };
            tokio::select! {
                biased;
                () = sender.closed() => {}
                () = relay => {}
            }
        });
        // Reached only if the thread was shut down before the last event.
        let closed = Event::Failed(Error::new(error::CLOSED, "the client has been closed"));
        stream::poll_fn(move |context| receiver.poll_recv(context)).chain(stream::iter([closed])).boxed()
    }

    fn shut_down(&self) {
        // A DNS lookup may still be running, and dropping the runtime would wait for it.
        if let Some(runtime) = lock_ignoring_poison(&self.runtime).take() {
            runtime.shutdown_background();
        }
    }
}

impl Drop for NetworkThread {
    fn drop(&mut self) {
        self.shut_down();
    }
}

struct OpenClient {
    client: Client,
    network: NetworkThread,
}

impl Resource for OpenClient {
    fn name() -> &'static str {
        "client"
    }

    fn close(&self) {
        self.network.shut_down();
    }
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct ClientOptions {
    /// The read timeout: how long the server may send no data.
    timeout_seconds: Option<PositiveSeconds>,
}

impl ClientOptions {
    fn connect(self, client: Client) -> Result<Created<Address, OpenClient>> {
        let client = client.with_timeout(self.timeout_seconds.map_or(Client::DEFAULT_TIMEOUT, Into::into));
        let address = client.address();
        let address = Address { url: address.to_string(), host: address.host().into(), port: address.port() };
        Ok(Created(address, OpenClient { client, network: NetworkThread::new()? }))
    }
}

#[derive(Deserialize, JsonSchema)]
struct UrlArguments {
    url: String,
    api_key: Option<Secret>,
    #[serde(rename = "...options")]
    options: ClientOptions,
}

fn open_client(_: &Job, arguments: UrlArguments) -> Result<Created<Address, OpenClient>> {
    arguments.options.connect(Client::new(&arguments.url, arguments.api_key.and_then(Into::into))?)
}

#[derive(Deserialize, JsonSchema)]
struct EndpointFileArguments {
    file: FilePath,
    #[serde(rename = "...options")]
    options: ClientOptions,
}

fn open_endpoint_file(_: &Job, arguments: EndpointFileArguments) -> Result<Created<Address, OpenClient>> {
    arguments.options.connect(Endpoint::read(arguments.file.0)?.client()?)
}

fn send_request<T: Serialize + 'static, F>(job: &Job, request: impl FnOnce(Client) -> F) -> Result<Polled<T>>
where
    F: Future<Output = Result<T, ClientError>> + Send + 'static,
{
    let open = job.get_resource::<OpenClient>()?;
    job.defer(open.network.run(request(open.client.clone()).map(Event::from_result).into_stream()))
}

fn stream_chat(job: &Job, body: Value) -> Result<Polled<Document>> {
    let open = job.get_resource::<OpenClient>()?;
    let client = open.client.clone();
    let chunks = async move { client.stream(body).await }.try_flatten_stream();
    let events = chunks.map(|chunk| chunk.map_or_else(|error| Event::Failed(error.into()), Event::Item));
    job.defer(open.network.run(events.chain(stream::iter([Event::Done(Value::Null, None)]))))
}

fn refresh_endpoint(job: &Job, overrides: RefreshOverrides) -> Result<Polled<Document>> {
    let refresh = async move {
        let (address, options) = overrides.resolve()?;
        endpoint::refresh(&address, &options).await
    };
    let add_summary = |error: EndpointError| Error { message: error.receipt(), ..error.into() };
    let result = refresh.map_ok(|refreshed| refreshed.to_json()).map_err(add_summary);
    let network = NetworkThread::new()?;
    let events = network.run(result.map(Event::from_result).into_stream());
    job.defer(events.inspect(move |_| {
        let _keep_alive = &network;
    }))
}
