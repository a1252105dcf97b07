//! Errors from fetching a model.

use std::path::PathBuf;

use metainfer_model::ModelError;

/// An error from [`fetch`](super::fetch). No error leaves an incomplete directory that appears complete.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum FetchError {
    /// The model was not found, access was denied, the download failed, or a file could not be written.
    #[error(transparent)]
    Model(#[from] ModelError),
    /// The disk has too little free space for the remaining files.
    #[error("the disk is too full: {} must still be downloaded, and {} is free at {}", format_bytes(*needed), format_bytes(*free), path.display())]
    #[non_exhaustive]
    NoSpace {
        /// The download directory.
        path: PathBuf,
        /// The bytes still to be written.
        needed: u64,
        /// The bytes that are free.
        free: u64,
    },
    /// The output directory has content that the download would overwrite.
    #[error("will not replace {}: {why}", path.display())]
    #[non_exhaustive]
    Occupied {
        /// The directory.
        path: PathBuf,
        /// The conflict and a hint.
        why: String,
    },
    /// The [`StopFlag`](metainfer_util::StopFlag) was set.
    #[error("the download was stopped; the next one resumes it")]
    Stopped,
}

impl FetchError {
    /// Converts to the error type of model loading.
    pub(super) fn into_model_error(self, model: &str) -> ModelError {
        match self {
            Self::Model(error) => error,
            other => create_download_error(model, other.to_string()),
        }
    }
}

pub(super) fn create_download_error(model: &str, reason: impl Into<String>) -> ModelError {
    ModelError::Download { model: model.into(), why: reason.into() }
}

pub(super) fn create_not_found_error(model: &str, reason: impl Into<String>) -> ModelError {
    ModelError::NotFound { model: model.into(), why: reason.into() }
}

fn format_bytes(bytes: u64) -> String {
    match bytes {
        ..0x10_0000 => format!("{bytes} bytes"),
        0x10_0000..0x4000_0000 => format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20)),
        _ => format!("{:.2} GiB", bytes as f64 / f64::from(1 << 30)),
    }
}
