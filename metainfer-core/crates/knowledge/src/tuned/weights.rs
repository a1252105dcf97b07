//! A digest of a model's weights, which tells apart fine-tunes of one shape.

use std::fs::File;
use std::io::{self, Seek};
use std::path::Path;

use metainfer_model::Checkpoint;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::race::RaceError;
use crate::{KnowledgeError, Workspace, compute_short_hash, store};

#[derive(Serialize, Deserialize)]
struct CachedDigest {
    digest: String,
}

/// SHA-256 of every weight file. A fine-tune may differ in a few rows, so nothing is sampled, and the result is cached.
pub fn compute_digest(workspace: &Workspace, model: &Path) -> Result<String, RaceError> {
    let files: Vec<_> = Checkpoint::open(model)?.files.into_iter().map(|file| file.handle).collect();
    let cache_key = files.iter().map(identify_file).collect::<Option<String>>().map(compute_short_hash);
    let cache_path = cache_key.map(|key| workspace.get_private_path("weight-digests").join(format!("{key}.json")));
    if let Some(CachedDigest { digest }) = cache_path.as_ref().and_then(|path| store::read(path).ok()?) {
        return Ok(digest);
    }
    let mut hasher = Sha256::new();
    for mut file in files {
        let copied =
            file.rewind().and_then(|()| io::copy(&mut io::BufReader::with_capacity(1 << 20, file), &mut hasher));
        copied.map_err(KnowledgeError::io("read the weights in", model))?;
    }
    let cached = CachedDigest { digest: format!("{:x}", hasher.finalize()) };
    if let Some(Err(error)) = cache_path.map(|path| store::write(&path, &cached)) {
        tracing::debug!("{error}");
    }
    Ok(cached.digest)
}

/// `None` if the file changed so recently that a further change could leave its timestamps the same.
#[cfg(unix)]
fn identify_file(file: &File) -> Option<String> {
    use std::os::unix::fs::MetadataExt;

    let metadata = file.metadata().ok().filter(|metadata| metadata.ctime() + 2 < chrono::Utc::now().timestamp())?;
    let times = [metadata.mtime(), metadata.mtime_nsec(), metadata.ctime(), metadata.ctime_nsec()];
    Some(format!("{:?}", (metadata.dev(), metadata.ino(), metadata.size(), times)))
}

#[cfg(not(unix))]
fn identify_file(_: &File) -> Option<String> {
    None
}
