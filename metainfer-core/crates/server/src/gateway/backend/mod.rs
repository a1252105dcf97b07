//! A model's backend, the built-in engine or an upstream: its creation, requests and shutdown.

#[cfg(feature = "engine")]
mod built_in;
mod child_arguments;
mod child_model;
pub(crate) mod download;
mod error;
pub(crate) mod hardware;
mod vllm;
mod vllm_parsers;

use std::sync::Arc;
use std::time::SystemTime;

use metainfer_gpu::Gpus;
use tokio::sync::watch;

use self::child_arguments::Flags;
pub(crate) use self::error::StartError;
use crate::config::{Config, Model, ProgressFactory, Runner};
use crate::preparation_pool::PreparationPool;
use crate::protocol::output::{BackendError, Output};
use crate::protocol::request::InferenceRequest;
use crate::upstream::{Spec, Upstream, UpstreamHealth};

pub(crate) struct Backend {
    kind: Kind,
    /// The `backend` field of `/v1/current-model`.
    pub label: &'static str,
    pub loaded_at: SystemTime,
    /// The reason for a fallback from the configured backend.
    pub notice: Option<String>,
}

enum Kind {
    #[cfg(feature = "engine")]
    BuiltIn(metainfer_engine::Engine),
    /// A child is paired with the local GPUs, which it may not report itself.
    Upstream(Upstream, Option<Gpus>),
}

/// Creates backends, and holds the state that all loads share.
#[derive(Clone)]
pub(crate) struct BackendFactory {
    #[cfg(feature = "workspace")]
    workspace: Option<metainfer_knowledge::Workspace>,
    create_progress: ProgressFactory,
    /// Each child process has a receiver.
    children: watch::Sender<()>,
}

impl BackendFactory {
    pub fn new(config: &Config) -> Self {
        Self {
            #[cfg(feature = "workspace")]
            workspace: config.workspace.clone(),
            create_progress: config.watcher,
            children: watch::Sender::new(()),
        }
    }

    /// Waits until all children have exited, including those whose startup was cancelled.
    pub async fn wait_for_children(&self) {
        self.children.closed().await;
    }

    /// If a child cannot start, falls back to the built-in engine, provided the model has a path and the output is unchanged.
    pub async fn start(&self, model: &Arc<Model>) -> Result<Backend, StartError> {
        let spec = match &model.runner {
            Runner::Vllm { .. } => self.run_blocking(model, vllm::build_spec).await?,
            Runner::Command(argv) => Ok(Spec::new(model, argv.clone())),
            Runner::Url(_) | Runner::EndpointFile(_) => Ok(Spec::new(model, Vec::new())),
            #[cfg(feature = "engine")]
            Runner::BuiltIn => return Ok(Backend::built_in(self.run_blocking(model, Self::load).await??)),
            _ => return Err(StartError::NoEngine),
        };
        let result = async { self.start_upstream(model, spec?).await }.await;
        #[cfg(feature = "engine")]
        if model.path.is_some()
            && let Err(cause) = result
        {
            return self.fall_back_to_engine(model, cause).await;
        }
        result
    }

    #[cfg(feature = "engine")]
    async fn fall_back_to_engine(&self, model: &Arc<Model>, cause: StartError) -> Result<Backend, StartError> {
        let cause = check_engine_fallback(model, cause)?;
        tracing::warn!("trying the built-in engine for `{}`, since {cause}", model.name);
        let notice = Some(format!("it runs on the built-in engine, since {cause}"));
        match self.run_blocking(model, Self::load).await? {
            Ok(engine) => Ok(Backend { notice, ..Backend::built_in(engine) }),
            Err(error) => Err(StartError::FallbackFailed { cause: cause.into(), engine_error: error.into() }),
        }
    }

    /// Whether `model` fits with the loaded models, at the precision and context length that it would have alone.
    /// Returns load errors early, before any model is evicted.
    pub async fn can_fit(&self, model: &Arc<Model>) -> Result<bool, StartError> {
        #[cfg(feature = "engine")]
        if model.runner == Runner::BuiltIn {
            return Ok(self.run_blocking(model, Self::fits_now).await?? && !model.exclusive);
        }
        if let Runner::Vllm { program: None, .. } = model.runner {
            check_engine_fallback(model, StartError::VllmNotInstalled)?;
        }
        Ok(!model.exclusive)
    }

    /// Downloads an object store URL and replaces `path` with its directory. A hub id is kept: the child shares the cache.
    #[cfg_attr(not(feature = "fetch"), allow(unused_variables, clippy::ptr_arg))]
    async fn fetch(&self, model: &Model, path: &mut String) -> Result<(), StartError> {
        #[cfg(feature = "fetch")]
        {
            let (url, hub, create_progress) = (path.clone(), model.hub.clone(), self.create_progress);
            let download = move || metainfer_download::fetch_from_store(&url, &hub, &mut create_progress());
            if let Some(directory) = tokio::task::spawn_blocking(download).await?? {
                *path = directory.to_string_lossy().into_owned();
            }
        }
        Ok(())
    }

