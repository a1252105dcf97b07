//! A server over one engine that the caller loads and owns.

use std::fmt;
use std::future::ready;
use std::net::SocketAddr;

use metainfer_engine::{Engine, LoadError};

use crate::config::{Config, Model};
use crate::http::listener::Listener;
use crate::{ServerError, ServerOptions};

/// A server for one engine, bound to its port but not yet serving.
///
/// ```no_run
/// # mod metainfer_core { pub(crate) use {metainfer_engine::Engine, metainfer_engine::EngineOptions, metainfer_server as server}; }
/// use metainfer_core::server::{Server, ServerOptions};
/// use metainfer_core::{Engine, EngineOptions};
///
/// # async fn serve() -> Result<(), Box<dyn std::error::Error>> {
/// let server = Server::bind(&ServerOptions::from_env())?;
/// let engine = Engine::load("HuggingFaceTB/SmolLM2-135M-Instruct", &EngineOptions::from_env())?;
/// server.run(engine, std::future::pending()).await?;
/// # Ok(())
/// # }
/// ```
pub struct Server(Listener);

impl Server {
    /// Binds the port. Call it before loading a model, to fail early on a busy port. Needs no runtime.
    pub fn bind(options: &ServerOptions) -> Result<Self, ServerError> {
        Listener::bind(&Config::new(options.clone(), vec![Model::default()])).map(Self)
    }

    /// The bound address, with the assigned port if port 0 was requested.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.address
    }

    /// Serves `engine` until `shutdown` completes, then gives running requests their grace time.
    /// It needs a tokio runtime with I/O and time enabled. Dropping the future closes every connection.
    pub async fn run(self, engine: Engine, shutdown: impl Future<Output = ()>) -> Result<(), ServerError> {
        self.run_while_loading(ready(Ok(engine)), shutdown).await
    }

    /// Like [`Server::run`], for a model that is still loading. Until it is there, health says `loading` and other
    /// requests wait. If the load fails, they get a 503 and the server ends with that error.
    pub async fn run_while_loading(
        self,
        engine: impl Future<Output = Result<Engine, LoadError>>,
        shutdown: impl Future<Output = ()>,
    ) -> Result<(), ServerError> {
        let models = self.0.models.clone();
        let start = async move {
            models.install(engine.await?);
            Ok(())
        };
        self.0.run(start, shutdown).await
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Server").field(&self.0.address).finish()
    }
}
