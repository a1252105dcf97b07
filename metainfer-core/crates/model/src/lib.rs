//! Reads a model directory: config, weights, tokenizer and chat template. Also defines recipes.

#![deny(unsafe_code)]

// `tests/common/recorded_logits.rs` refers to this crate by name.
#[cfg(test)]
extern crate self as metainfer_model;

#[doc(hidden)]
pub mod checkpoint;
#[doc(hidden)]
pub mod config;
#[doc(hidden)]
pub mod conversation;
#[cfg(feature = "engine")]
#[doc(hidden)]
mod directory;
mod error;
#[doc(hidden)]
pub mod files;
#[doc(hidden)]
pub mod names;
#[doc(hidden)]
pub mod recipe;
#[cfg(feature = "engine")]
#[doc(hidden)]
mod template;
#[cfg(all(test, feature = "engine"))]
mod tests;
#[cfg(feature = "engine")]
#[doc(hidden)]
mod tokenizer;
#[cfg(feature = "engine")]
mod turns;
#[doc(hidden)]
mod unsupported_formats;
mod weight_file;

pub use checkpoint::Checkpoint;
pub use config::{Config, read_config};
pub use conversation::{ParseEffortError, ReasoningEffort};
#[cfg(feature = "engine")]
pub use directory::{ModelDirectory, SamplingDefaults, find_end_of_turn_id};
pub use error::ModelError;
pub use names::TOKENIZER_FILE;
pub use recipe::{Recipe, RecipeError};
#[cfg(feature = "engine")]
pub use template::{ChatTemplate, RenderedChat};
#[cfg(feature = "engine")]
pub use tokenizer::{TextStream, Tokenizer};
pub use weight_file::WeightFile;

/// The log target for a loaded model's defaults. `serve` prints these lines without `--verbose`.
#[doc(hidden)]
pub const DEFAULTS_LOG_TARGET: &str = "metainfer_core::model::defaults";

/// The path and content of each file under `notebooks-cn/` and `roles/`, used to initialize a knowledge repository.
#[doc(hidden)]
pub static BUNDLED_FILES: &[(&str, &[u8])] = &include!(concat!(env!("OUT_DIR"), "/notebooks.rs"));

/// The progress of loading a model.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Progress {
    /// A file is being downloaded. `done` equals `total` once it is complete and verified.
    Download {
        /// The file name, relative to the model directory.
        file: String,
        /// Bytes received, including those of earlier attempts.
        done: u64,
        /// Its size in bytes.
        total: u64,
    },
    /// Weights are being read and packed.
    Weights {
        /// Completed steps.
        done: usize,
        /// Total steps.
        total: usize,
    },
}
