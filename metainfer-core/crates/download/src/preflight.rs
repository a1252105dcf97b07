//! Checks that need no weights: whether a model can be loaded, and whether it could be downloaded again before the
//! disk that holds it is released.

use std::path::PathBuf;

use metainfer_model::checkpoint::Headers;
use metainfer_model::{Checkpoint, Config, ModelError, read_config};
use metainfer_util::StopFlag;

use super::directory::is_unmodified;
use super::headers::{ModelHeaders, download_headers};
use super::source::{FileListing, RequestContext};
use super::{HubOptions, ModelLocation, resolve_model_directory};

/// Returns the local directory or cached copy of `model`, or else downloads only its headers.
pub fn fetch_headers(model: &str, options: &HubOptions) -> Result<ModelHeaders, ModelError> {
    let location = ModelLocation::parse(model)?;
    let cached = match &location {
        ModelLocation::Directory(path) => return Ok(path.clone().into()),
        _ if options.offline => return resolve_model_directory(model, options, &mut drop).map(ModelHeaders::from),
        location => find_local_copy(location, options)?,
    };
    let context = RequestContext { options, stop: &StopFlag::default(), has_fallback: cached.is_some() };
    let result = match location {
        ModelLocation::Directory(path) => Ok(path.into()),
        ModelLocation::Hub(id) => id.fetch_headers(context).map_err(|error| error.into_model_error(model)),
        ModelLocation::Store(url) => url.list_model(context).and_then(|listing| download_headers(&listing, context)),
    };
    result.or_else(|error| {
        let Some(path) = cached else { return Err(error) };
        tracing::warn!("using the cached copy of `{model}`, which could not be updated: {error}");
        Ok(path.into())
    })
}

/// Rejects an uncached model whose headers show that it cannot be loaded, and returns what the headers declare. A
/// corrupt file is left for the loader, which reports its real path.
pub fn check_before_download(
    model: &str,
    options: &HubOptions,
) -> Result<Option<(ModelHeaders, Config, Checkpoint)>, ModelError> {
    if options.offline || find_local_copy(&ModelLocation::parse(model)?, options)?.is_some() {
        return Ok(None);
    }
    let model_headers = match fetch_headers(model, options) {
        // The full download may not need a temporary directory, and reports an invalid file by its real path.
        Err(ModelError::Io { .. } | ModelError::Invalid { .. }) => return Ok(None),
        model_headers => model_headers?,
    };
    let (Ok((config, _)), Ok(headers)) = (read_config(&model_headers.path), Headers::read(&model_headers.path)) else {
        return Ok(None);
    };
    match Checkpoint::from_headers(&model_headers.path, headers) {
        Ok(checkpoint) => Ok(Some((model_headers, config, checkpoint))),
        Err(ModelError::Invalid { why: reason, .. }) => Err(ModelError::invalid(model.as_ref(), reason)),
        Err(error) => Err(error),
    }
}

fn find_local_copy(location: &ModelLocation, options: &HubOptions) -> Result<Option<PathBuf>, ModelError> {
    match location {
        ModelLocation::Directory(path) => Ok(Some(path.clone())),
        ModelLocation::Hub(id) => id.find_cached(options),
        ModelLocation::Store(url) => Ok(Some(url.get_cache_path(options)?).filter(|path| is_unmodified(path))),
    }
}

/// Checks that the hub or object store lists `model` now, with a checksum for each weight file. Ignores the cache.
pub fn check_source(model: &str, options: &HubOptions, stop: &StopFlag) -> Result<(), String> {
    let context = RequestContext { options, stop, has_fallback: false };
    let FileListing { source, mut files, .. } = match ModelLocation::parse(model) {
        _ if options.offline => Err("offline mode is on, so its source cannot be queried".to_owned()),
        Ok(ModelLocation::Hub(id)) => id.list(context).map_err(|error| error.to_string()),
        Ok(ModelLocation::Store(store)) => store.list_model(context).map_err(|error| error.to_string()),
        _ => Err("its path is neither an object store URL nor a hub id".to_owned()),
    }?;
    files.retain(|file| file.name.ends_with(".safetensors"));
    if files.is_empty() {
        return Err("its source has no weights in safetensors files".to_owned());
    }
    for file in files {
        let file = context.fetch_checksum(&*source, file).map_err(|error| error.to_string())?;
        if file.checksum.is_none() {
            return Err(format!("its source has no checksum for {}", file.name));
        }
    }
    Ok(())
}
