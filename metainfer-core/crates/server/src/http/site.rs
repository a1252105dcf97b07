//! A web page and its data on a port, under the same access rules and limits as the API.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::middleware::{self, Next};
use axum::response::Response;

use crate::http::access::Access;
use crate::http::connections;
use crate::http::listener::{bind_socket, into_async_listener, listen_error};
use crate::protocol::error::ApiError;
use crate::{ServerError, ServerOptions};

pub struct Site {
    socket: TcpListener,
    pub address: SocketAddr,
    access: Arc<Access>,
    options: ServerOptions,
}

impl Site {
    pub fn bind(options: ServerOptions) -> Result<Self, ServerError> {
        let (socket, address, access) = bind_socket(&options)?;
        Ok(Self { socket, address, access: Arc::new(access), options })
    }

    /// A browser cannot send a key before the page has asked for one, so `page` needs none, and must hold no data.
    pub fn guard(&self, page: Router, data: Router) -> Router {
        let guard = middleware::from_fn_with_state(self.access.clone(), check_access);
        if self.access.has_key() { page.merge(data.layer(guard)) } else { page.merge(data).layer(guard) }
    }

    pub async fn run(self, router: Router, shutdown: impl Future<Output = ()>) -> Result<(), ServerError> {
        let socket = into_async_listener(self.socket).map_err(|cause| listen_error(&self.options, cause))?;
        connections::serve(socket, router, &self.options, shutdown).await;
        Ok(())
    }
}

async fn check_access(State(access): State<Arc<Access>>, request: Request, next: Next) -> Result<Response, ApiError> {
    access.check(request.headers())?;
    Ok(next.run(request).await)
}
