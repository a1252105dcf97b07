//! Selects the files of a commit that serving needs, and downloads them into a cache snapshot.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use metainfer_model::ModelError;
use metainfer_model::checkpoint::{INDEX_FILE, PYTORCH_UNSUPPORTED_MESSAGE, SINGLE_WEIGHTS_FILE, ShardIndex};
use metainfer_model::config::{CONFIG_FILE, read_config};
use metainfer_model::names::{
    ADDED_TOKENS_FILE, GENERATION_CONFIG_FILE, MISSING_TOKENIZER_MESSAGE, SPECIAL_TOKENS_FILE, TEMPLATE_FILE,
    TOKENIZER_CONFIG_FILE, TOKENIZER_FILE, TOOL_TEMPLATE_FILE,
};

use super::ModelId;
use super::cache::{Cache, is_commit};
use super::client::Client;
use crate::source::{FileListing, RemoteFile, RequestContext, RequestError, Source};
use crate::transfer::DownloadSession;
use crate::{Check, FetchError, Fetched, FetchedFile};

/// Only the tokenizer is required.
const TEXT_FILES: [&str; 7] = [
    TOKENIZER_FILE,
    GENERATION_CONFIG_FILE,
    TOKENIZER_CONFIG_FILE,
    SPECIAL_TOKENS_FILE,
    ADDED_TOKENS_FILE,
    TEMPLATE_FILE,
    TOOL_TEMPLATE_FILE,
];

/// Adapters are downloaded with the base weights, so that loading never mistakes those for the full model.
const ADAPTER_FILES: [&str; 3] = ["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"];
/// vLLM needs these for a model with a vision tower.
const PROCESSOR_FILES: [&str; 3] =
    ["preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"];

fn list_weight_files(snapshot: &Path) -> Vec<String> {
    let index = ShardIndex::read(snapshot).ok().flatten().filter(|index| !index.is_stale(snapshot));
    let names = index.as_ref().map_or_else(|| [SINGLE_WEIGHTS_FILE].into(), ShardIndex::list_shards);
    names.into_iter().map(str::to_owned).collect()
}

/// The first file that a snapshot needs and lacks.
pub(super) fn find_missing_file(snapshot: &Path) -> Option<String> {
    let mut needed = [CONFIG_FILE, TOKENIZER_FILE].map(str::to_owned).into_iter().chain(list_weight_files(snapshot));
    needed.find(|name| !snapshot.join(name).is_file())
}

/// Lists a snapshot's files. `downloaded_files` are those that this call downloaded.
pub(super) fn list_files(snapshot: &Path, downloaded_files: &[RemoteFile]) -> Vec<FetchedFile> {
    let names = [CONFIG_FILE, INDEX_FILE].into_iter().chain(TEXT_FILES).chain(ADAPTER_FILES).chain(PROCESSOR_FILES);
    let names = names.map(str::to_owned).chain(list_weight_files(snapshot));
    let file = |name: String| {
        let bytes = snapshot.join(&name).metadata().ok()?.len();
        let checked = match downloaded_files.iter().find(|remote| remote.name == name) {
            Some(remote) => remote.checksum.as_ref().map_or(Check::Size, |checksum| checksum.algorithm.to_check()),
            None => Check::Cached,
        };
        Some(FetchedFile { name, bytes, checked })
    };
    names.collect::<BTreeSet<_>>().into_iter().filter_map(file).collect()
}

/// What a file listing is used for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ListPurpose {
    Cache,
    Directory,
    Headers,
}

enum FileStatus {
    Cached,
    OnHub(RemoteFile),
    Absent,
}

impl FileStatus {
    fn into_remote(self) -> Option<RemoteFile> {
        if let Self::OnHub(remote) = self { Some(remote) } else { None }
    }
}

pub(super) struct Snapshot<'a> {
    id: &'a ModelId,
    cache: &'a Cache,
    context: RequestContext<'a>,
    /// Its revision is the snapshot's commit.
    client: Arc<Client>,
    pub(super) path: PathBuf,
    has_vision_tower: bool,
    downloaded_files: Vec<RemoteFile>,
}

