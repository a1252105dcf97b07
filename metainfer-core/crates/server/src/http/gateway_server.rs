//! The multi-model server and its in-process control handle.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use serde_json::Value;

use crate::gateway::models::Models;
use crate::http::listener::Listener;
use crate::{Config, ServerError, SwitchError, Switched};

/// A server for the models of a [`Config`], bound to its port but not yet serving.
pub struct Gateway(Listener);

impl Gateway {
    /// Binds the port. Starts no model, and needs no runtime.
    pub fn bind(config: &Config) -> Result<Self, ServerError> {
        Listener::bind(config).map(Self)
    }

    /// The bound address, with the assigned port if port 0 was requested.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.address
    }

    /// A way to switch models and read health while it runs.
    pub fn handle(&self) -> GatewayHandle {
        GatewayHandle(self.0.models.clone())
    }

    /// Starts the default model, and serves until `shutdown` completes. Running requests then get their grace time, and
    /// every model is unloaded. It fails if the default model runs on this machine, does not start and has no fallback.
    ///
    /// It needs a tokio runtime with all drivers enabled. Dropping the future closes every connection and ends every child.
    pub async fn run(self, shutdown: impl Future<Output = ()>) -> Result<(), ServerError> {
        let models = self.0.models.clone();
        self.0.run(models.start_default(), shutdown).await
    }
}

impl fmt::Debug for Gateway {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Gateway").field(&self.0.address).finish()
    }
}

/// Controls a [`Gateway`] from any thread. Clones are cheap, and its futures need no runtime.
#[derive(Clone)]
pub struct GatewayHandle(Arc<Models>);

impl GatewayHandle {
    /// Waits until the default model has been started. It is false if the gateway ended first.
    pub async fn started(&self) -> bool {
        self.0.started().await
    }

    /// Makes `name` the active model, as `/v1/switch-model` does. Dropping the future does not undo a switch that has begun.
    pub async fn switch(&self, name: &str) -> Result<Switched, SwitchError> {
        self.0.switch(name).await
    }

    /// The body of `/v1/health`. Non-blocking.
    pub fn health(&self) -> Value {
        self.0.health()
    }
}

impl fmt::Debug for GatewayHandle {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("GatewayHandle").finish_non_exhaustive()
    }
}
