//! Models on Hugging Face and its mirrors, and the cache that is shared with Python.

mod cache;
mod client;
mod snapshot;

use std::path::PathBuf;

use cache::Cache;
use metainfer_model::{ModelError, files};
use snapshot::{ListPurpose, Snapshot};

use super::error::create_not_found_error;
use super::headers::{ModelHeaders, download_headers};
use super::source::{FileListing, RequestContext};
use super::transfer::DownloadSession;
use super::{FetchError, Fetched, HubOptions};

/// `owner/name@revision`, whose parts are safe to use in paths.
#[derive(Clone)]
pub(super) struct ModelId {
    model_name: String,
    pub(super) repository: String,
    revision: String,
}

/// A hub repository's metadata, without weights.
#[doc(hidden)]
pub struct Metadata {
    /// The snapshot with the config, the tokenizer and the chat templates.
    pub directory: PathBuf,
    /// The LoRA adapter that the repository has and `directory` may lack.
    pub adapter_file: Option<&'static str>,
}

/// Fetches the text files of the hub id `model`, or uses the cached ones. `revision` overrides the id's own.
#[doc(hidden)]
pub fn fetch_metadata(model: &str, revision: Option<&str>, options: &HubOptions) -> Result<Metadata, ModelError> {
    let create_error = |reason| create_not_found_error(model, reason);
    let repository = model.split('@').next().unwrap_or_default();
    let id = ModelId::parse(&revision.map_or_else(|| model.to_owned(), |revision| format!("{repository}@{revision}")));
    let id = id.ok_or_else(|| create_error("it is not a valid Hugging Face id and revision"))?;
    let cache = id.open_cache(options)?;
    let cached = cache.find_snapshot(&id.revision).map(|directory| Metadata { directory, adapter_file: None });
    if options.offline {
        return cached.ok_or_else(|| create_error("it is not cached, and offline mode (HF_HUB_OFFLINE) is on"));
    }
    let context =
        RequestContext { options, stop: &metainfer_util::StopFlag::default(), has_fallback: cached.is_some() };
    let fetched = Snapshot::open(&id, &cache, context).and_then(Snapshot::fetch_metadata);
    fetched.or_else(|error| cached.ok_or_else(|| error.into_model_error(model)))
}

impl ModelId {
    pub(super) fn parse(model_name: &str) -> Option<Self> {
        let (repository, revision) = model_name.split_once('@').unwrap_or((model_name, "main"));
        let is_name = |part: &str| {
            (1..=96).contains(&part.len())
                && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
                && part.trim_matches(['-', '.']) == part
                && !part.contains("--")
                && !part.contains("..")
        };
        let is_valid = repository.split('/').count() <= 2 && repository.split('/').all(is_name);
        let id = Self { model_name: model_name.into(), repository: repository.into(), revision: revision.into() };
        (is_valid && files::is_safe_relative_path(revision)).then_some(id)
    }

    fn open_cache(&self, options: &HubOptions) -> Result<Cache, ModelError> {
        Ok(Cache::new(&options.get_cache_directory(&self.model_name)?, self))
    }

    /// The revision's snapshot if it is complete. The error describes what the cache lacks.
    fn find_complete_snapshot(&self, cache: &Cache) -> Result<PathBuf, String> {
        let snapshot = cache.find_snapshot(&self.revision).ok_or("has no copy of it")?;
        snapshot::find_missing_file(&snapshot).map_or(Ok(snapshot), |name| Err(format!("lacks its {name}")))
    }

    pub(super) fn find_cached(&self, options: &HubOptions) -> Result<Option<PathBuf>, ModelError> {
        Ok(self.find_complete_snapshot(&self.open_cache(options)?).ok())
    }

    /// Downloads the model into the cache, falling back to the cached copy.
    pub(super) fn fetch(&self, session: &mut DownloadSession) -> Result<Fetched, FetchError> {
        let cache = self.open_cache(session.options)?;
        let model = &self.model_name;
        let snapshot = self.find_complete_snapshot(&cache);
        let complete_copy = snapshot.map(|path| Fetched::new(model, &path, snapshot::list_files(&path, &[])));
        if session.options.offline {
            let root = session.options.get_cache_directory(model)?;
            return complete_copy.map_err(|problem| {
                let reason = format!("there is no such directory, the cache at {} {problem}", root.display());
                create_not_found_error(model, reason + ", and offline mode (HF_HUB_OFFLINE) is on").into()
            });
        }
        let context = session.create_context(complete_copy.is_ok());
        let updated = Snapshot::open(self, &cache, context).and_then(|snapshot| snapshot.download_all(session));
        super::fall_back_to_cached(updated, complete_copy.ok(), session)
    }

    /// Lists the files that serving needs. Bypasses the cache, which may be read-only or on another disk.
    pub(super) fn list(&self, context: RequestContext) -> Result<FileListing, FetchError> {
        let temp_directory =
            tempfile::tempdir().map_err(ModelError::io("create a directory in", &std::env::temp_dir()))?;
        Snapshot::open(self, &Cache::new(temp_directory.path(), self), context)?.list(ListPurpose::Directory)
    }

    pub(super) fn fetch_headers(&self, context: RequestContext) -> Result<ModelHeaders, FetchError> {
        let cache = self.open_cache(context.options)?;
        let snapshot = Snapshot::open(self, &cache, context)?;
        if snapshot::find_missing_file(&snapshot.path).is_none() {
            return Ok(snapshot.path.into());
        }
        Ok(download_headers(&snapshot.list(ListPurpose::Headers)?, context)?)
    }
}
