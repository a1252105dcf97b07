//! Downloads a model's files ahead of its load, while other models keep serving and loading.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::sync::Arc;

#[cfg(feature = "engine")]
use metainfer_engine::{Engine, LoadError};

use super::child_model::ChildArguments;
use super::{BackendFactory, StartError};
use crate::config::{Model, Runner, uses_path};
use crate::upstream::runs_vllm_or_sglang;

/// Whether a load of `model` may have to download files.
pub(crate) fn has_remote_files(model: &Model) -> bool {
    #[cfg(feature = "engine")]
    let draft_model = model.settings.options.draft_model.clone();
    #[cfg(not(feature = "engine"))]
    let draft_model = None;
    [model.location(), draft_model].iter().flatten().any(|location| !Path::new(location).exists())
}

impl BackendFactory {
    /// An error is one that the load would meet too.
    pub async fn download(&self, model: &Arc<Model>) -> Result<(), StartError> {
        if !has_remote_files(model) {
            return Ok(());
        }
        #[cfg(feature = "engine")]
        if model.runner == Runner::BuiltIn {
            return Ok(self.run_blocking(model, Self::download_for_engine).await??);
        }
        let (needs_files, reads_hub_cache) = match &model.runner {
            Runner::Command(argv) => (uses_path(argv), runs_vllm_or_sglang(argv)),
            _ => (true, true),
        };
        let Some(mut location) = model.location().filter(|_| needs_files) else { return Ok(()) };
        self.fetch(model, &mut location).await?;
        if reads_hub_cache && !Path::new(&location).exists() {
            self.run_blocking(model, Self::locate_for_child).await?;
        }
        Ok(())
    }

    /// The directory that a child will read, downloaded if necessary. With `None`, the child downloads its own files.
    pub(super) fn locate_for_child(&self, model: &Model) -> Option<PathBuf> {
        let location = model.location()?;
        if Path::new(&location).exists() {
            return Some(location.into());
        }
        let is_hub_id = !location.contains("://");
        if is_hub_id && ChildArguments::read(model).flags.contains(&["download-dir", "load-format", "revision"]) {
            return None;
        }
        self.download_to_cache(model, &location)
            .inspect_err(|error| tracing::warn!("cannot download `{}` for its child process: {error}", model.name))
            .ok()
    }

    #[cfg(feature = "fetch")]
    fn download_to_cache(&self, model: &Model, location: &str) -> Result<PathBuf, Box<dyn Error>> {
        let progress = &mut (self.create_progress)();
        match metainfer_download::fetch_from_store(location, &model.hub, progress)? {
            Some(directory) => Ok(directory),
            None => Ok(metainfer_download::resolve_model_directory(location, &model.hub, progress)?),
        }
    }

    #[cfg(not(feature = "fetch"))]
    fn download_to_cache(&self, _: &Model, _: &str) -> Result<PathBuf, Box<dyn Error>> {
        Err("this build has no `fetch` feature".into())
    }

    #[cfg(feature = "engine")]
    fn download_for_engine(&self, model: &Model) -> Result<(), LoadError> {
        let (location, options) = (model.location().unwrap_or_default(), &model.settings.options);
        let check_coverage = || Engine::check_before_download(&location, &self.get_plan_options(model));
        self.retry_if_uncovered(model, check_coverage)?;
        let download = |location: &str| {
            metainfer_download::resolve_model_directory(location, &options.hub, &mut (self.create_progress)())
        };
        download(&location)?;
        if let Some(draft_model) = options.draft_model.as_ref().filter(|_| options.speculate > 0) {
            download(draft_model)
                .map_err(|error| LoadError::InvalidOption { option: "draft_model", why: error.to_string() })?;
        }
        Ok(())
    }
}
