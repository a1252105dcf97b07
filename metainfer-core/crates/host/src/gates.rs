//! Running the gates, and recording a reference for them.

use metainfer_cli::options::{GateOverrides, VerificationOverrides};
use metainfer_learning::gates::{self, Progress, Report};
use metainfer_learning::reference::Reference;
use metainfer_learning::setup;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::options::{EngineOptions, FetchOptions, WithModel, WorkspaceChoice};
use super::runtime::operation::operations;
use super::values::{FilePath, Secret, set_field};
use super::{Error, Job, Result, error};

operations! {
    "gates.run": Graceful => run_gates,
    "reference.record": Graceful => record_reference,
}

/// The options that the gates and both loops share.
#[derive(Deserialize, JsonSchema)]
pub(super) struct VerificationOptions {
    #[serde(rename = "...overrides")]
    pub overrides: VerificationOverrides,
    #[serde(default)]
    pub engine: EngineOptions,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct GateOptions {
    #[serde(rename = "...overrides")]
    overrides: GateOverrides,
    /// The key of the server at `url`, instead of METAINFER_API_KEY.
    api_key: Option<Secret>,
    #[serde(rename = "...verification")]
    verification: VerificationOptions,
    #[serde(rename = "...workspace")]
    workspace: WorkspaceChoice,
}

fn run_gates(job: &Job, WithModel { model, options: arguments }: WithModel<GateOptions>) -> Result<Report> {
    let VerificationOptions { overrides: verification, engine } = arguments.verification;
    let (candidate, mut options) = arguments.overrides.resolve(&verification).map_err(Error::invalid)?;
    set_field(&mut options.api_key, arguments.api_key);
    options.engine = engine.resolve();

    let workspace = arguments.workspace.open(job)?;
    let directory = job.locate_model(&model, &options.engine.hub)?;
    let scripts = tempfile::tempdir()
        .map_err(|cause| Error::new(error::IO, format_args!("cannot create a temporary directory: {cause}")))?;
    if let Some(workspace) = &workspace {
        setup::add_workspace_gate_options(workspace, &directory, &model, scripts.path(), &mut options)?;
    }
    let mut reference_options = verification.resolve_reference();
    reference_options.python = setup::resolve_python(reference_options.python, workspace.as_ref())?;
    options.python.clone_from(&reference_options.python);
    let (reference, _) = setup::resolve_reference(&directory, &reference_options, &candidate, &options)?;
    Ok(gates::run(&directory, &candidate, &reference, &options, job.stop_flag(), |progress| match progress {
        Progress::AskingReference => job.report_progress("asking_reference", format_args!("querying {reference}"), ()),
        Progress::Started(gate) => job.report_progress("started", format_args!("running {gate}"), gate),
        Progress::Finished(result) => job.report_progress("finished", &result, &result),
    })?)
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct RecordOptions {
    #[schemars(skip)]
    out: FilePath,
    /// A Python interpreter with torch and transformers.
    python: Option<FilePath>,
    #[serde(rename = "...fetch")]
    fetch: FetchOptions,
    #[serde(rename = "...workspace")]
    workspace: WorkspaceChoice,
}

/// A recording of a model's reference outputs.
#[derive(Serialize, JsonSchema)]
pub(super) struct Recording {
    file: FilePath,
    /// The version of transformers.
    transformers: String,
    cases: usize,
    /// The number of proxy models that were traced.
    #[serde(rename = "twins")]
    proxy_model_count: usize,
}

fn record_reference(job: &Job, WithModel { model, options }: WithModel<RecordOptions>) -> Result<Recording> {
    setup::check_writable(&options.out.0).map_err(Error::invalid)?;
    let python = setup::resolve_python(options.python.map(|path| path.0), options.workspace.open(job)?.as_ref())?;
    let directory = job.locate_model(&model, &options.fetch.hub.resolve())?;
    let recording = Reference::transformers(directory, python.as_deref())?.record(job.stop_flag())?;
    recording.write(&options.out.0)?;
    Ok(Recording {
        file: options.out,
        transformers: recording.transformers_version().into(),
        cases: recording.case_count(),
        proxy_model_count: recording.twin_count(),
    })
}
