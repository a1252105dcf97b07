//! A partially downloaded file: chunks that arrive in any order, a journal of their progress, and a checksum over the
//! contiguous prefix.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use metainfer_model::ModelError;
use metainfer_util::StopFlag;
use metainfer_util::sync::lock_ignoring_poison;
use serde::{Deserialize, Serialize};

use crate::checksum::Verifier;
use crate::disk::{create_parent_directory, ignore_not_found, read_record, write_record};
use crate::source::RemoteFile;

/// Small enough that one file keeps every connection busy, and large enough to amortize request latency.
fn choose_chunk_size(size: u64) -> u64 {
    (size / 32).clamp(4 << 20, 64 << 20).max(size >> 16).next_power_of_two()
}

#[derive(Serialize, Deserialize)]
struct Journal {
    #[serde(rename = "piece")]
    chunk_size: u64,
    /// For each chunk, the number of bytes from its start that are synced to disk.
    #[serde(rename = "arrived")]
    received: Vec<u64>,
}

pub(super) struct PartialFile {
    pub(super) remote: RemoteFile,
    /// The path of the completed file. It is derived from the content, so a stale partial file never belongs to another
    /// file.
    pub(super) final_path: PathBuf,
    pub(super) path: PathBuf,
    journal: PathBuf,
    chunk_size: u64,
    received: Vec<AtomicU64>,
    write_lock: Mutex<()>,
    verifier: Mutex<Option<Verifier>>,
    /// The byte count in the journal, or `None` once the journal must no longer be written.
    journaled_bytes: Mutex<Option<u64>>,
    /// Held while downloading the entire file from a server that does not support ranges.
    pub(super) full_download_lock: Mutex<()>,
    pub(super) remaining_chunks: AtomicUsize,
    pub(super) read_back: AtomicU64,
    pub(super) is_complete: AtomicBool,
}

impl PartialFile {
    /// Resumes an earlier attempt if possible.
    pub(super) fn open(remote: RemoteFile, final_path: PathBuf) -> Result<Self, ModelError> {
        create_parent_directory(&final_path)?;
        let chunk_size = choose_chunk_size(remote.size);
        let chunks = remote.size.div_ceil(chunk_size).max(1) as usize;
        let part = Self {
            path: final_path.with_extension("part"),
            journal: final_path.with_extension("journal"),
            final_path,
            chunk_size,
            received: (0..chunks).map(|_| AtomicU64::new(0)).collect(),
            write_lock: Mutex::new(()),
            verifier: Mutex::new(remote.checksum.as_ref().map(|checksum| checksum.create_verifier(remote.size))),
            journaled_bytes: Mutex::new(Some(0)),
            full_download_lock: Mutex::new(()),
            remaining_chunks: AtomicUsize::new(chunks),
            read_back: AtomicU64::new(0),
            is_complete: AtomicBool::new(false),
            remote,
        };
        if let Some(journal) = read_record(&part.journal)?.filter(|journal| part.is_journal_valid(journal)) {
            part.received.iter().zip(journal.received).for_each(|(counter, bytes)| counter.store(bytes, SeqCst));
        } else {
            part.discard()
                .and_then(|()| part.import_incomplete_file())
                .map_err(ModelError::io("replace", &part.path))?;
        }
        Ok(part)
    }

    fn is_journal_valid(&self, journal: &Journal) -> bool {
        let Some(length) = self.path.metadata().ok().map(|metadata| metadata.len()) else { return false };
        let is_on_disk = |(chunk, &bytes): (usize, &u64)| {
            let range = self.get_chunk_range(chunk);
            bytes <= range.end.min(length).saturating_sub(range.start)
        };
        (journal.chunk_size, journal.received.len()) == (self.chunk_size, self.count_chunks())
            && length <= self.remote.size
            && journal.received.iter().enumerate().all(is_on_disk)
    }

    /// `huggingface_hub` stores a file's prefix as `.incomplete`. A file with gaps must never use that name, because
    /// Python would append to it.
    fn import_incomplete_file(&self) -> io::Result<()> {
        let incomplete_path = self.final_path.with_extension("incomplete");
        let Ok(length) = incomplete_path.metadata().map(|metadata| metadata.len()) else { return Ok(()) };
        if length > self.remote.size || self.remote.checksum.is_none() {
            return fs::remove_file(incomplete_path);
        }
        for (chunk, received) in self.received.iter().enumerate() {
            received.store(length.saturating_sub(self.get_chunk_range(chunk).start).min(self.chunk_size), SeqCst);
        }
        fs::rename(incomplete_path, &self.path)
    }

    fn discard(&self) -> io::Result<()> {
        ignore_not_found(fs::remove_file(&self.journal)).and_then(|()| ignore_not_found(fs::remove_file(&self.path)))
    }

    pub(super) fn count_chunks(&self) -> usize {
        self.received.len()
    }

    fn get_chunk_range(&self, chunk: usize) -> Range<u64> {
        let start = chunk as u64 * self.chunk_size;
        start..start.saturating_add(self.chunk_size).min(self.remote.size)
    }

