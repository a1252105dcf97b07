//! Setup code shared by the CLI, the gateway and the bindings, so that they behave identically.

use std::path::{Path, PathBuf};

use metainfer_knowledge::race::{RaceError, RaceKind, Target};
use metainfer_knowledge::{KnowledgeError, Workspace, coverage, race};
use serde::Serialize;

use crate::gates::{Candidate, GateOptions};
use crate::reference::{Reference, ReferenceError, ReferenceOptions};
use crate::tuning::TuneError;
use crate::{evolution, tuning};

/// Adds the workspace's regression cases, scripts and recipes to `options`. Exports the scripts to `scripts_directory`.
pub fn add_workspace_gate_options(
    workspace: &Workspace,
    model_directory: &Path,
    label: &str,
    scripts_directory: &Path,
    options: &mut GateOptions,
) -> Result<(), RaceError> {
    let target = Target::of_model(model_directory, label, RaceKind::Recipe)?;
    let victories = race::victories(workspace, Some(target.model_type()))?;
    options.regression = victories.into_iter().map(|victory| victory.regression).collect();
    options.scripts = workspace.export_scripts(scripts_directory)?;
    options.workspace = Some(workspace.folder().into());
    options.hidden.extend(workspace.get_remote_directory());
    options.engine.recipes.extend(coverage::recipes(workspace)?);
    Ok(())
}

/// Selects Python from `explicit_path`, else the environment, else the workspace's environment file.
pub fn resolve_python(
    explicit_path: Option<PathBuf>,
    workspace: Option<&Workspace>,
) -> Result<Option<PathBuf>, KnowledgeError> {
    match (explicit_path.or(ReferenceOptions::from_env().python), workspace) {
        (None, Some(workspace)) => Ok(workspace.environment()?.python_path),
        (python, _) => Ok(python),
    }
}

/// Finds the reference. Without transformers, falls back to the built-in engine for an external server of a covered
/// model, and also returns the error that caused the fallback.
pub fn resolve_reference(
    model_directory: &Path,
    reference_options: &ReferenceOptions,
    candidate: &Candidate,
    options: &GateOptions,
) -> Result<(Reference, Option<ReferenceError>), ReferenceError> {
    match Reference::find(model_directory, reference_options) {
        Err(error @ (ReferenceError::Missing { .. } | ReferenceError::Python { .. }))
            if !matches!(candidate, Candidate::BuiltIn { .. }) =>
        {
            let Ok(fallback) = Reference::own(model_directory, &options.engine) else { return Err(error) };
            Ok((fallback, Some(error)))
        }
        found => Ok((found?, None)),
    }
}

/// Validates an output path before a long-running operation.
pub fn check_writable(file: &Path) -> Result<(), String> {
    if file.is_dir() || !std::path::absolute(file).is_ok_and(|path| path.parent().is_some_and(Path::is_dir)) {
        return Err(format!("cannot write {}: it must be a file in an existing directory", file.display()));
    }
    Ok(())
}

/// The learning and tuning status of this machine and its fleet.
#[derive(Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Status {
    #[serde(flatten)]
    pub race: evolution::Status,
    pub tuning: tuning::Status,
    pub machine: String,
    pub workspace: String,
    pub remote: String,
    /// The sync error, if any. The other fields may then be stale.
    pub remote_error: Option<String>,
    pub queued: usize,
}

impl Status {
    pub fn collect(workspace: &Workspace, sync: bool) -> Result<Self, TuneError> {
        let remote_error = match sync.then(|| workspace.sync()) {
            Some(Err(error @ (KnowledgeError::Unreachable { .. } | KnowledgeError::Refused { .. }))) => {
                Some(error.to_string())
            }
            synced => synced.transpose().map(|_| None)?,
        };
        Ok(Self {
            race: evolution::status(workspace)?,
            tuning: tuning::status(workspace)?,
            machine: workspace.machine_id().into(),
            workspace: workspace.folder().to_string_lossy().into(),
            remote: workspace.shown_remote(),
            remote_error,
            queued: workspace.queued()?,
        })
    }
}
