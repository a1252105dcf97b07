//! A model that another server runs: at a URL, at the address in an endpoint file, or as a child process.

mod adapt;
mod child;
pub(crate) mod decoder;
pub(crate) mod environment;
mod group;
mod relay;
pub(crate) mod rename;
mod resolver;
mod stop_strings;
mod target;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use serde_json::Value;
use tokio::sync::{oneshot, watch};
use tokio::time::sleep;

pub(crate) use self::child::LaunchError;
use self::child::Launcher;
use self::resolver::Resolver;
use self::target::Target;
use crate::config::{Model, Runner, uses_path};
use crate::protocol::error::ApiError;
use crate::protocol::output::{BackendError, Output};
use crate::protocol::request::InferenceRequest;

const READY_PROBE_INTERVAL: Duration = Duration::from_secs(3);
const DOWN_PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// Rate-limits the probes that failed requests trigger.
const MIN_PROBE_INTERVAL: Duration = Duration::from_millis(100);

/// A model's config, and the command of its child process.
pub(crate) struct Spec {
    pub model: Model,
    /// Empty for a remote model. `{path}` and `{port}` are substituted.
    pub argv: Vec<String>,
    /// What `{path}` stands for, if `argv` has it.
    pub path: Option<String>,
    /// The token that the chat template of a child's model writes after a response.
    pub end_of_turn_id: Option<u32>,
    /// Environment variables that are set for a child.
    pub variables: Vec<(&'static str, String)>,
}

impl Spec {
    pub fn new(model: &Model, argv: Vec<String>) -> Self {
        #[cfg(feature = "fetch")]
        let variables = model.hub.list_child_variables();
        #[cfg(not(feature = "fetch"))]
        let variables = Vec::new();
        let path = model.location().filter(|_| uses_path(&argv));
        Self { model: model.clone(), argv, path, end_of_turn_id: None, variables }
    }
}

/// Whether the program of `argv` is vLLM's or SGLang's own.
pub(crate) fn runs_vllm_or_sglang(argv: &[String]) -> bool {
    let program = argv.first().and_then(|program| Path::new(program).file_name());
    program.is_some_and(|program| program == "vllm" || program == "sglang")
}

#[derive(Clone, Debug, Default)]
pub(crate) struct UpstreamHealth {
    pub ready: bool,
    /// The reason that it is not ready.
    pub problem: Option<String>,
    pub model: Option<String>,
    pub gpu: Value,
    pub tier: Value,
    pub max_model_len: Option<u64>,
}

impl UpstreamHealth {
    fn down(problem: String) -> Self {
        Self { problem: Some(problem), ..Self::default() }
    }
}

/// Its background tasks, and a child with them, end with the last clone.
#[derive(Clone)]
pub(crate) struct Upstream {
    resolver: Arc<Resolver>,
    /// Each task holds a receiver until it has ended.
    stop: watch::Sender<()>,
}

impl Upstream {
    /// Waits until a child is ready, and for nothing else. Dropping the future ends the child.
    /// `alive` is held until the child is gone.
    pub async fn start(spec: Spec, alive: watch::Receiver<()>) -> Result<Self, LaunchError> {
        let spec = Arc::new(spec);
        let resolver = Arc::new(Resolver::new(spec.clone()));
        let (stop, mut stopping) = watch::channel(());
        match &spec.model.runner {
            Runner::Url(address) => {
                let target = Target::new(address.clone(), None, spec.clone()).map_err(LaunchError::Client)?;
                resolver.set(Ok(Arc::new(target)));
            }
            Runner::EndpointFile(_) => {}
            _ => {
                let (started, start) = oneshot::channel();
                let supervisor = Launcher::new(spec).supervise(started, resolver.clone(), stopping.clone());
                tokio::spawn(supervisor.map(|()| drop(alive)));
                start.await.or(Err(LaunchError::SupervisorEnded))??;
            }
        }
        let probing = run_probe_loop(resolver.clone());
        tokio::spawn(async move {
            tokio::select! {
                () = probing => {}
                _ = stopping.changed() => {}
            }
        });
        Ok(Self { resolver, stop })
    }

    /// Probes readiness immediately.
    pub async fn probe(&self) -> Result<(), String> {
        self.resolver.resolve()?.probe().await
    }

    /// The result of the last probe or request.
    pub fn health(&self) -> UpstreamHealth {
        self.resolver.get_cached().map_or_else(UpstreamHealth::down, |target| target.health())
    }

    /// The readiness of the current address, or `None` if it has not been contacted yet.
    pub fn readiness(&self) -> Option<bool> {
        self.resolver.resolve().map_or(Some(false), |target| target.readiness())
    }

    pub async fn generate(&self, request: &InferenceRequest) -> Result<Output, BackendError> {
        let target = self.resolver.resolve().map_err(|reason| BackendError::Failed(ApiError::unavailable(reason)))?;
        adapt::relay_adapted(self, target, request).await
    }

    /// Returns once a child and all that it started are gone, and their memory is free.
    pub async fn stop(&self) {
        self.stop.send_replace(());
        self.stop.closed().await;
    }
}

async fn run_probe_loop(resolver: Arc<Resolver>) {
    loop {
        let ready = match resolver.resolve() {
            Ok(target) => tokio::select! {
                probed = target.probe() => probed.is_ok(),
                () = resolver.address_changed.notified() => continue,
            },
            Err(_) => false,
        };
        sleep(MIN_PROBE_INTERVAL).await;
        tokio::select! {
            () = sleep(if ready { READY_PROBE_INTERVAL } else { DOWN_PROBE_INTERVAL }) => {}
            () = resolver.probe_now.notified() => {}
        }
    }
}
