//! `metainfer knowledge export`: exports the server that won a model's race, for review.

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use clap::Args;
use metainfer_download::{HubOptions, fetch_headers};
use metainfer_knowledge::race::{RaceKind, Target, Victory};
use metainfer_knowledge::{Source, Workspace, race};
use serde_json::json;

use crate::output::{Output, log};

#[derive(Args)]
pub struct Export {
    /// A model directory, a Hugging Face id, or a cos:// or s3:// URL
    #[arg(value_name = "MODEL")]
    model: String,
    /// A new or empty directory
    #[arg(value_name = "DIR")]
    directory: PathBuf,
}

impl Export {
    pub fn run(self, workspace: &Workspace, output: Output) -> Result<()> {
        let (victory, source) = find_winning_server(Some(workspace), &self.model, &HubOptions::from_env())?;
        source.write(&self.directory)?;
        let (digest, files) = (source.digest(), source.paths().collect::<Vec<_>>());
        let (directory, machine) = (self.directory.to_string_lossy(), victory.machine.escape_debug());
        let document = json!({"victory": victory.name, "machine": victory.machine, "folder": directory, "digest": digest, "files": files});
        output.emit(
            &document,
            format_args!(
                "{}\nWrote the server of {machine} to {directory}, and ran nothing. To serve it once you have read it, run \
                 `metainfer serve` on the model with\n    --engine --approve {digest}",
                files.join("\n")
            ),
        )
    }
}

/// Returns the target of the server race for `model`, without downloading weights.
pub fn resolve_target(model: &str, hub: &HubOptions) -> Result<Target> {
    Ok(Target::of_model(&fetch_headers(model, hub)?.path, model, RaceKind::Server)?)
}

/// Syncs first, since the victory may have been revoked.
pub fn find_winning_server(workspace: Option<&Workspace>, model: &str, hub: &HubOptions) -> Result<(Victory, Source)> {
    let target = resolve_target(model, hub)?;
    let sync_and_find = |workspace: &Workspace| {
        if let Err(error) = workspace.sync() {
            log(format_args!("warning: using the last pulled state: {error}"));
        }
        race::winning_server(workspace, &target)
    };
    let found = workspace.map(sync_and_find).transpose()?.flatten();
    found.ok_or_else(|| anyhow!("no server has won for {model}; `metainfer learn --engine --agent NAME` races for one"))
}
