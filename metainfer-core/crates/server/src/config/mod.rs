//! The config file: where a gateway listens, and the models behind it.

mod deserializer;
#[doc(hidden)]
pub mod document;
#[cfg(feature = "engine")]
mod engine;
mod file;
mod model;
mod reader;
#[cfg(test)]
mod tests;

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use metainfer_model::Progress;

#[cfg(feature = "engine")]
pub(crate) use self::engine::Settings;
#[doc(hidden)]
pub use self::model::{Model, Runner};
pub(crate) use self::model::{PATH_PLACEHOLDER, uses_path};
use self::reader::Reader;
use crate::ServerOptions;

/// Creates the progress callback of one load.
pub(crate) type ProgressFactory = fn() -> Box<dyn FnMut(Progress)>;

/// A config file that has been read and checked. Its public fields may be changed before it is served.
#[derive(Clone)]
#[non_exhaustive]
pub struct Config {
    /// The address, the keys, the limits, and the policy of each model that has none of its own.
    pub server: ServerOptions,
    /// Whether a request that names a model goes to that model. If not, all go to the active one.
    pub on_demand: bool,
    /// How long a load waits for an evicted model's running requests before it fails.
    pub drain_timeout: Duration,
    /// Its recipes and tuned settings serve the models of the built-in engine. No constructor sets it.
    #[cfg(feature = "workspace")]
    pub workspace: Option<metainfer_knowledge::Workspace>,
    /// In the file's order.
    #[doc(hidden)]
    pub models: Vec<Model>,
    #[doc(hidden)]
    pub default_model: usize,
    #[doc(hidden)]
    pub watcher: ProgressFactory,
}

impl Config {
    /// Reads a TOML file, whose relative paths start from its directory. Keys come from the variables that it names, and
    /// what it leaves unset is as each `from_env` has it.
    pub fn from_file_and_env(file: impl AsRef<Path>) -> Result<Self, ConfigError> {
        Self::from_file_over(file.as_ref(), None, None)
    }

    /// Reads no environment: `variables` gives those that `api_key_env` names, `HOME` for `~`, and `PATH` to find vLLM.
    pub fn from_text(
        text: &str,
        directory: impl AsRef<Path>,
        variables: impl Fn(&str) -> Option<String>,
    ) -> Result<Self, ConfigError> {
        Reader::new(text, directory.as_ref(), &variables).read()
    }

    /// The models' names, in the file's order.
    pub fn model_names(&self) -> impl Iterator<Item = &str> {
        self.models.iter().map(|model| model.name.as_str())
    }

    /// With a `key` for clients, the variable that the file names for one need not be set.
    /// The text comes from `snapshot` if there is one, and relative paths still start from the directory of `file`.
    #[doc(hidden)]
    pub fn from_file_over(
        file: &Path,
        snapshot: Option<&Path>,
        key: Option<super::ApiKey>,
    ) -> Result<Self, ConfigError> {
        let read = || {
            let unreadable = |cause| ConfigError::new(None, format!("cannot read it: {cause}"));
            let (text, path) = (metainfer_util::text::read(snapshot.unwrap_or(file)), std::path::absolute(file));
            let (text, path) = (text.map_err(unreadable)?, path.map_err(unreadable)?);
            Reader::from_env(&text, path.parent().unwrap_or(&path), key).read()
        };
        read().map_err(|error| ConfigError { file: Some(file.to_owned()), ..error })
    }

    pub(super) fn new(server: ServerOptions, models: Vec<Model>) -> Self {
        Self {
            server,
            on_demand: true,
            drain_timeout: Duration::from_secs(300),
            #[cfg(feature = "workspace")]
            workspace: None,
            models,
            default_model: 0,
            watcher: || Box::new(drop),
        }
    }
}

/// Prints only model names, since a command or URL may contain a key.
impl fmt::Debug for Config {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.model_names().collect();
        formatter.debug_struct("Config").field("server", &self.server).field("models", &names).finish_non_exhaustive()
    }
}

/// A config error and its location.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{}{}: {why}",
    file.as_ref().map_or("the config".into(), |file| file.to_string_lossy()),
    line.map(|line| format!(", line {line}")).unwrap_or_default()
)]
pub struct ConfigError {
    /// The file, unless the config was given as text.
    pub file: Option<PathBuf>,
    /// The line, counted from 1, if one is at fault.
    pub line: Option<usize>,
    /// What is wrong.
    pub why: String,
}

impl ConfigError {
    fn new(line: Option<usize>, why: String) -> Self {
        Self { file: None, line, why }
    }
}
