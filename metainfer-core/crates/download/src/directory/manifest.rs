//! The manifest of a downloaded directory: its source, and each file's metadata at verification time.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::{Instant, SystemTime};

use metainfer_model::ModelError;
use serde::{Deserialize, Serialize};

use crate::checksum::Checksum;
use crate::disk::{read_record, write_record};
use crate::transfer::{DownloadSession, ProgressEvent};
use crate::{BUFFER_BYTES, Check, FetchError, FetchedFile, PROGRESS_INTERVAL, Progress};

pub(crate) const MANIFEST_FILE: &str = ".metainfer-fetch.json";

#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    pub(super) source: String,
    pub(super) files: BTreeMap<String, ManifestEntry>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct ManifestEntry {
    pub(super) bytes: u64,
    #[serde(rename = "tag")]
    pub(super) version_tag: String,
    pub(super) checksum: Option<Checksum>,
    pub(super) modified: Option<SystemTime>,
}

impl ManifestEntry {
    fn is_unmodified(&self, path: &Path) -> bool {
        path.metadata().is_ok_and(|metadata| metadata.len() == self.bytes && metadata.modified().ok() == self.modified)
    }
}

impl Manifest {
    pub(super) fn read(directory: &Path) -> Result<Option<Self>, ModelError> {
        read_record(&directory.join(MANIFEST_FILE))
    }

    /// Whether every file still has its recorded size and mtime.
    pub(super) fn is_unmodified(&self, directory: &Path) -> bool {
        self.files.iter().all(|(name, entry)| entry.is_unmodified(&directory.join(name)))
    }

    /// The files whose content is unchanged. A file with a different mtime, as after a copy, is verified by checksum.
    pub(super) fn find_intact_files(
        &self,
        directory: &Path,
        session: &mut DownloadSession,
    ) -> Result<BTreeSet<String>, FetchError> {
        let (mut intact, mut buffer) = (BTreeSet::new(), vec![0; BUFFER_BYTES]);
        let (mut read_back, mut last_report) = (0, Instant::now());
        for (name, entry) in &self.files {
            let path = directory.join(name);
            if !path.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.len() == entry.bytes) {
                continue;
            }
            if !entry.is_unmodified(&path) {
                let Some(checksum) = &entry.checksum else { continue };
                let mut verifier = checksum.create_verifier(entry.bytes);
                let mut file = File::open(&path).map_err(ModelError::io("read", &path))?;
                while let count @ 1.. = file.read(&mut buffer).map_err(ModelError::io("read", &path))? {
                    verifier.update(&buffer[..count]);
                    read_back += count as u64;
                    if last_report.elapsed() >= PROGRESS_INTERVAL {
                        (session.report)(ProgressEvent::Overall(Progress { read_back, ..Progress::default() }));
                        last_report = Instant::now();
                    }
                    session.check_not_stopped()?;
                }
                if !verifier.matches() {
                    continue;
                }
            }
            intact.insert(name.clone());
        }
        Ok(intact)
    }

    /// Records the current mtimes of the files in `directory`, and writes the manifest there.
    pub(super) fn save(&mut self, directory: &Path) -> Result<(), ModelError> {
        for (name, entry) in &mut self.files {
            entry.modified = directory.join(name).metadata().and_then(|metadata| metadata.modified()).ok();
        }
        let path = directory.join(MANIFEST_FILE);
        write_record(&path, self).and_then(|file| file.sync_all()).map_err(ModelError::io("write", &path))
    }

    pub(super) fn list_files(&self) -> Vec<FetchedFile> {
        let file = |(name, entry): (&String, &ManifestEntry)| FetchedFile {
            name: name.clone(),
            bytes: entry.bytes,
            checked: entry.checksum.as_ref().map_or(Check::Size, |checksum| checksum.algorithm.to_check()),
        };
        self.files.iter().map(file).collect()
    }
}
