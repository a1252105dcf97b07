//! The bound socket and the server lifecycle: startup, shutdown and model unloading.

use std::io;
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::Arc;

use crate::config::Config;
use crate::gateway::models::{Models, SwitchQueue};
use crate::http::access::Access;
use crate::http::{connections, routes};
use crate::options::normalize_origin;
use crate::{ServerError, ServerOptions};

pub(crate) struct Listener {
    socket: TcpListener,
    pub address: SocketAddr,
    access: Access,
    options: ServerOptions,
    pub models: Arc<Models>,
    switches: SwitchQueue,
}

/// A handle may outlive the server, and must not keep model memory or child processes alive.
struct UnloadOnDrop(Arc<Models>);

impl Drop for UnloadOnDrop {
    fn drop(&mut self) {
        self.0.close();
        self.0.take_all();
    }
}

impl Listener {
    pub fn bind(config: &Config) -> Result<Self, ServerError> {
        let mut options = config.server.clone();
        for (option, is_zero) in [
            ("the body limit", options.max_body_bytes == 0),
            ("the connection limit", options.max_connections == 0),
            ("the heartbeat's period", options.heartbeat.is_zero()),
        ] {
            if is_zero {
                return Err(ServerError::Invalid { option, why: "must be more than 0".to_owned() });
            }
        }
        for origin in &mut options.cors {
            *origin = normalize_origin(origin)
                .map_err(|error| ServerError::Invalid { option: "the CORS origin", why: error.to_string() })?;
        }
        let (models, switches) = Models::new(config)?;
        let (socket, address, access) = bind_socket(&options)?;
        Ok(Self { socket, address, access, options, models, switches })
    }

    /// `start` loads the first model. If it fails, the server stops.
    pub async fn run(
        self,
        start: impl Future<Output = Result<(), ServerError>>,
        shutdown: impl Future<Output = ()>,
    ) -> Result<(), ServerError> {
        let Self { socket, access, options, models, switches, .. } = self;
        let _closing = UnloadOnDrop(models.clone());
        let socket = into_async_listener(socket).map_err(|cause| listen_error(&options, cause))?;
        models.connect().await?;
        let end = async {
            let loading = async {
                start.await?;
                match models.run_loader().await {}
            };
            let result = tokio::select! {
                failure = loading => failure,
                never = models.run_switcher(switches) => match never {},
                () = shutdown => Ok(()),
            };
            models.close();
            result
        };
        let result =
            connections::serve(socket, routes::create_router(models.clone(), access, &options), &options, end).await;
        models.stop_all().await;
        result
    }
}

/// Validates access control before binding, so a port that requires a key is never open without one.
pub(crate) fn bind_socket(options: &ServerOptions) -> Result<(TcpListener, SocketAddr, Access), ServerError> {
    let to_error = |cause| listen_error(options, cause);
    let host = options.host.trim_start_matches('[').trim_end_matches(']');
    let mut addresses: Vec<_> = (host, options.port).to_socket_addrs().map_err(to_error)?.collect();
    // Binds one address only. Otherwise a busy IPv4 port would fall back to IPv6, which few clients try.
    addresses.sort_by_key(SocketAddr::is_ipv6);
    let requested = *addresses.first().ok_or_else(|| to_error(io::ErrorKind::AddrNotAvailable.into()))?;
    let access = Access::new(options, requested)?;
    let socket = TcpListener::bind(requested).map_err(to_error)?;
    socket.set_nonblocking(true).map_err(to_error)?;
    let address = socket.local_addr().map_err(to_error)?;
    Ok((socket, address, access))
}

/// The standard library's backlog is 128, past which a burst of clients would wait a second to try again.
#[cfg(target_os = "linux")]
pub(crate) fn into_async_listener(socket: TcpListener) -> io::Result<tokio::net::TcpListener> {
    tokio::net::TcpSocket::from_std_stream(std::os::fd::OwnedFd::from(socket).into()).listen(4096)
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn into_async_listener(socket: TcpListener) -> io::Result<tokio::net::TcpListener> {
    tokio::net::TcpListener::from_std(socket)
}

pub(crate) fn listen_error(options: &ServerOptions, cause: io::Error) -> ServerError {
    let (host, port) = (options.host.clone(), options.port);
    match cause.kind() {
        io::ErrorKind::AddrInUse => ServerError::PortBusy { host, port },
        _ => ServerError::Listen { host, port, cause },
    }
}
