//! Models in Tencent COS, S3 and stores like them: which objects are a model's files, and where they are cached.

mod address;
mod client;
mod selection;
mod sums;

use std::path::PathBuf;
use std::sync::Arc;

pub(super) use address::StoreUrl;
use client::Client;
use metainfer_model::config::CONFIG_FILE;
use metainfer_model::{ModelError, files};
use selection::Selection;
use sums::SUMS_FILE;

use super::checksum::hash_to_file_name;
use super::directory::{MANIFEST_FILE, sync_directory};
use super::error::{create_download_error, create_not_found_error};
use super::source::{FileListing, RemoteFile, RequestContext, RequestError, Source, read_small_file};
use super::transfer::DownloadSession;
use super::{FetchError, Fetched, HubOptions};

/// Whether `name`, joined to a directory, stays inside it. A colon is special only on Windows.
fn is_safe_object_name(name: &str) -> bool {
    files::is_safe_relative_path(&if cfg!(windows) { name.to_owned() } else { name.replace(':', "_") })
}

impl StoreUrl {
    /// Downloads the files that `list` selects into `output_directory`, by default the cache.
    pub(super) fn fetch(
        &self,
        output_directory: Option<PathBuf>,
        session: &mut DownloadSession,
        list: fn(&Self, RequestContext) -> Result<FileListing, ModelError>,
    ) -> Result<Fetched, FetchError> {
        let directory = output_directory.map_or_else(|| self.get_cache_path(session.options), Ok)?;
        sync_directory(&self.model, &self.origin(), &directory, session, |context| Ok(list(self, context)?))
    }

    /// The path ends in the directory's own name, which becomes the model name.
    pub(super) fn get_cache_path(&self, options: &HubOptions) -> Result<PathBuf, ModelError> {
        let origin = self.origin();
        let name = origin.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
        Ok(options.get_cache_directory(&self.model)?.join("metainfer").join(hash_to_file_name(&origin)).join(name))
    }

    /// Like [`list`](Self::list), but rejects a prefix without `config.json` before the download.
    pub(super) fn list_model(&self, context: RequestContext) -> Result<FileListing, ModelError> {
        let listing = self.list(context)?;
        let names = || listing.files.iter().map(|file| file.name.as_str());
        if names().any(|name| name == CONFIG_FILE) {
            return Ok(listing);
        }
        let subdirectory = names().find_map(|name| name.strip_suffix(CONFIG_FILE)?.strip_suffix('/'));
        let hint = subdirectory.map(|name| format!(", though its directory `{name}` has one")).unwrap_or_default();
        Err(ModelError::invalid(self.model.as_ref(), format!("it has no {CONFIG_FILE}{hint}")))
    }

    pub(super) fn list(&self, context: RequestContext) -> Result<FileListing, ModelError> {
        let client = Client::new(self, context.options).map_err(|reason| create_download_error(&self.model, reason))?;
        let objects = client.list(context).map_err(|error| client.explain_error("the list of files", error))?;
        let (prefix, mut files) = (self.prefix(), Vec::new());
        for (key, (size, version_tag)) in &objects {
            let child_prefix = format!("{key}/");
            let next_object = objects.range(child_prefix.clone()..).next();
            let has_children = next_object.is_some_and(|(next_key, _)| next_key.starts_with(&child_prefix));
            // Consoles and FUSE mounts create an empty object for each directory.
            if *size == 0 && (key.ends_with('/') || has_children) {
                continue;
            }
            let name = key.strip_prefix(&prefix).filter(|name| is_safe_object_name(name));
            let Some(name) = name.map(str::to_owned) else {
                let reason = "has a name that could lead outside the directory; rename or remove it";
                return Err(create_download_error(&self.model, format!("the object {key:?} {reason}")));
            };
            if has_children {
                let reason = format!("{key:?} is both an object and a directory; rename or remove one of them");
                return Err(create_download_error(&self.model, reason));
            }
            // A downloaded directory may have been uploaded again with its manifest.
            if name != MANIFEST_FILE {
                files.push(RemoteFile { name, size: *size, version_tag: version_tag.clone(), ..Default::default() });
            }
        }
        let selection = Selection::new(files.iter().map(|file| file.name.as_str()));
        let skipped = files.extract_if(.., |file| !selection.is_needed(&file.name)).map(|file| file.name).collect();
        if files.is_empty() {
            let reason =
                format!("the bucket has no files under `{prefix}`; pass a model's directory, not one of its files");
            return Err(create_not_found_error(&self.model, reason));
        }
        apply_sha256sums(&client, &mut files, &selection, context)
            .map_err(|error| client.explain_error(SUMS_FILE, error))?;
        Ok(FileListing { source: Arc::new(client), files, skipped })
    }
}

/// `files` must be sorted by name.
fn apply_sha256sums(
    client: &Client,
    files: &mut [RemoteFile],
    selection: &Selection,
    context: RequestContext,
) -> Result<(), RequestError> {
    let Some(file) = files.iter().find(|file| file.name == SUMS_FILE) else { return Ok(()) };
    let content = context.run_with_retries(|| read_small_file(client, file))?;
    for (name, sum) in sums::parse(&content).map_err(RequestError::Permanent)? {
        match files.binary_search_by(|file| file.name.cmp(&name)) {
            Ok(index) => {
                files[index].version_tag += &format!(" {}", sum.hex);
                files[index].checksum = Some(sum);
            }
            Err(_) if name == MANIFEST_FILE || !selection.is_needed(&name) => {}
            Err(_) => {
                let reason = format!("it lists {name:?}, which is not in the store's directory");
                return Err(RequestError::Permanent(reason));
            }
        }
    }
    Ok(())
}
