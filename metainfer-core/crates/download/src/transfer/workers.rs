//! The worker threads of a download. They fetch each file's chunks in order, so that hashing keeps up.
//!
//! A thread may block in a read until the timeout, so none is joined. Instead `disk_access_lock` stops them from
//! writing after the download has ended.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::sync::{Arc, RwLock};
use std::time::{Duration, Instant};

use metainfer_model::ModelError;
use metainfer_util::StopFlag;
use metainfer_util::sync::lock_ignoring_poison;

use super::partial_file::PartialFile;
use crate::rate_limit::RateLimitBackoff;
use crate::source::{RangeBody, RequestError, Source};
use crate::{BUFFER_BYTES, HubOptions};

/// The retry limit for a request that makes no progress.
const MAX_RETRIES: u32 = 5;
const JOURNAL_INTERVAL: Duration = Duration::from_millis(200);

enum TransferError {
    Source(RequestError),
    Disk(io::Error),
}

/// `Ok` when a file has finished, verified or not, and `Err` when the download has failed.
type WorkerResult = Result<(), ModelError>;

struct Shared {
    source: Arc<dyn Source>,
    options: HubOptions,
    parts: Vec<Arc<PartialFile>>,
    /// Pairs of a file index and a chunk index.
    chunks: Vec<(usize, usize)>,
    next: AtomicUsize,
    /// Receives the index of a file that has completed a chunk.
    flush_queue: SyncSender<usize>,
    downloaded_bytes: AtomicU64,
    stop: StopFlag,
    disk_access_lock: RwLock<()>,
}

/// Dropping it stops the download and saves the journals.
pub(super) struct Workers {
    shared: Arc<Shared>,
    pub(super) results: Receiver<WorkerResult>,
}

/// Orders the chunks of files with these chunk `counts`, round-robin over `concurrent_files` files. A checksum uses one
/// core, so sequential files would leave the other cores idle while the last is hashed.
fn interleave_chunks(counts: &[usize], concurrent_files: usize) -> Vec<(usize, usize)> {
    let mut starts = (0..counts.len()).map(|file| (file, 0));
    let mut queue: VecDeque<_> = starts.by_ref().take(concurrent_files).collect();
    let mut order = Vec::new();
    while let Some((file, chunk)) = queue.pop_front() {
        order.push((file, chunk));
        queue.extend(if chunk + 1 < counts[file] { Some((file, chunk + 1)) } else { starts.next() });
    }
    order
}

impl Workers {
    pub fn start(source: Arc<dyn Source>, parts: Vec<Arc<PartialFile>>, options: &HubOptions) -> io::Result<Self> {
        let counts: Vec<_> = parts.iter().map(|part| part.count_chunks()).collect();
        let (flush_queue, flush_receiver) = mpsc::sync_channel(options.get_connection_count());
        let shared = Arc::new(Shared {
            source,
            options: options.clone(),
            chunks: interleave_chunks(&counts, options.get_connection_count().div_ceil(2)),
            parts,
            next: AtomicUsize::new(0),
            flush_queue,
            downloaded_bytes: AtomicU64::new(0),
            stop: StopFlag::default(),
            disk_access_lock: RwLock::new(()),
        });
        let (sender, results) = mpsc::channel();
        let workers = Self { shared, results };
        for _ in 0..options.get_connection_count().min(workers.shared.chunks.len()) {
            workers.spawn(&sender, Shared::download)?;
        }
        workers.spawn(&sender, move |shared, _| shared.run_journal_loop(&flush_receiver))?;
        Ok(workers)
    }

    fn spawn(
        &self,
        results: &Sender<WorkerResult>,
        task: impl FnOnce(&Shared, &Sender<WorkerResult>) -> WorkerResult + Send + 'static,
    ) -> io::Result<()> {
        let (shared, results) = (self.shared.clone(), results.clone());
        let thread = std::thread::Builder::new().name("metainfer-fetch".into()).spawn(move || {
            if let Err(error) = task(&shared, &results) {
                let _ = results.send(Err(error));
            }
        });
        thread.map(drop)
    }

    pub(super) fn get_downloaded_bytes(&self) -> u64 {
        self.shared.downloaded_bytes.load(SeqCst)
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.shared.stop.stop();
        let _guard = self.shared.disk_access_lock.write();
        for part in &self.shared.parts {
            let _ = part.save_journal();
        }
    }
}

impl Shared {
    fn with_disk_access<T>(&self, task: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let _guard = self.disk_access_lock.read();
        if self.stop.is_stopped() { Err(io::ErrorKind::Interrupted.into()) } else { task() }
    }

