//! Sources of expected model outputs: transformers, a recording of it, another server, or the built-in engine.
//!
//! ```no_run
//! # mod metainfer_core { pub use {metainfer_util::StopFlag, metainfer_learning::reference}; }
//! use metainfer_core::StopFlag;
//! use metainfer_core::reference::{Reference, ReferenceOptions};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let reference = Reference::find("models/mine", &ReferenceOptions::from_env())?;
//! reference.record(&StopFlag::default())?.write("mine.json")?;
//! # Ok(())
//! # }
//! ```

mod built_in;
pub(crate) mod cases;
pub(crate) mod client;
mod error;
mod live;
pub(crate) mod prompts;
pub(crate) mod proxy_models;
mod recording;
mod remote;
pub(crate) mod target;
pub(crate) mod transformers;

use std::ffi::OsStr;
use std::fmt;
use std::path::{Path, PathBuf};

use metainfer_engine::EngineOptions;
use metainfer_knowledge::python;
use metainfer_server::ApiKey;
use metainfer_util::StopFlag;
use metainfer_util::secrets::remove_userinfo_and_query;

use self::built_in::BuiltInReference;
use self::cases::HeldOutCases;
use self::client::Client;
pub use self::error::ReferenceError;
use self::error::Result;
use self::live::LiveReference;
use self::proxy_models::TraceDataset;
pub use self::recording::Recording;
use self::target::ModelUnderTest;

/// Where to look for a reference. With nothing set, [`Reference::find`] looks for one by itself.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ReferenceOptions {
    /// A Python that has torch and transformers 5: the program, its `bin` directory, or its environment's root.
    pub python: Option<PathBuf>,
    /// A recorded file or a server. It takes precedence over `python`.
    pub source: Option<Source>,
    /// The key for a [`Source::Url`].
    pub api_key: Option<ApiKey>,
}

impl ReferenceOptions {
    /// The defaults, with `PYTHON_PATH` and `METAINFER_REFERENCE_API_KEY` where they are set and not empty.
    pub fn from_env() -> Self {
        let read = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        Self {
            python: read("PYTHON_PATH").map(PathBuf::from),
            source: None,
            api_key: read("METAINFER_REFERENCE_API_KEY").map(|key| ApiKey::new(&key.to_string_lossy())),
        }
    }
}

/// A reference that needs no Python.
#[derive(Clone, PartialEq, Eq, derive_more::Debug)]
#[non_exhaustive]
pub enum Source {
    /// A file that [`Recording::write`] made.
    File(PathBuf),
    /// An OpenAI-compatible server of the same model. It cannot prove a recipe.
    Url(#[debug("{:?}", remove_userinfo_and_query(_0))] String),
}

impl Source {
    /// A URL if `text` has a scheme, and otherwise a file.
    pub fn new(text: impl AsRef<OsStr>) -> Self {
        match text.as_ref().to_str() {
            Some(url) if url.contains("://") => Self::Url(url.into()),
            _ => Self::File(text.as_ref().into()),
        }
    }
}

/// The source of expected outputs for one model. `Display` gives its kind, with no path or address.
#[derive(derive_more::Debug, derive_more::Display)]
#[debug("Reference({backend})")]
#[display("{backend}")]
pub struct Reference {
    target: ModelUnderTest,
    backend: Backend,
}

enum Backend {
    Live(Box<LiveReference>),
    /// `file` is `None` for a shipped recording.
    Recorded {
        recording: Box<Recording>,
        file: Option<PathBuf>,
    },
    Server(Client),
    BuiltIn(Box<BuiltInReference>),
}

impl Reference {
    /// The reference for the model in `directory`: the one specified in `options`, or else the shipped recording of the
    /// same weights, or else transformers in the Python on `PATH`. Starting Python takes a few seconds.
    pub fn find(directory: impl AsRef<Path>, options: &ReferenceOptions) -> Result<Self, ReferenceError> {
        let target = ModelUnderTest::open(directory.as_ref())?;
        let recorded = |recording, file| Backend::Recorded { recording: Box::new(recording), file };
        let backend = match (&options.source, &options.python) {
            (Some(Source::File(path)), _) => {
                let recording = Recording::read_for_model(path, &target)?;
                recorded(recording, Some(std::path::absolute(path).map_err(ReferenceError::io("read", path))?))
            }
            (Some(Source::Url(url)), _) => Backend::Server(remote::create_client(url, options.api_key.as_ref())?),
            (None, Some(python)) => Backend::Live(Box::new(LiveReference::start(python)?)),
            (None, None) => match Recording::find_shipped(&target) {
                Some(recording) => recorded(recording, None),
                None => Backend::Live(Box::new(start_python_on_path()?)),
            },
        };
        Ok(Self { target, backend })
    }

