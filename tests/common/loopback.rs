//! Servers and ports on loopback.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};

use axum::Router;
use tokio::net::TcpSocket;
use tokio::runtime::Runtime;

/// A server with no routes but the given ones. Dropping it cuts its connections, as a crash would.
pub struct Site {
    pub url: String,
    _runtime: Runtime,
}

impl Site {
    pub fn start(routes: Router) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let routes = routes.into_make_service_with_connect_info::<SocketAddr>();
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        runtime.spawn(async { axum::serve(tokio::net::TcpListener::from_std(listener).unwrap(), routes).await });
        Self { url, _runtime: runtime }
    }
}

/// A loopback port that stays ours for as long as the socket does. A server with `SO_REUSEADDR` can listen on it.
pub fn reserve_port() -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
    socket
}