impl<'a> Snapshot<'a> {
    /// Resolves the revision to a commit and downloads its config into the cache.
    pub(super) fn open(id: &'a ModelId, cache: &'a Cache, context: RequestContext<'a>) -> Result<Self, FetchError> {
        let (mut client, mut config) = (Client::new(context.options, id), None);
        if !is_commit(&id.revision) || !cache.get_snapshot_path(&id.revision).join(CONFIG_FILE).is_file() {
            let result = context.run_with_retries(|| client.fetch_file_info(CONFIG_FILE));
            let (commit, file) = result.map_err(|error| client.explain_config_error(error, context.has_fallback))?;
            (client.revision, config) = (commit, Some(file));
        }
        let (path, client) = (cache.get_snapshot_path(&client.revision), Arc::new(client));
        let mut snapshot =
            Self { id, cache, context, client, path, has_vision_tower: false, downloaded_files: Vec::new() };
        snapshot.download_without_progress(config)?;
        // Reject an invalid config before downloading the weights.
        snapshot.has_vision_tower = read_config(&snapshot.path)?.0.get("vision_config").is_some();
        Ok(snapshot)
    }

    pub(super) fn download_all(mut self, session: &mut DownloadSession) -> Result<Fetched, FetchError> {
        let missing = self.list_required_files(ListPurpose::Cache)?;
        self.download_to_cache(missing, session)?;
        // The ref is updated last, so that a failed update leaves the previous snapshot in use.
        self.cache.set_commit(&self.id.revision, &self.client.revision)?;
        Ok(Fetched::new(&self.id.model_name, &self.path, list_files(&self.path, &self.downloaded_files)))
    }

    pub(super) fn list(mut self, purpose: ListPurpose) -> Result<FileListing, FetchError> {
        let files = self.list_required_files(purpose)?;
        Ok(FileListing { source: self.client, files, skipped: BTreeSet::new() })
    }

    /// Downloads the text files into the cache. The ref is not updated, because the snapshot may have no weights.
    pub(super) fn fetch_metadata(mut self) -> Result<super::Metadata, FetchError> {
        let statuses = self.context.map_parallel(&TEXT_FILES, |name| self.get_file_status(name, true))?;
        self.download_without_progress(statuses.into_iter().filter_map(FileStatus::into_remote))?;
        let adapters = self.context.map_parallel(&ADAPTER_FILES[1..], |&name| {
            Ok((!matches!(self.get_file_status(name, true)?, FileStatus::Absent)).then_some(name))
        })?;
        Ok(super::Metadata { adapter_file: adapters.into_iter().flatten().next(), directory: self.path })
    }

    /// The text files that the model has, and then its weights.
    fn list_required_files(&mut self, purpose: ListPurpose) -> Result<Vec<RemoteFile>, FetchError> {
        let mut texts = match purpose {
            ListPurpose::Cache => TEXT_FILES.to_vec(),
            ListPurpose::Directory => [&[CONFIG_FILE, INDEX_FILE], &TEXT_FILES[..]].concat(),
            ListPurpose::Headers => vec![CONFIG_FILE, INDEX_FILE, TOKENIZER_FILE],
        };
        texts.extend(ADAPTER_FILES);
        if self.has_vision_tower && purpose != ListPurpose::Headers {
            texts.extend(PROCESSOR_FILES);
        }
        let skips_cached = purpose == ListPurpose::Cache;
        let index = match self.get_file_status(INDEX_FILE, true)? {
            FileStatus::Absent => None,
            FileStatus::Cached => ShardIndex::read(&self.path)?,
            FileStatus::OnHub(index) => {
                self.download_without_progress(Some(index))?;
                ShardIndex::read(&self.path)?
            }
        };
        let shards = index.iter().flat_map(ShardIndex::list_shards);
        let names: Vec<&str> = texts.iter().copied().chain(shards).collect();
        let mut statuses = self.context.map_parallel(&names, |name| self.get_file_status(name, skips_cached))?;
        let absent = names.iter().zip(&statuses).filter(|(_, status)| matches!(status, FileStatus::Absent));
        let absent: Vec<&str> = absent.map(|(name, _)| *name).collect();
        if purpose != ListPurpose::Headers && absent.contains(&TOKENIZER_FILE) {
            return Err(self.client.create_invalid_error(MISSING_TOKENIZER_MESSAGE).into());
        }
        let absent_shards: Vec<&str> = absent.into_iter().filter(|name| !texts.contains(name)).collect();
        let has_no_shard = absent_shards.len() == names.len() - texts.len();
        let single = has_no_shard.then(|| self.get_file_status(SINGLE_WEIGHTS_FILE, skips_cached)).transpose()?;
        match (single, absent_shards.first()) {
            (None | Some(FileStatus::Absent), Some(shard)) => {
                let reason = format!("{INDEX_FILE} lists the shard {shard}, which is missing");
                return Err(self.client.create_invalid_error(reason).into());
            }
            (Some(FileStatus::Absent), None) => return Err(self.explain_no_weights().into()),
            (single, _) => statuses.extend(single),
        }
        Ok(statuses.into_iter().filter_map(FileStatus::into_remote).collect())
    }

