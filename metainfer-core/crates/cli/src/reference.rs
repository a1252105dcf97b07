//! `metainfer reference`: records the outputs of transformers, for machines without Python.

use std::path::PathBuf;

use anyhow::{Error, Result};
use clap::Args;
use metainfer_download::HubOptions;
use metainfer_learning::reference::Reference;
use metainfer_learning::setup;
use serde_json::json;

use crate::model::locate_model;
use crate::output::{Output, log};
use crate::signals;
use crate::workspace::WorkspaceArg;

#[derive(Args)]
pub struct Record {
    /// A model directory, a Hugging Face id, or a cos:// or s3:// URL
    #[arg(value_name = "MODEL")]
    model: String,
    /// Where to write the recording
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// A Python with torch and transformers, or its directory [default: PYTHON_PATH, or the Python on PATH]
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,
    /// Use only cached files, like HF_HUB_OFFLINE=1
    #[arg(long)]
    offline: bool,
    #[command(flatten)]
    workspace: WorkspaceArg,
}

impl Record {
    pub fn run(self, output: Output) -> Result<()> {
        setup::check_writable(&self.out).map_err(Error::msg)?;
        let mut hub = HubOptions::from_env();
        hub.offline |= self.offline;
        let python = setup::resolve_python(self.python, self.workspace.resolve_options().open_existing()?.as_ref())?;
        let reference = Reference::transformers(locate_model(&self.model, &hub)?, python.as_deref())?;
        log(format_args!("Running {reference} on the model and a few dozen proxy models. It may take minutes"));
        let recording = reference.record(&signals::stop_on_signal()?)?;
        recording.write(&self.out)?;

        let (path, case_count, proxy_count) =
            (self.out.to_string_lossy(), recording.case_count(), recording.twin_count());
        let version = recording.transformers_version();
        let document = json!({"file": path, "transformers": version, "cases": case_count, "twins": proxy_count});
        output.emit(
            &document,
            format_args!("Wrote {path}, with {case_count} cases and {proxy_count} held-out proxy models."),
        )
    }
}
