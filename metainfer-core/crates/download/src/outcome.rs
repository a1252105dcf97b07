//! The progress and the result of a fetch.

use std::path::{Path, PathBuf};

use serde::Serialize;

/// The progress of a fetch. Reported at most ten times per second, and only when it has changed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Progress {
    /// Bytes received, including those of earlier attempts.
    pub done: u64,
    /// The bytes of all files that were missing.
    pub total: u64,
    /// Bytes read back from disk for verification.
    pub read_back: u64,
    /// The number of complete and verified files.
    pub files_done: usize,
    /// The number of files that were missing.
    pub files: usize,
}

/// A completely downloaded model.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Fetched {
    /// The requested model name.
    pub model: String,
    /// The directory that holds it.
    pub path: PathBuf,
    /// The size of all its files.
    pub bytes: u64,
    /// The bytes that this call downloaded.
    pub downloaded_bytes: u64,
    /// Its files. The list is empty if the name was a directory already.
    pub files: Vec<FetchedFile>,
    /// The error that prevented an update. If set, the directory holds a previously downloaded copy.
    pub not_updated: Option<String>,
}

impl Fetched {
    pub(super) fn new(model: &str, path: &Path, files: Vec<FetchedFile>) -> Self {
        let bytes = files.iter().map(|file| file.bytes).sum();
        Self { model: model.into(), path: path.to_owned(), bytes, downloaded_bytes: 0, files, not_updated: None }
    }
}

/// One file of a [`Fetched`] model.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct FetchedFile {
    /// Its name in the directory, with `/` between parts.
    pub name: String,
    /// Its size.
    pub bytes: u64,
    /// How its content was verified after the download.
    pub checked: Check,
}

/// How a file was verified.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, derive_more::Display)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Check {
    /// A SHA-256.
    #[display("SHA-256")]
    Sha256,
    /// A CRC-64.
    #[display("CRC-64")]
    Crc64,
    /// A CRC-32, which is all that S3 keeps for some uploads.
    #[display("CRC-32")]
    Crc32,
    /// Git's SHA-1, which the hub gives for small files.
    #[display("git SHA-1")]
    GitSha1,
    /// An MD5, which is the ETag of a plain upload to S3 in one part.
    #[display("MD5")]
    Md5,
    /// The source provided no checksum, so only the size was verified.
    #[display("size only")]
    Size,
    /// It was in the hub's cache already, which keeps no record of a check.
    #[display("cached earlier")]
    Cached,
}
