//! The `MODEL` argument and the engine flags: loads or downloads the model and displays progress.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use indicatif::{HumanBytes, ProgressBar};
use metainfer_download::HubOptions;
use metainfer_engine::{Engine, EngineOptions, EngineOverrides, LoadError};
use metainfer_knowledge::tuned::winners::Tuned;
use metainfer_knowledge::{Workspace, coverage};
use metainfer_model::{ModelError, Progress};

use crate::output::{BYTE_COUNTER, log, new_progress_bar};
use crate::workspace::WorkspaceArg;

#[derive(Args)]
#[command(next_help_heading = "Engine")]
pub struct EngineFlags {
    #[command(flatten)]
    overrides: EngineOverrides,
    /// Use only cached files, like HF_HUB_OFFLINE=1
    #[arg(long)]
    offline: bool,
}

impl EngineFlags {
    pub fn resolve(&self) -> EngineOptions {
        let mut options = EngineOptions::from_env();
        self.apply(&mut options);
        options
    }

    /// Overwrites the options whose flags were passed.
    pub fn apply(&self, options: &mut EngineOptions) {
        self.overrides.apply(options);
        options.hub.offline |= self.offline;
    }

    /// The names of the options whose flags were passed, which take precedence over tuned settings.
    pub fn list_explicit_names(&self) -> Vec<&'static str> {
        self.overrides.list_names()
    }
}

#[derive(Args)]
pub struct Model {
    /// A model directory, a Hugging Face id, or a cos:// or s3:// URL
    #[arg(value_name = "MODEL")]
    pub name: String,
    #[command(flatten, next_help_heading = None)]
    pub workspace: WorkspaceArg,
    #[command(flatten)]
    pub flags: EngineFlags,
    /// Ignore the settings that `tune` found for this model and hardware
    #[arg(long, help_heading = "Engine")]
    pub no_tuned: bool,
}

impl Model {
    pub fn load(&self, options: &EngineOptions) -> Result<Engine> {
        Ok(self.load_with(self.workspace.open_optional()?.as_ref(), options)?)
    }

    /// Applies tuned settings, except those that a flag overrides.
    pub fn load_with(&self, workspace: Option<&Workspace>, options: &EngineOptions) -> Result<Engine, LoadError> {
        let explicit_names = (!self.no_tuned).then(|| self.flags.list_explicit_names());
        let (engine, tuned) = metainfer_knowledge::loading::load(
            workspace,
            &self.name,
            options,
            explicit_names.as_deref(),
            track_progress(),
        )?;
        if let Some(Tuned { settings, machine, round, goal, .. }) = tuned {
            log(format_args!("Using {settings}, tuned for {goal} by {machine} in {round}; --no-tuned ignores them"));
        }
        Ok(engine)
    }
}

/// Returns the model's directory, downloading it if needed. Call it before installing signal handlers: a download does
/// not check the stop flag, and resumes after a kill.
pub fn locate_model(model: &str, hub: &HubOptions) -> Result<PathBuf, ModelError> {
    Ok(coverage::check(model, &[], hub, track_progress())?.folder)
}

/// Shows one bar at a time: for the file that is downloading, then for the weights. Dropping the callback clears it.
pub fn track_progress() -> impl FnMut(Progress) + Send {
    let mut current: Option<ProgressBar> = None;
    move |progress| {
        let (label, counter, done, total) = match &progress {
            Progress::Download { file, done, total } => (format!("Downloading {file}"), BYTE_COUNTER, *done, *total),
            Progress::Weights { done, total } => ("Loading weights".into(), "{pos}/{len}", *done as u64, *total as u64),
        };
        current.take_if(|bar| bar.message() != label);
        let bar = current.get_or_insert_with(|| {
            let bar = new_progress_bar(label, counter);
            // A log file has no progress bar, and a long gap would look like a hang.
            if bar.is_hidden() && matches!(progress, Progress::Download { .. }) {
                log(format_args!("{} ({})", bar.message(), HumanBytes(total)));
            }
            bar
        });
        bar.update(|state| {
            state.set_len(total);
            state.set_pos(done);
        });
    }
}
