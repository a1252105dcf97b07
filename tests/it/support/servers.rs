//! Servers that run in the test process.

use std::path::Path;
use std::thread::JoinHandle;

use metainfer_core::server::{Server, ServerError, ServerOptions};
use metainfer_core::{Engine, LoadError};
use tokio::sync::oneshot;

use super::{Client, TINY_MODEL, load_model};

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
pub const RESPONSES: &str = "/v1/responses";
pub const MESSAGES: &str = "/v1/messages";

/// A server in this process, on a free loopback port. Dropping it shuts it down.
pub struct Running {
    pub client: Client,
    stop: oneshot::Sender<()>,
    thread: JoinHandle<Result<(), ServerError>>,
}

impl Running {
    pub fn tiny() -> Self {
        Self::from_model(TINY_MODEL)
    }

    pub fn from_model(directory: impl AsRef<Path>) -> Self {
        Self::start(&load_model(directory), |_| {})
    }

    pub fn start(engine: &Engine, configure: impl FnOnce(&mut ServerOptions)) -> Self {
        Self::loading(std::future::ready(Ok(engine.clone())), configure)
    }

    pub fn loading(
        engine: impl Future<Output = Result<Engine, LoadError>> + Send + 'static,
        configure: impl FnOnce(&mut ServerOptions),
    ) -> Self {
        let mut options = ServerOptions::default();
        options.port = 0;
        configure(&mut options);
        let server = Server::bind(&options).unwrap();
        let client = Client(server.local_addr());
        let (stop, stopped) = oneshot::channel();
        let thread = std::thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            runtime.block_on(server.run_while_loading(engine, async { stopped.await.unwrap_or_default() }))
        });
        Self { client, stop, thread }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.client.0)
    }

    pub fn shut_down(self) -> Result<(), ServerError> {
        drop(self.stop);
        self.thread.join().unwrap()
    }
}
