//! A model's config and tensor headers without its weights, for planning memory before gigabytes are downloaded.

use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use metainfer_model::checkpoint::{INDEX_FILE, ShardIndex, is_adapter_file};
use metainfer_model::config::CONFIG_FILE;
use metainfer_model::{ModelError, TOKENIZER_FILE};
use tempfile::TempDir;

use super::disk::create_parent_directory;
use super::source::{self, FileListing, MAX_IN_MEMORY_BYTES, RemoteFile, RequestContext, RequestError, Source};

/// A directory with a model's config, checkpoint and tokenizer. The tensor data and the tokenizer may be all zeros.
pub struct ModelHeaders {
    pub path: PathBuf,
    _temp_directory: Option<TempDir>,
}

impl From<PathBuf> for ModelHeaders {
    fn from(path: PathBuf) -> Self {
        Self { path, _temp_directory: None }
    }
}

/// Writes each weight file as its header followed by a sparse region, so that the normal reader can validate it.
pub(super) fn download_headers(
    FileListing { source, files, .. }: &FileListing,
    context: RequestContext,
) -> Result<ModelHeaders, ModelError> {
    let temp_directory = tempfile::tempdir().map_err(ModelError::io("create a directory in", &std::env::temp_dir()))?;
    let directory = temp_directory.path();
    for file in files.iter().filter(|file| [CONFIG_FILE, INDEX_FILE].contains(&file.name.as_str())) {
        let content = context.run_with_retries(|| source::read_small_file(&**source, file));
        write_sparse_file(directory, file, &content.map_err(|error| source.explain_error(&file.name, error))?)?;
    }
    let index = ShardIndex::read(directory)?;
    let shards = index.as_ref().map(ShardIndex::list_shards).unwrap_or_default();
    let is_weights = |name: &str| shards.contains(name) || (name.ends_with(".safetensors") && !name.contains('/'));
    context.map_parallel(files, |file| match file.name.as_str() {
        name if name == TOKENIZER_FILE || is_adapter_file(name) => write_sparse_file(directory, file, &[]),
        name if is_weights(name) && !name.starts_with('.') => {
            let header = context.run_with_retries(|| read_header(&**source, file));
            write_sparse_file(directory, file, &header.map_err(|error| source.explain_error(name, error))?)
        }
        _ => Ok(()),
    })?;
    Ok(ModelHeaders { path: directory.to_owned(), _temp_directory: Some(temp_directory) })
}

fn write_sparse_file(directory: &Path, remote: &RemoteFile, prefix: &[u8]) -> Result<(), ModelError> {
    let path = directory.join(&remote.name);
    create_parent_directory(&path)?;
    let written = File::create(&path).and_then(|mut file| file.write_all(prefix).and(file.set_len(remote.size)));
    written.map_err(ModelError::io("write", &path))
}

/// Reads the 8-byte header length and the header, then drops the connection.
fn read_header(source: &dyn Source, remote: &RemoteFile) -> Result<Vec<u8>, RequestError> {
    let mut body = source.open(remote, 0..remote.size)?.body;
    let create_read_error =
        |error| RequestError::Transient(format!("the transfer was interrupted inside its header ({error})"));
    let mut prefix = [0; 8];
    body.read_exact(&mut prefix).map_err(create_read_error)?;
    let length = u64::from_le_bytes(prefix);
    if length > MAX_IN_MEMORY_BYTES.min(remote.size) {
        return Err(RequestError::Permanent("it is not a safetensors file".into()));
    }
    let mut header = prefix.to_vec();
    header.resize(prefix.len() + length as usize, 0);
    body.read_exact(&mut header[prefix.len()..]).map_err(create_read_error)?;
    Ok(header)
}