    fn explain_no_weights(&self) -> ModelError {
        let pytorch_files = ["pytorch_model.bin", "pytorch_model.bin.index.json"];
        if pytorch_files.iter().any(|name| self.client.fetch_file_info(name).is_ok()) {
            return self.client.create_invalid_error(PYTORCH_UNSUPPORTED_MESSAGE);
        }
        self.client.create_invalid_error(format!("it has neither {SINGLE_WEIGHTS_FILE} nor {INDEX_FILE}"))
    }

    fn get_file_status(&self, name: &str, skips_cached: bool) -> Result<FileStatus, ModelError> {
        let (client, commit) = (&self.client, &self.client.revision);
        if skips_cached && self.path.join(name).is_file() {
            return Ok(FileStatus::Cached);
        }
        if self.cache.is_known_absent(commit, name) {
            return Ok(FileStatus::Absent);
        }
        match self.context.run_with_retries(|| client.fetch_file_info(name)) {
            Ok((_, remote)) => Ok(FileStatus::OnHub(remote)),
            Err(RequestError::Status { status: 404, code }) => {
                // A mirror's 404 without an error code may be transient, so only `EntryNotFound` is cached.
                if code == "EntryNotFound" {
                    self.cache.mark_absent(commit, name);
                }
                Ok(FileStatus::Absent)
            }
            Err(error) => Err(client.explain_error(name, error)),
        }
    }

    /// The config and the index are downloaded before the total size is known, and are excluded from it.
    fn download_without_progress(&mut self, files: impl IntoIterator<Item = RemoteFile>) -> Result<(), FetchError> {
        let RequestContext { options, stop, .. } = self.context;
        self.download_to_cache(files.into_iter().collect(), &mut DownloadSession::new(options, stop, &mut drop))
    }

    /// Publishes `files` in order once all are complete. Weights come last, so a snapshot that has them is complete.
    fn download_to_cache(
        &mut self,
        mut files: Vec<RemoteFile>,
        session: &mut DownloadSession,
    ) -> Result<(), FetchError> {
        files.retain(|file| !self.path.join(&file.name).is_file());
        // Every process acquires the locks in the same order, which prevents deadlock.
        let etags: BTreeSet<&str> = files.iter().map(|file| file.version_tag.as_str()).collect();
        let locks = etags.into_iter().map(|etag| self.cache.lock(etag, &self.id.model_name, session.stop));
        let _locks = locks.collect::<Result<Vec<_>, _>>()?;
        // The previous lock holder may have downloaded the files.
        files.retain(|file| !self.path.join(&file.name).is_file());
        let blobs: Vec<_> =
            files.iter().map(|file| (file.clone(), self.cache.get_blob_path(&file.version_tag))).collect();
        self.downloaded_files.extend(blobs.iter().filter(|(_, blob)| !blob.exists()).map(|(file, _)| file.clone()));
        session.download(self.client.clone(), &blobs)?;
        for (index, file) in files.iter().enumerate() {
            let is_needed_again = files[index + 1..].iter().any(|later| later.version_tag == file.version_tag);
            self.cache.publish(&file.version_tag, &self.client.revision, &file.name, is_needed_again)?;
        }
        Ok(())
    }
}
