//! Parallel, resumable, verified downloads. A file gets its final name only when complete.

mod partial_file;
mod workers;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use metainfer_model::ModelError;
use metainfer_util::StopFlag;
use partial_file::PartialFile;
use workers::Workers;

use super::source::{RemoteFile, RequestContext, RequestError, Source};
use super::{Check, FetchError, HubOptions, PROGRESS_INTERVAL, Progress};

/// `fetch` forwards `Overall` events, and model loading forwards `File` events.
pub(super) enum ProgressEvent {
    Overall(Progress),
    File(metainfer_model::Progress),
}

/// The options, progress callback and downloaded byte count of one call.
pub(super) struct DownloadSession<'a> {
    pub(super) options: &'a HubOptions,
    pub(super) stop: &'a StopFlag,
    pub(super) report: &'a mut dyn FnMut(ProgressEvent),
    pub(super) downloaded_bytes: u64,
}

impl<'a> DownloadSession<'a> {
    pub(super) fn new(options: &'a HubOptions, stop: &'a StopFlag, report: &'a mut dyn FnMut(ProgressEvent)) -> Self {
        Self { options, stop, report, downloaded_bytes: 0 }
    }

    pub(super) fn create_context(&self, has_fallback: bool) -> RequestContext<'a> {
        RequestContext { options: self.options, stop: self.stop, has_fallback }
    }

    pub(super) fn check_not_stopped(&self) -> Result<(), FetchError> {
        if self.stop.is_stopped() { Err(FetchError::Stopped) } else { Ok(()) }
    }

    /// Downloads each file to its path, unless it exists. The paths share one directory, and the caller has locked
    /// them.
    pub(super) fn download(
        &mut self,
        source: Arc<dyn Source>,
        files: &[(RemoteFile, PathBuf)],
    ) -> Result<(), FetchError> {
        let mut paths = std::collections::HashSet::new();
        let missing = files.iter().filter(|(remote, path)| {
            paths.insert(path) && !path.metadata().is_ok_and(|metadata| metadata.len() == remote.size)
        });
        let parts = missing.map(|(remote, path)| PartialFile::open(remote.clone(), path.clone()).map(Arc::new));
        let mut parts = parts.collect::<Result<Vec<_>, _>>()?;
        let Some(directory) = parts.first().and_then(|part| part.path.parent()).map(Path::to_owned) else {
            return Ok(());
        };
        let needed =
            parts.iter().map(|part| part.remote.size - part.count_received_bytes()).fold(0, u64::saturating_add);
        check_space(&directory, needed)?;

        self.download_parts(&source, &parts, &directory)?;
        // The corruption may come from the network or from an earlier run, so retry once.
        for part in parts.iter_mut().filter(|part| !part.is_complete.load(SeqCst)) {
            tracing::warn!("{} failed its check, and is downloaded again", part.remote.name);
            *part = Arc::new(PartialFile::open(part.remote.clone(), part.final_path.clone())?);
        }
        self.download_parts(&source, &parts, &directory)?;
        match parts.iter().find(|part| !part.is_complete.load(SeqCst)).map(|part| &part.remote) {
            Some(RemoteFile { name, checksum: Some(checksum), .. }) => {
                let (check, value) = (checksum.algorithm.to_check(), &checksum.hex);
                let mut reason = format!("the content does not match its {check} ({value}), in two downloads");
                if check == Check::Md5 {
                    reason += "; if this store's ETags are not MD5 hashes, put a SHA256SUMS file beside the files";
                }
                Err(source.explain_error(name, RequestError::Permanent(reason)).into())
            }
            _ => Ok(()),
        }
    }

    /// Runs until every file is complete or has failed verification.
    fn download_parts(
        &mut self,
        source: &Arc<dyn Source>,
        parts: &[Arc<PartialFile>],
        directory: &Path,
    ) -> Result<(), FetchError> {
        let pending: Vec<_> = parts.iter().filter(|part| !part.is_complete.load(SeqCst)).cloned().collect();
        let mut remaining = pending.len();
        if remaining == 0 {
            return Ok(());
        }
        let mut tracker = ProgressTracker { parts, pending: &pending, ..Default::default() };
        tracker.update(self.report);
        self.check_not_stopped()?;
        let workers = Workers::start(source.clone(), pending.clone(), self.options)
            .map_err(ModelError::io("start the threads that write to", directory))?;
        let mut last_report = std::time::Instant::now();
        while remaining > 0 {
            if let Ok(result) = workers.results.recv_timeout(PROGRESS_INTERVAL) {
                result?;
                remaining -= 1;
            }
            if remaining == 0 || last_report.elapsed() >= PROGRESS_INTERVAL {
                tracker.update(self.report);
                last_report = std::time::Instant::now();
            }
            self.check_not_stopped()?;
        }
        self.downloaded_bytes += workers.get_downloaded_bytes();
        Ok(())
    }
}

fn check_space(directory: &Path, needed: u64) -> Result<(), FetchError> {
    match fs4::statvfs(directory) {
        // Some network file systems report a total size of 0.
        Ok(disk) if disk.total_space() > 0 && disk.available_space() < needed => {
            Err(FetchError::NoSpace { path: directory.to_owned(), needed, free: disk.available_space() })
        }
        _ => Ok(()),
    }
}

/// The progress reported so far.
#[derive(Default)]
struct ProgressTracker<'a> {
    parts: &'a [Arc<PartialFile>],
    /// The parts that were incomplete at the start.
    pending: &'a [Arc<PartialFile>],
    overall: Option<Progress>,
    /// Files are reported one at a time: the index of the current one, and its last reported byte count.
    file_index: usize,
    reported_bytes: Option<u64>,
}

impl ProgressTracker<'_> {
    fn update(&mut self, report: &mut dyn FnMut(ProgressEvent)) {
        let Self { parts, pending, .. } = *self;
        let overall = Progress {
            done: parts.iter().map(|part| part.count_received_bytes()).sum(),
            total: parts.iter().map(|part| part.remote.size).fold(0, u64::saturating_add),
            read_back: parts.iter().map(|part| part.read_back.load(SeqCst)).sum(),
            files_done: parts.iter().filter(|part| part.is_complete.load(SeqCst)).count(),
            files: parts.len(),
        };
        if self.overall.replace(overall.clone()).as_ref() != Some(&overall) {
            report(ProgressEvent::Overall(overall));
        }
        while let Some(part) = pending.get(self.file_index) {
            let (is_complete, done, total) =
                (part.is_complete.load(SeqCst), part.count_received_bytes(), part.remote.size);
            // `done == total` is reported only after verification.
            if is_complete || (done < total && self.reported_bytes.replace(done) != Some(done)) {
                let file = part.remote.name.clone();
                report(ProgressEvent::File(metainfer_model::Progress::Download { file, done, total }));
            }
            if !is_complete {
                break;
            }
            (self.file_index, self.reported_bytes) = (self.file_index + 1, None);
        }
    }
}
