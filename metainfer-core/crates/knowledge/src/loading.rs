//! Loading a model with a workspace's recipes and tuned settings.

use std::path::Path;

use metainfer_engine::{Engine, EngineOptions, LoadError};
use metainfer_model::Progress;

use crate::tuned::winners::{self, Tuned};
use crate::{KnowledgeError, Workspace, WorkspaceOptions, coverage};

/// Creates no workspace, and ignores a broken default one, since a shipped architecture needs none.
pub fn open_optional_workspace(options: &WorkspaceOptions) -> Result<Option<Workspace>, KnowledgeError> {
    match options.open_existing() {
        Err(error) if options.folder.is_none() => {
            tracing::warn!("going on without the default workspace: {error}");
            Ok(None)
        }
        opened => opened,
    }
}

/// Loads with the workspace's recipes, and with the settings that tuning found where nobody has chosen otherwise.
/// `explicit` names the options that the user has set, and `None` leaves all tuned settings out.
pub fn load(
    workspace: Option<&Workspace>,
    model: &str,
    options: &EngineOptions,
    explicit: Option<&[&str]>,
    mut progress: impl FnMut(Progress),
) -> Result<(Engine, Option<Tuned>), LoadError> {
    if let (Some(workspace), Some(explicit)) = (workspace, explicit)
        && winners::has_records(workspace)
        && let headers = metainfer_download::fetch_headers(model, &options.hub)?
        && let Some(tuned) = find_tuned_settings(workspace, &headers.path, options, explicit)
    {
        let mut options = options.clone();
        let applied = tuned.settings.apply(&mut options);
        let reason = match applied.map(|()| coverage::load(Some(workspace), model, &options, &mut progress)) {
            Ok(Ok(engine)) => return Ok((engine, Some(tuned))),
            Ok(Err(error @ (LoadError::InvalidOption { .. } | LoadError::DoesNotFit(_)))) => error.to_string(),
            Ok(Err(error)) => return Err(error),
            Err(error) => error.to_string(),
        };
        tracing::warn!("going on without the tuned settings {}: {reason}", tuned.settings);
    }
    Ok((coverage::load(workspace, model, options, progress)?, None))
}

fn find_tuned_settings(
    workspace: &Workspace,
    directory: &Path,
    options: &EngineOptions,
    explicit: &[&str],
) -> Option<Tuned> {
    let set = [
        options.threads.map(|_| "threads"),
        options.max_batch.map(|_| "max_batch"),
        options.kernels.as_ref().map(|_| "kernels"),
        options.gpu_tiling.map(|_| "gpu_tiling"),
        options.gpu_tiling_variable.as_ref().map(|_| "gpu_tiling"),
    ];
    let set: Vec<_> = set.into_iter().flatten().collect();
    let mut tuned = winners::best(workspace, directory, options)?;
    tuned.settings = tuned.settings.without(explicit).without(&set);
    Some(tuned).filter(|tuned| !tuned.settings.is_empty())
}
