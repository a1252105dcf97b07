//! The four gates that verify a candidate. The harness starts it, accesses it only over HTTP, and keeps the expected
//! outputs.
//!
//! ```no_run
//! # mod metainfer_core { pub use {metainfer_util::StopFlag, metainfer_learning::gates, metainfer_learning::reference}; }
//! use metainfer_core::StopFlag;
//! use metainfer_core::gates::{self, Candidate, GateOptions};
//! use metainfer_core::reference::{Reference, ReferenceOptions};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let reference = Reference::find("models/mine", &ReferenceOptions::from_env())?;
//! let candidate = Candidate::Url("http://127.0.0.1:8000".into());
//! let report = gates::run("models/mine", &candidate, &reference, &GateOptions::default(), &StopFlag::default(), |_| {})?;
//! println!("{report}");
//! # Ok(())
//! # }
//! ```

mod candidate;
mod candidate_sandbox;
mod compare;
mod consistency;
mod contracts;
mod correctness;
mod regression;
mod report;
mod review;
mod runner;
mod scripts;
pub mod timing;
mod tolerance;

use std::path::PathBuf;
use std::time::Duration;

use metainfer_engine::EngineOptions;
use metainfer_model::{ModelError, Recipe};
use metainfer_server::ApiKey;
use metainfer_util::secrets::remove_userinfo_and_query;
use serde_json::Value;

pub(crate) use self::candidate::RunningCandidate;
pub use self::report::{Check, Gate, GateResult, Outcome, Report};
pub use self::runner::run;
use crate::reference::client;
use crate::sandbox::{Sandbox, SandboxError};

/// The server under test.
#[derive(Clone, derive_more::Debug)]
#[non_exhaustive]
pub enum Candidate {
    /// The built-in engine, served in this process on loopback.
    #[debug("BuiltIn({:?})", recipes.iter().map(Recipe::name).collect::<Vec<_>>())]
    BuiltIn {
        /// Tried in order, before the shipped recipes. The first that covers the model is verified.
        recipes: Vec<Recipe>,
    },
    /// A directory with an executable `serve.sh`, which is started as `serve.sh PORT` with `MODEL_DIR` set.
    /// It runs in a copy, in the sandbox, so the directory is left as it was.
    Folder(PathBuf),
    /// An OpenAI-compatible server that is running already.
    Url(#[debug("{:?}", remove_userinfo_and_query(_0))] String),
}

/// How the gates are run. No option loosens a tolerance.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GateOptions {
    /// Options of the built-in engine; its `recipes` come after the candidate's. With
    /// [`Auto`](metainfer_engine::Precision::Auto) it runs at f32 if that fits in memory. For any other candidate,
    /// `precision` selects the tolerance.
    pub engine: EngineOptions,
    /// For L2: the [`Report::regression`] of each earlier winning candidate for this architecture.
    pub regression: Vec<Value>,
    /// For L0: the team's own checks, from
    /// [`Workspace::export_scripts`](metainfer_knowledge::Workspace::export_scripts).
    /// The executable ones are run.
    pub scripts: Vec<PathBuf>,
    /// The sandbox for a [`Candidate::Folder`].
    pub sandbox: Sandbox,
    /// Paths hidden from a [`Candidate::Folder`], besides the reference's outputs, credentials and other engines.
    pub hidden: Vec<PathBuf>,
    /// A workspace's directory, whose notes, private files and linked engines a [`Candidate::Folder`] may not read.
    pub workspace: Option<PathBuf>,
    /// Also hides engine executables, including MetaInfer, from a [`Candidate::Folder`]. Both loops set it.
    pub stands_alone: bool,
    /// The Python that a [`Candidate::Folder`] finds as `$PYTHON` and first on its path: the program, its `bin`
    /// directory, or its environment's root. By default the candidate inherits the one in `PYTHON_PATH`.
    pub python: Option<PathBuf>,
    /// The API key for a [`Candidate::Url`].
    pub api_key: Option<ApiKey>,
    /// Timeout for a candidate to load its model.
    pub start_timeout: Duration,
    /// Timeout for one request or one script.
    pub request_timeout: Duration,
}

impl Default for GateOptions {
    fn default() -> Self {
        Self {
            engine: EngineOptions::default(),
            regression: Vec::new(),
            scripts: Vec::new(),
            sandbox: Sandbox::default(),
            hidden: Vec::new(),
            workspace: None,
            stands_alone: false,
            python: None,
            api_key: None,
            start_timeout: Duration::from_secs(600),
            request_timeout: client::DEFAULT_REQUEST_TIMEOUT,
        }
    }
}

/// Progress of a gate run.
#[derive(Clone, Debug)]
pub enum Progress {
    /// The reference is generating outputs for the held-out prompts.
    AskingReference,
    /// A gate has begun.
    Started(Gate),
    /// A gate has given its verdict.
    Finished(GateResult),
}

/// An error that prevents a verdict. A fault of the candidate or the reference is reported as a failed gate instead.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum GateError {
    /// The model's directory could not be read.
    #[error(transparent)]
    Model(#[from] ModelError),
    /// The reference belongs to another model.
    #[error("the reference was found for another model than the one in {}", .0.display())]
    OtherModel(PathBuf),
    /// The sandbox is unavailable for a directory candidate.
    #[error(transparent)]
    Sandbox(#[from] SandboxError),
    /// The stop flag was set.
    #[error("stopped before the gates had given a verdict")]
    Stopped,
}
