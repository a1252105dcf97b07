//! The accept loop and the connection lifecycle: limits, timeouts and shutdown.

use std::io::ErrorKind;
use std::pin::{Pin, pin};
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_io_timeout::TimeoutWriter;

use crate::ServerOptions;
use crate::http::routes;

/// Connections over the limit that get an error response concurrently. Further ones are closed immediately.
const MAX_REJECTING: usize = 64;
/// `accept` fails mostly on file descriptor exhaustion, where an immediate retry would spin.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);
const LINGER: Duration = Duration::from_secs(2);

type Socket = Pin<Box<TimeoutWriter<TcpStream>>>;

/// Serves connections with `router` until `shutdown` completes, and returns its output.
pub(crate) async fn serve<T>(
    listener: TcpListener,
    router: Router,
    options: &ServerOptions,
    shutdown: impl Future<Output = T>,
) -> T {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(options.header_timeout);
    let mut no_keep_alive = http.clone();
    no_keep_alive.keep_alive(false);
    let busy = routes::create_overload_router(options.max_connections);

    let (stop, stopping) = watch::channel(());
    let (mut served, mut rejected) = (JoinSet::new(), JoinSet::new());
    let mut shutdown = pin!(shutdown);
    let result = loop {
        let stream = tokio::select! {
            // `shutdown` goes first, so that a model that is ready is there before the first request.
            biased;
            result = &mut shutdown => break result,
            Some(_) = served.join_next() => continue,
            Some(_) = rejected.join_next() => continue,
            stream = accept(&listener) => stream,
        };
        let mut stream = TimeoutWriter::new(stream);
        // A client that has stopped reading would otherwise keep its model in memory forever.
        stream.set_timeout(Some(options.body_timeout));
        let stream = Box::pin(stream);
        if served.len() < options.max_connections {
            spawn_connection(&mut served, stream, &http, &router, &stopping);
        } else if rejected.len() < MAX_REJECTING {
            spawn_connection(&mut rejected, stream, &no_keep_alive, &busy, &stopping);
        }
    };

    drop((listener, rejected, stop));
    if timeout(options.shutdown_grace, async { while served.join_next().await.is_some() {} }).await.is_err() {
        if !options.shutdown_grace.is_zero() {
            tracing::warn!("cutting {} connections that outlasted the shutdown's grace time", served.len());
        }
        served.shutdown().await;
    }
    result
}

/// Not inlined into the generic [`serve`], so that hyper is compiled once and with this crate's optimization level.
#[inline(never)]
fn spawn_connection(
    tasks: &mut JoinSet<()>,
    stream: Socket,
    http: &http1::Builder,
    router: &Router,
    stopping: &watch::Receiver<()>,
) {
    tasks.spawn(serve_socket(stream, http.clone(), router.clone(), stopping.clone()));
}

async fn accept(listener: &TcpListener) -> TcpStream {
    let mut reported = false;
    loop {
        match listener.accept().await {
            Ok((stream, _)) => return stream,
            Err(error) if matches!(error.kind(), ErrorKind::ConnectionAborted | ErrorKind::ConnectionReset) => {}
            Err(error) => {
                if !std::mem::replace(&mut reported, true) {
                    tracing::warn!("cannot accept a connection, and will keep trying: {error}");
                }
                sleep(ACCEPT_RETRY_DELAY).await;
            }
        }
    }
}

/// When the client leaves, hyper drops the running handler or response body, which cancels its generation.
async fn serve_socket(mut stream: Socket, http: http1::Builder, router: Router, mut stopping: watch::Receiver<()>) {
    if let Err(error) = stream.get_ref().set_nodelay(true) {
        tracing::debug!("cannot set TCP_NODELAY: {error}");
    }
    let result = {
        let mut connection = pin!(http.serve_connection(TokioIo::new(&mut stream), TowerToHyperService::new(router)));
        tokio::select! {
            result = &mut connection => result,
            _ = stopping.changed() => {
                connection.as_mut().graceful_shutdown();
                connection.await
            }
        }
    };
    match result {
        Ok(()) => tokio::select! {
            () = discard_input(stream.get_ref()) => {}
            () = sleep(LINGER) => {}
            _ = stopping.changed() => {}
        },
        Err(error) => tracing::debug!("a connection ended early: {error}"),
    }
}

/// Closing a socket with unread input resets it, and a client that is still sending a rejected body would then
/// see a broken pipe in place of the rejection.
async fn discard_input(stream: &TcpStream) {
    let mut sink = vec![0; 64 << 10];
    while stream.readable().await.is_ok() {
        match stream.try_read(&mut sink) {
            Ok(0) => return,
            Err(error) if error.kind() != ErrorKind::WouldBlock => return,
            _ => tokio::task::yield_now().await,
        }
    }
}