    /// The byte range of `chunk` that has not been received.
    pub(super) fn get_missing_range(&self, chunk: usize) -> Range<u64> {
        let range = self.get_chunk_range(chunk);
        range.start + self.received[chunk].load(SeqCst)..range.end
    }

    pub(super) fn count_received_bytes(&self) -> u64 {
        self.received.iter().map(|counter| counter.load(SeqCst)).sum()
    }

    pub(super) fn open_file(&self) -> io::Result<File> {
        File::options().read(true).write(true).create(true).truncate(false).open(&self.path)
    }

    /// Writes `bytes` at `offset`, which must not be past the received part of its chunk. Existing bytes are kept,
    /// because they may already be hashed.
    pub(super) fn write(&self, mut file: &File, mut offset: u64, mut bytes: &[u8]) -> io::Result<()> {
        let _guard = lock_ignoring_poison(&self.write_lock);
        while !bytes.is_empty() {
            let chunk = (offset / self.chunk_size) as usize;
            let missing = self.get_missing_range(chunk);
            let (inside, rest) = bytes.split_at((missing.end - offset).min(bytes.len() as u64) as usize);
            if let Some(new) = inside.get((missing.start - offset) as usize..) {
                file.seek(SeekFrom::Start(missing.start))?;
                file.write_all(new)?;
                self.received[chunk].fetch_add(new.len() as u64, SeqCst);
            }
            (offset, bytes) = (missing.end, rest);
        }
        Ok(())
    }

    /// Hashes up to the first gap while those bytes are in the page cache, unless another thread is hashing.
    pub(super) fn update_checksum(&self, buffer: &mut [u8], stop: &StopFlag) -> io::Result<()> {
        match self.verifier.try_lock().as_deref_mut() {
            Ok(Some(verifier)) => self.hash_received_prefix(verifier, buffer, stop),
            _ => Ok(()),
        }
    }

    fn hash_received_prefix(&self, verifier: &mut Verifier, buffer: &mut [u8], stop: &StopFlag) -> io::Result<()> {
        let mut file = self.open_file()?;
        file.seek(SeekFrom::Start(verifier.processed_bytes))?;
        while verifier.processed_bytes < self.remote.size && !stop.is_stopped() {
            let gap = self.get_missing_range((verifier.processed_bytes / self.chunk_size) as usize).start;
            let count = (gap - verifier.processed_bytes).min(buffer.len() as u64) as usize;
            if count == 0 {
                break;
            }
            file.read_exact(&mut buffer[..count])?;
            verifier.update(&buffer[..count]);
            self.read_back.store(verifier.processed_bytes, SeqCst);
        }
        Ok(())
    }

    /// Syncs the received bytes to disk without updating the journal.
    pub(super) fn flush(&self) -> io::Result<()> {
        let mut journaled_bytes = lock_ignoring_poison(&self.journaled_bytes);
        if journaled_bytes.is_some() { self.sync(&mut journaled_bytes) } else { Ok(()) }
    }

    fn sync(&self, journaled_bytes: &mut Option<u64>) -> io::Result<()> {
        // The OS reports a failed write only once, so no later sync can be trusted.
        self.open_file()?.sync_data().inspect_err(|_| *journaled_bytes = None)
    }

    /// Records the received byte counts. The data is synced first, so the journal stays valid after a power loss.
    pub(super) fn save_journal(&self) -> io::Result<()> {
        let mut journaled_bytes = lock_ignoring_poison(&self.journaled_bytes);
        let received: Vec<u64> = self.received.iter().map(|counter| counter.load(SeqCst)).collect();
        let bytes = received.iter().sum();
        if journaled_bytes.is_none_or(|before| before == bytes) {
            return Ok(());
        }
        self.sync(&mut journaled_bytes)?;
        write_record(&self.journal, &Journal { chunk_size: self.chunk_size, received })?;
        *journaled_bytes = Some(bytes);
        Ok(())
    }

    /// Once all chunks are received, renames the file to `final_path`, or deletes it on a checksum mismatch.
    pub(super) fn finish(&self, buffer: &mut [u8], stop: &StopFlag) -> io::Result<()> {
        let mut verifier = lock_ignoring_poison(&self.verifier);
        if let Some(verifier) = verifier.as_mut() {
            self.hash_received_prefix(verifier, buffer, stop)?;
            if verifier.processed_bytes < self.remote.size {
                return Err(io::ErrorKind::Interrupted.into());
            }
        }
        let is_intact = verifier.take().is_none_or(Verifier::matches);
        if lock_ignoring_poison(&self.journaled_bytes).take().is_none() {
            return Err(io::Error::other("an earlier write did not reach the disk"));
        }
        if is_intact {
            self.open_file()?.sync_all()?;
            fs::rename(&self.path, &self.final_path)?;
            self.is_complete.store(true, SeqCst);
        }
        self.discard()
    }
}
