//! Downloads a model from Tencent COS, S3, Hugging Face or a mirror, into a directory that appears only when complete.

#![deny(unsafe_code)]

mod checksum;
mod directory;
mod disk;
mod error;
mod headers;
mod hub;
mod options;
mod outcome;
mod preflight;
mod rate_limit;
mod source;
mod store;
#[cfg(test)]
mod tests;
mod transfer;

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use error::FetchError;
use error::create_not_found_error;
use hub::ModelId;
#[doc(hidden)]
pub use hub::fetch_metadata;
use metainfer_model::ModelError;
use metainfer_model::checkpoint::GGUF_UNSUPPORTED_MESSAGE;
use metainfer_util::StopFlag;
use metainfer_util::secrets::remove_userinfo_and_query;
pub use options::{HubOptions, StoreOptions};
pub use outcome::{Check, Fetched, FetchedFile, Progress};
#[doc(hidden)]
pub use preflight::{check_before_download, check_source, fetch_headers};
use store::StoreUrl;
use transfer::{DownloadSession, ProgressEvent};

/// The size of each read or write.
const BUFFER_BYTES: usize = 256 << 10;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

/// Where [`fetch`] reads from and writes to.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct FetchOptions {
    /// The output directory. `None` selects the cache, where loading the same name finds the model.
    pub out: Option<PathBuf>,
    /// Endpoints, credentials and the cache directory.
    pub hub: HubOptions,
}

impl FetchOptions {
    /// The defaults, with the variables that [`HubOptions::from_env`] reads.
    pub fn from_env() -> Self {
        Self { out: None, hub: HubOptions::from_env() }
    }
}

/// Downloads `model`: `cos://BUCKET/PREFIX`, `s3://BUCKET/PREFIX` or a Hugging Face id. An existing directory of that
/// name is returned unchanged, regardless of `out`. Calling it again resumes the download, or finds it complete.
///
/// `progress` is called on the calling thread.
pub fn fetch(
    model: &str,
    options: &FetchOptions,
    mut progress: impl FnMut(Progress),
    stop: &StopFlag,
) -> Result<Fetched, FetchError> {
    let report = &mut |report| {
        if let ProgressEvent::Overall(overall) = report {
            progress(overall);
        }
    };
    let session = &mut DownloadSession::new(&options.hub, stop, report);
    let fetched = match (ModelLocation::parse(model)?, &options.out) {
        (ModelLocation::Directory(path), _) => Ok(Fetched::new(model, &path, Vec::new())),
        (ModelLocation::Hub(id), None) => id.fetch(session),
        (ModelLocation::Hub(id), Some(output_directory)) => {
            directory::sync_directory(model, &id.repository, output_directory, session, |context| id.list(context))
        }
        (ModelLocation::Store(url), output_directory) => url.fetch(output_directory.clone(), session, StoreUrl::list),
    }?;
    Ok(Fetched { downloaded_bytes: session.downloaded_bytes, ..fetched })
}

/// Returns the directory of `model`, downloading it into the cache if necessary.
#[doc(hidden)]
pub fn resolve_model_directory(
    model: &str,
    options: &HubOptions,
    progress: &mut dyn FnMut(metainfer_model::Progress),
) -> Result<PathBuf, ModelError> {
    let (stop, report) = (StopFlag::default(), &mut forward_file_progress(progress));
    let session = &mut DownloadSession::new(options, &stop, report);
    let fetched = match ModelLocation::parse(model)? {
        ModelLocation::Directory(path) => return Ok(path),
        ModelLocation::Hub(id) => id.fetch(session),
        ModelLocation::Store(url) => url.fetch(None, session, StoreUrl::list_model),
    };
    fetched.map(|fetched| fetched.path).map_err(|error| error.into_model_error(model))
}

/// Like [`resolve_model_directory`], for an external server, so any files are accepted. `None` if `model` is not an
/// object store URL.
#[doc(hidden)]
pub fn fetch_from_store(
    model: &str,
    options: &HubOptions,
    progress: &mut dyn FnMut(metainfer_model::Progress),
) -> Result<Option<PathBuf>, FetchError> {
    if !StoreUrl::is_store_url(model) {
        return Ok(None);
    }
    let ModelLocation::Store(url) = ModelLocation::parse(model)? else { return Ok(None) };
    let (stop, report) = (StopFlag::default(), &mut forward_file_progress(progress));
    Ok(Some(url.fetch(None, &mut DownloadSession::new(options, &stop, report), StoreUrl::list)?.path))
}

fn forward_file_progress(mut progress: impl FnMut(metainfer_model::Progress)) -> impl FnMut(ProgressEvent) {
    move |report| {
        if let ProgressEvent::File(file) = report {
            progress(file);
        }
    }
}

/// Rejects a URL that cannot be fetched, such as one that contains a key or signature. The error contains neither.
#[doc(hidden)]
pub fn check_url(model: &str) -> Result<(), ModelError> {
    if model.contains("://") { ModelLocation::parse(model).map(drop) } else { Ok(()) }
}

/// A parsed model name.
enum ModelLocation {
    Directory(PathBuf),
    Hub(ModelId),
    Store(StoreUrl),
}

impl ModelLocation {
    /// An existing directory takes precedence over a hub id.
    fn parse(model: &str) -> Result<Self, ModelError> {
        let path = Path::new(model);
        if let Some(url) = StoreUrl::parse(model) {
            return url
                .map(Self::Store)
                .map_err(|reason| create_not_found_error(&remove_userinfo_and_query(model), reason));
        }
        match path.metadata() {
            Ok(metadata) if metadata.is_dir() => Ok(Self::Directory(path.to_owned())),
            Ok(_) if model.ends_with(".gguf") => Err(ModelError::invalid(path, GGUF_UNSUPPORTED_MESSAGE)),
            Ok(_) => Err(ModelError::invalid(path, "this is a file; pass the directory that contains the model")),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Err(ModelError::io("read", path)(error)),
            Err(_) => ModelId::parse(model).map(Self::Hub).ok_or_else(|| {
                let reason =
                    "there is no such directory, and it is not a Hugging Face id, which looks like `owner/name`";
                create_not_found_error(model, reason)
            }),
        }
    }
}

/// Uses the complete `cached` copy if the source is unreachable or the update fails.
fn fall_back_to_cached(
    updated: Result<Fetched, FetchError>,
    cached: Option<Fetched>,
    session: &DownloadSession,
) -> Result<Fetched, FetchError> {
    updated.or_else(|error| {
        session.check_not_stopped()?;
        let Some(cached) = cached else { return Err(error) };
        tracing::warn!("using the cached copy of `{}`, which could not be updated: {error}", cached.model);
        Ok(Fetched { not_updated: Some(error.to_string()), ..cached })
    })
}
