//! Operations on a rented machine: downloading a model, and starting or stopping its background server.

use std::ffi::OsString;

use metainfer_cli::options::{DirectoryOverride, UpOverrides};
use metainfer_cloud::up;
use metainfer_download::{Fetched, Progress};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::options::{FetchOptions, WithModel};
use super::runtime::operation::operations;
use super::values::{FilePath, set_field};
use super::{Error, Job, Result};

operations! {
    "fetch": Graceful => fetch_model,
    "up": Graceful => start_server,
    "down": Graceful => stop_server,
}

#[derive(Deserialize, JsonSchema)]
struct FetchArguments {
    out: Option<FilePath>,
    #[serde(rename = "...fetch")]
    fetch: FetchOptions,
}

fn fetch_model(job: &Job, WithModel { model, options: arguments }: WithModel<FetchArguments>) -> Result<Fetched> {
    let mut options = metainfer_download::FetchOptions::default();
    set_field(&mut options.out, arguments.out);
    options.hub = arguments.fetch.hub.resolve();
    let report = |progress: Progress| {
        job.report_progress("fetch", format_args!("{} of {} bytes", progress.done, progress.total), json!(progress));
    };
    Ok(metainfer_download::fetch(&model, &options, report, job.stop_flag())?)
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct UpOptions {
    #[schemars(skip)]
    model: Option<String>,
    /// The command line that runs `metainfer`.
    #[schemars(skip)]
    command: Vec<String>,
    #[serde(rename = "...overrides")]
    overrides: UpOverrides,
    #[serde(rename = "...fetch")]
    fetch: FetchOptions,
}

// A result together with its `Display` text. A doc comment would describe each generated type that uses this.
#[derive(Serialize, JsonSchema)]
pub(super) struct WithSummary<T> {
    #[serde(flatten)]
    result: T,
    /// A human-readable summary.
    #[serde(rename = "receipt")]
    summary: String,
}

impl<T: ToString> WithSummary<T> {
    pub fn new(result: T) -> Self {
        Self { summary: result.to_string(), result }
    }
}

fn start_server(job: &Job, arguments: UpOptions) -> Result<WithSummary<up::Receipt>> {
    let (source, mut options) = arguments.overrides.resolve(arguments.model).map_err(Error::invalid)?;
    options.command = arguments.command.into_iter().map(OsString::from).collect();
    options.hub = arguments.fetch.hub.resolve();
    let report = |progress: up::Progress| {
        let data = json!(progress);
        job.report_progress(data["event"].as_str().unwrap_or_default(), progress, &data);
    };
    Ok(WithSummary::new(up::up(&source, &options, report, job.stop_flag())?))
}

fn stop_server(job: &Job, directory: DirectoryOverride) -> Result<Option<u32>> {
    Ok(up::down(directory.resolve(), job.stop_flag())?)
}