    /// Like [`find`](Self::find), but always transformers: in `python`, or else in the Python on the path.
    pub fn transformers(directory: impl AsRef<Path>, python: Option<&Path>) -> Result<Self, ReferenceError> {
        let target = ModelUnderTest::open(directory.as_ref())?;
        let live = python.map_or_else(start_python_on_path, LiveReference::start)?;
        Ok(Self { target, backend: Backend::Live(Box::new(live)) })
    }

    /// The built-in engine, for a model covered by the recipes of `options` or the shipped ones. It needs no Python,
    /// and runs new prompts at f32 if that fits. Of the other options it uses only the device and the threads.
    pub fn own(directory: impl AsRef<Path>, options: &EngineOptions) -> Result<Self, ReferenceError> {
        let target = ModelUnderTest::open(directory.as_ref())?;
        Ok(Self { backend: Backend::BuiltIn(Box::new(BuiltInReference::new(&target, options)?)), target })
    }

    /// Whether a recipe can be learned from it and proved by it, which only transformers and its recordings can do.
    pub(crate) fn can_prove_recipe(&self) -> bool {
        matches!(self.backend, Backend::Live(_) | Backend::Recorded { .. })
    }

    /// False for a shipped recording, whose outputs are public.
    pub(crate) fn can_evaluate_agents(&self) -> bool {
        !matches!(self.backend, Backend::Recorded { file: None, .. })
    }

    /// Files with expected outputs, which candidates and agents must not read. Live outputs are never written to disk.
    pub(crate) fn list_held_out_files(&self) -> Vec<PathBuf> {
        if let Backend::Recorded { file: Some(file), .. } = &self.backend { vec![file.clone()] } else { Vec::new() }
    }

    /// All that learning and the gates need of this reference, for machines that have no Python.
    pub fn record(&self, stop: &StopFlag) -> Result<Recording, ReferenceError> {
        match &self.backend {
            Backend::Live(live) => live.record(&self.target, stop),
            Backend::Recorded { recording, .. } => Ok(Recording::clone(recording)),
            Backend::Server(_) | Backend::BuiltIn(_) => Err(ReferenceError::UrlCannotTeach),
        }
    }

    /// The traces for the recipe search. They are recorded once and cached.
    pub(crate) fn get_dataset(&self, stop: &StopFlag) -> Result<&TraceDataset> {
        match &self.backend {
            Backend::Live(live) => Ok(&live.record_proxy_models(&self.target, stop)?.0),
            Backend::Recorded { recording, .. } => Ok(&recording.0.dataset),
            Backend::Server(_) | Backend::BuiltIn(_) => Err(ReferenceError::UrlCannotTeach),
        }
    }

    /// The cases for the gates, on new prompts unless recorded. No model stays loaded afterwards.
    pub(crate) fn generate_held_out_cases(&self, with_proxy_models: bool, stop: &StopFlag) -> Result<HeldOutCases> {
        match &self.backend {
            Backend::Live(live) => Ok(live.generate_cases_and_config(&self.target, with_proxy_models, stop)?.0),
            Backend::Recorded { recording, .. } => Ok(recording.0.held_out.clone()),
            Backend::Server(client) => remote::generate_held_out_cases(client, &self.target, stop),
            Backend::BuiltIn(built_in) => built_in.generate_held_out_cases(&self.target, stop),
        }
    }

    pub(crate) fn get_target(&self) -> &ModelUnderTest {
        &self.target
    }

    /// Whether its outputs may become regression cases: they come from transformers, and the prompts are not reused.
    pub(crate) fn is_live(&self) -> bool {
        matches!(self.backend, Backend::Live(_))
    }

    pub(crate) fn get_server_client(&self) -> Option<&Client> {
        if let Backend::Server(client) = &self.backend { Some(client) } else { None }
    }
}

fn start_python_on_path() -> Result<LiveReference> {
    let mut failures = Vec::new();
    for name in python::NAMES {
        match LiveReference::start_program(name.into()) {
            Err(ReferenceError::Python { why: reason, .. }) => failures.push(format!("{name}: {reason}")),
            started => return started,
        }
    }
    Err(ReferenceError::Missing { why: failures.join("; ") })
}

impl fmt::Display for Backend {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Backend::Live(live) => write!(formatter, "transformers {}", live.version),
            Backend::Recorded { recording, file } => {
                let which = if file.is_none() { "the shipped" } else { "a" };
                write!(formatter, "{which} recording of transformers {}", recording.transformers_version())
            }
            Backend::Server(_) => formatter.write_str("another server"),
            Backend::BuiltIn(_) => formatter.write_str("the built-in engine"),
        }
    }
}
