//! `metainfer verify`: runs the gates on the built-in engine, a candidate directory or a running server.

use anyhow::{Result, anyhow};
use clap::Args;
use metainfer_learning::gates::Progress;
use metainfer_learning::reference::ReferenceError;
use metainfer_learning::{gates, setup};
use serde_json::json;

use crate::model::{Model, locate_model};
use crate::options::{GateOverrides, VerificationOverrides};
use crate::output::{Exit, Output, log};
use crate::signals;

#[derive(Args)]
pub struct Verify {
    #[command(flatten)]
    overrides: GateOverrides,
    #[command(flatten)]
    verification: VerificationOverrides,
    #[command(flatten)]
    model: Model,
}

impl Verify {
    pub fn run(self, output: Output) -> Result<Exit> {
        let (candidate, mut options) = self.overrides.resolve(&self.verification)?;
        options.engine = self.model.flags.resolve();
        let workspace = self.model.workspace.resolve_options().open_existing()?;
        let directory = locate_model(&self.model.name, &options.engine.hub)?;

        let scripts = tempfile::tempdir().map_err(|error| anyhow!("cannot create a temporary directory: {error}"))?;
        if let Some(workspace) = &workspace {
            setup::add_workspace_gate_options(workspace, &directory, &self.model.name, scripts.path(), &mut options)?;
        }
        let mut reference_options = self.verification.resolve_reference();
        reference_options.python = setup::resolve_python(reference_options.python, workspace.as_ref())?;
        options.python.clone_from(&reference_options.python);
        let (reference, reference_error) =
            setup::resolve_reference(&directory, &reference_options, &candidate, &options)?;
        match reference_error {
            Some(ReferenceError::Python { python, why: reason, .. }) => {
                log(format_args!("{} cannot run transformers ({reason})", python.display()));
            }
            Some(_) => log("No Python on the path has transformers"),
            None => {}
        }

        let on_progress = |progress| match progress {
            Progress::AskingReference => log(format_args!("Asking {reference}")),
            Progress::Started(gate) => log(format_args!("Running {gate}")),
            _ => {}
        };
        let report =
            gates::run(&directory, &candidate, &reference, &options, &signals::stop_on_signal()?, on_progress)?;
        let mut document = json!(report);
        // The regression data is only for victory records, and is many kilobytes long.
        document.as_object_mut().map(|fields| fields.shift_remove("regression"));
        output.finish(&document, &report, if report.passed { Exit::Success } else { Exit::Rejected })
    }
}
