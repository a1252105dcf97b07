//! The `--workspace` argument, and the commands `init`, `join` and `doctor`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use metainfer_knowledge::{Check, CheckStatus, InitOptions, KnowledgeError, Workspace, WorkspaceOptions};
use serde_json::json;

use crate::output::{Exit, Output};

#[derive(Args)]
pub struct WorkspaceArg {
    /// A directory created by `join` [default: METAINFER_WORKSPACE, the enclosing workspace, or one in METAINFER_HOME]
    #[arg(long, value_name = "DIR", global = true)]
    workspace: Option<PathBuf>,
}

impl WorkspaceArg {
    pub fn resolve_options(&self) -> WorkspaceOptions {
        let mut options = WorkspaceOptions::from_env();
        options.folder = self.workspace.clone().or(options.folder);
        options
    }

    /// For commands that also work without a workspace.
    #[cfg(feature = "engine")]
    pub fn open_optional(&self) -> Result<Option<Workspace>> {
        Ok(metainfer_knowledge::loading::open_optional_workspace(&self.resolve_options())?)
    }

    /// Returns `argument`, or `MODEL_DIR` from the environment or the workspace. Prints a usage error if none is set.
    #[cfg(feature = "learn")]
    pub fn resolve_model(&self, argument: Option<&str>, output: Output) -> Result<Option<String>> {
        let explicit_model =
            argument.map(String::from).or_else(|| std::env::var("MODEL_DIR").ok().filter(|path| !path.is_empty()));
        if explicit_model.is_some() {
            return Ok(explicit_model);
        }
        let environment =
            self.resolve_options().open_existing()?.map(|workspace| workspace.environment()).transpose()?;
        let model = environment.and_then(|environment| environment.model_dir);
        if model.is_none() {
            output.report_error(&anyhow::anyhow!(
                "pass a MODEL, or set MODEL_DIR in the environment or in .env_agent_infer"
            ));
        }
        Ok(model.map(|path| path.to_string_lossy().into_owned()))
    }

    /// Creates the default workspace on first use.
    pub fn open(&self) -> Result<Workspace, KnowledgeError> {
        self.resolve_options().open()
    }
}

#[derive(Args)]
pub struct Init {
    /// A new directory, or the URL of an empty git repository
    remote: String,
    /// Import the files of an existing project, except ignored and machine-specific ones
    #[arg(long, value_name = "DIR")]
    from: Option<PathBuf>,
}

impl Init {
    pub fn run(self, output: Output) -> Result<()> {
        let mut options = InitOptions::default();
        options.from = self.from;
        options.timeout = WorkspaceOptions::from_env().timeout;
        let report = metainfer_knowledge::init(&self.remote, &options)?;
        let hint = "On each machine, run: metainfer join REMOTE DIR --machine-id ID";
        output.emit(&json!(report), format_args!("Created {} with {} files.\n{hint}", report.remote, report.files))
    }
}

#[derive(Args)]
pub struct Join {
    /// The knowledge repository: a path, or an address such as user@host:knowledge.git
    remote: String,
    /// This machine's workspace. Existing files are kept
    #[arg(value_name = "DIR")]
    directory: PathBuf,
    /// A name for this machine, unique in the fleet
    #[arg(long, value_name = "ID", allow_hyphen_values = true)]
    machine_id: String,
}

impl Join {
    pub fn run(self, output: Output) -> Result<()> {
        let workspace = WorkspaceOptions::from_env().join(&self.remote, &self.directory, &self.machine_id)?;
        let (directory, id, remote) =
            (workspace.folder().to_string_lossy(), workspace.machine_id(), workspace.shown_remote());
        let commit = workspace.snapshot()?;
        let document = json!({"workspace": directory, "machine_id": id, "remote": remote, "commit": commit.id()});
        let hint = "Run other commands inside it, pass it as --workspace, or set METAINFER_WORKSPACE.";
        output.emit(&document, format_args!("{directory} has joined {remote} as {id}.\n{hint}"))
    }
}

#[derive(Args)]
pub struct Doctor {
    #[command(flatten)]
    workspace: WorkspaceArg,
}

impl Doctor {
    pub fn run(self, output: Output) -> Result<Exit> {
        let checks = self.workspace.open()?.doctor();
        let passed = checks.iter().all(|check| check.status != CheckStatus::Failed);
        let lines: Vec<_> = checks.iter().map(format_check).collect();
        let exit = if passed { Exit::Success } else { Exit::Failure };
        output.finish(&json!({"passed": passed, "checks": checks}), lines.join("\n"), exit)
    }
}

fn format_check(check: &Check) -> String {
    let status = match check.status {
        CheckStatus::Ok => "ok",
        CheckStatus::Warning => "warning",
        _ => "FAILED",
    };
    format!("{status:8} {:14} {}", check.name, check.detail)
}