    async fn start_upstream(&self, model: &Arc<Model>, mut spec: Spec) -> Result<Backend, StartError> {
        if let Some(path) = &mut spec.path {
            self.fetch(model, path).await?;
            let (model, path) = (model.clone(), path.clone());
            spec.end_of_turn_id =
                tokio::task::spawn_blocking(move || child_model::inspect_model(&model, &path)).await??;
        }
        let upstream = Upstream::start(spec, self.children.subscribe()).await?;
        let gpus = if model.is_remote() {
            None
        } else {
            self.run_blocking(model, |_, model| Gpus::detect(&model.gpus)).await.ok()
        };
        let (label, loaded_at) = (get_label(&model.runner), SystemTime::now());
        Ok(Backend { kind: Kind::Upstream(upstream, gpus), label, loaded_at, notice: None })
    }

    async fn run_blocking<T: Send + 'static>(
        &self,
        model: &Arc<Model>,
        work: fn(&Self, &Model) -> T,
    ) -> Result<T, StartError> {
        let (factory, model) = (self.clone(), model.clone());
        Ok(tokio::task::spawn_blocking(move || work(&factory, &model)).await?)
    }
}

/// Whether a model with `engine = "vllm"` can be served on a machine without vLLM.
#[doc(hidden)]
pub fn check_without_vllm(model: &Model) -> Result<(), String> {
    check_engine_fallback(model, StartError::VllmNotInstalled).map(drop).map_err(|error| error.to_string())
}

/// Returns `cause`, the reason that a child does not run, as `Ok` if the built-in engine can replace the child. It
/// cannot if the child's arguments change the output.
fn check_engine_fallback(model: &Model, cause: StartError) -> Result<StartError, StartError> {
    if !cfg!(feature = "engine") {
        return Err(cause);
    }
    let (key, flag) = match &model.runner {
        Runner::Vllm { arguments, .. } => {
            ("vllm_args", Flags::parse(arguments).find_vllm_output_flag().map(String::from))
        }
        Runner::Command(argv) => ("command", Flags::parse(argv).find_output_flag().map(String::from)),
        _ => return Ok(cause),
    };
    let Some(flag) = flag else { return Ok(cause) };
    Err(StartError::FallbackChangesOutput { cause: cause.into(), key, flag })
}

pub(crate) fn get_label(runner: &Runner) -> &'static str {
    match runner {
        Runner::CallerOwned | Runner::BuiltIn => "metainfer",
        Runner::Command(_) => "command",
        Runner::Vllm { .. } => "vllm",
        Runner::Url(_) => "url",
        Runner::EndpointFile(_) => "endpoint_file",
    }
}

impl Backend {
    #[cfg(feature = "engine")]
    pub fn built_in(engine: metainfer_engine::Engine) -> Self {
        let loaded_at = engine.info().loaded_at;
        Self { kind: Kind::BuiltIn(engine), label: get_label(&Runner::BuiltIn), loaded_at, notice: None }
    }

    #[cfg(feature = "engine")]
    pub fn engine(&self) -> Option<&metainfer_engine::Engine> {
        match &self.kind {
            Kind::BuiltIn(engine) => Some(engine),
            Kind::Upstream(..) => None,
        }
    }

    #[cfg_attr(not(feature = "engine"), allow(unused_variables))]
    pub async fn generate(
        &self,
        request: &Arc<InferenceRequest>,
        pool: &PreparationPool,
    ) -> Result<Output, BackendError> {
        match &self.kind {
            #[cfg(feature = "engine")]
            Kind::BuiltIn(engine) => built_in::generate(engine.clone(), request.clone(), pool).await,
            Kind::Upstream(upstream, _) => upstream.generate(request).await,
        }
    }

    /// Probes readiness immediately.
    pub async fn probe(&self) -> Result<(), String> {
        match &self.kind {
            #[cfg(feature = "engine")]
            Kind::BuiltIn(_) => Ok(()),
            Kind::Upstream(upstream, _) => upstream.probe().await,
        }
    }

    /// `None` for an upstream that has not been probed yet.
    pub fn readiness(&self) -> Option<bool> {
        match &self.kind {
            #[cfg(feature = "engine")]
            Kind::BuiltIn(_) => Some(true),
            Kind::Upstream(upstream, _) => upstream.readiness(),
        }
    }

    /// Non-blocking. `model` is the built-in engine's directory, or the upstream's model name.
    pub fn health(&self) -> UpstreamHealth {
        match &self.kind {
            #[cfg(feature = "engine")]
            Kind::BuiltIn(engine) => built_in::health(engine),
            Kind::Upstream(upstream, gpus) => hardware::fill_missing_fields(upstream.health(), gpus.as_ref()),
        }
    }

    /// Returns once its memory is free.
    pub async fn stop(&self) {
        match &self.kind {
            #[cfg(feature = "engine")]
            Kind::BuiltIn(engine) => {
                let engine = engine.clone();
                let _ = tokio::task::spawn_blocking(move || engine.close()).await;
            }
            Kind::Upstream(upstream, _) => upstream.stop().await,
        }
    }
}
