//! Errors from finding, reading or querying a reference.

use std::io;
use std::path::PathBuf;

use metainfer_model::ModelError;

const INSTALL: &str = "pip install torch 'transformers>=5'";

/// An error from finding, reading or querying a reference.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReferenceError {
    /// The model's directory could not be read.
    #[error(transparent)]
    Model(#[from] ModelError),
    /// No reference was specified, none ships for these weights, and no Python on `PATH` has transformers.
    #[error(
        "there is no reference for this model ({why}). Run `{INSTALL}`, or name a Python that has them with --python \
         or PYTHON_PATH, or run `metainfer reference MODEL --out FILE` on a machine that has them and give \
         --reference FILE"
    )]
    #[non_exhaustive]
    Missing {
        /// What is wrong with each Python that was tried.
        why: String,
    },
    /// The specified Python cannot run transformers 5.
    #[error("cannot use the Python {}: {why}. It needs `{INSTALL}`", python.display())]
    #[non_exhaustive]
    Python {
        /// The program.
        python: PathBuf,
        /// What is wrong with it.
        why: String,
    },
    /// transformers raised an error on this model, or its process ended.
    #[error("transformers failed: {0}")]
    Transformers(String),
    /// The built-in engine does not cover the model, or failed on it.
    #[error("the built-in engine cannot be the reference: {0}")]
    BuiltIn(String),
    /// The URL is invalid, or the server returned no usable response.
    #[error("cannot use the reference at {url}: {why}")]
    #[non_exhaustive]
    Server {
        /// Its address, without any password.
        url: String,
        /// What went wrong.
        why: String,
    },
    /// The operation needs transformers, but the reference is a server or the built-in engine.
    #[error(
        "a URL cannot prove a recipe, since it shows no hidden states or config defaults, and nor can the built-in \
         engine; give --python, or a file from `metainfer reference`"
    )]
    UrlCannotTeach,
    /// A recorded file is damaged, is in a newer format, or was made from another model.
    #[error("cannot use the recording {}: {why}", path.display())]
    #[non_exhaustive]
    Recording {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        why: String,
    },
    /// A file operation failed.
    #[error("cannot {action} {}: {cause}", path.display())]
    #[non_exhaustive]
    Io {
        /// What was tried, such as `read`.
        action: &'static str,
        /// The file or directory.
        path: PathBuf,
        /// The underlying I/O error.
        cause: io::Error,
    },
    /// The stop flag was set.
    #[error("stopped before the reference had responded")]
    Stopped,
}

pub(super) type Result<T, E = ReferenceError> = std::result::Result<T, E>;

impl ReferenceError {
    /// An adapter for `map_err`.
    pub(crate) fn io(action: &'static str, path: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { action, path: path.into(), cause }
    }
}