    /// Flushes each completed chunk between journal saves, overlapping disk and network I/O to shorten the final sync.
    fn run_journal_loop(&self, flush_queue: &Receiver<usize>) -> WorkerResult {
        while !self.stop.is_stopped() {
            let deadline = Instant::now() + JOURNAL_INTERVAL;
            let receive_index = || flush_queue.recv_timeout(deadline.checked_duration_since(Instant::now())?).ok();
            while let Some(index) = receive_index() {
                let part = &self.parts[index];
                self.with_disk_access(|| part.flush()).map_err(ModelError::io("write", &part.path))?;
            }
            for part in &self.parts {
                self.with_disk_access(|| part.save_journal()).map_err(ModelError::io("write", &part.path))?;
            }
        }
        Ok(())
    }

    fn download(&self, results: &Sender<WorkerResult>) -> WorkerResult {
        let buffer = &mut vec![0; BUFFER_BYTES];
        while let Some(&(index, chunk)) = self.chunks.get(self.next.fetch_add(1, SeqCst)) {
            let part = &self.parts[index];
            self.download_chunk(part, chunk, buffer).map_err(|transfer_error| match transfer_error {
                TransferError::Source(error) => self.source.explain_error(&part.remote.name, error),
                TransferError::Disk(cause) => ModelError::io("write", &part.path)(cause),
            })?;
            // A full queue means that the disk is already busy. A single-chunk file is synced once, when it finishes.
            if part.count_chunks() > 1 {
                let _ = self.flush_queue.try_send(index);
            }
            if part.remaining_chunks.fetch_sub(1, SeqCst) == 1 {
                self.with_disk_access(|| part.finish(buffer, &self.stop))
                    .map_err(ModelError::io("write", &part.path))?;
                let _ = results.send(Ok(()));
            } else {
                self.with_disk_access(|| part.update_checksum(buffer, &self.stop))
                    .map_err(ModelError::io("read", &part.path))?;
            }
        }
        Ok(())
    }

    fn download_chunk(&self, part: &PartialFile, chunk: usize, buffer: &mut [u8]) -> Result<(), TransferError> {
        let mut backoff = RateLimitBackoff::new(&self.options.rate_limit, self.options.initial_retry_delay);
        let mut retry_count = 0;
        loop {
            let missing = part.get_missing_range(chunk);
            if missing.is_empty() {
                return Ok(());
            }
            match self.receive_range(part, chunk, buffer) {
                Err(TransferError::Source(RequestError::Transient(_))) if part.get_missing_range(chunk) != missing => {
                    retry_count = 0
                }
                Err(TransferError::Source(RequestError::Transient(reason))) if retry_count < MAX_RETRIES => {
                    tracing::debug!("retrying {}: {reason}", part.remote.name);
                    self.options.sleep_before_retry(retry_count);
                    retry_count += 1;
                }
                Err(TransferError::Source(RequestError::RateLimited(limit)))
                    if backoff.wait_before_retry(limit, &self.stop) => {}
                result => result?,
            }
        }
    }

    /// Sends one request and writes its body.
    fn receive_range(&self, part: &PartialFile, chunk: usize, buffer: &mut [u8]) -> Result<(), TransferError> {
        // Another thread may have completed the chunk, and an empty range must not be requested.
        let requested = part.get_missing_range(chunk);
        if requested.is_empty() {
            return Ok(());
        }
        let file = self.with_disk_access(|| part.open_file()).map_err(TransferError::Disk)?;
        let RangeBody { range, mut body } =
            self.source.open(&part.remote, requested.clone()).map_err(TransferError::Source)?;
        let _guard = (range != requested).then(|| lock_ignoring_poison(&part.full_download_lock));
        if part.get_missing_range(chunk).is_empty() {
            return Ok(());
        }
        let mut offset = range.start;
        let cause = loop {
            match body.read(buffer) {
                Ok(0) | Err(_) if offset == range.end => return Ok(()),
                Ok(0) => break "the connection was closed".to_owned(),
                Err(error) => break error.to_string(),
                Ok(count) if count as u64 > range.end - offset => {
                    let reason = format!("the response is longer than the expected {} bytes", range.end - range.start);
                    return Err(TransferError::Source(RequestError::Permanent(reason)));
                }
                Ok(count) => {
                    self.with_disk_access(|| part.write(&file, offset, &buffer[..count]))
                        .map_err(TransferError::Disk)?;
                    self.downloaded_bytes.fetch_add(count as u64, SeqCst);
                    offset += count as u64;
                }
            }
        };
        let (received, size) = (part.count_received_bytes(), part.remote.size);
        let reason = format!("the transfer was interrupted after {received} of {size} bytes ({cause})");
        Err(TransferError::Source(RequestError::Transient(reason + "; the next attempt resumes")))
    }
}

#[cfg(test)]
mod tests {
    use super::interleave_chunks;

    #[test]
    fn interleaves_files_and_keeps_chunks_in_order() {
        assert_eq!(interleave_chunks(&[1, 3, 2, 1], 2), [(0, 0), (1, 0), (2, 0), (1, 1), (2, 1), (1, 2), (3, 0)]);
        assert_eq!(interleave_chunks(&[2, 1], 1), [(0, 0), (0, 1), (1, 0)]);
    }
}
