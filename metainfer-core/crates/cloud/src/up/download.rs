//! Downloads the config's models, with a stall timeout.

use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Instant;

use metainfer_download::{FetchOptions, Fetched, fetch};
use metainfer_util::StopFlag;

use super::process::POLL_INTERVAL;
use super::setup::Setup;
use super::{ErrorKind, Progress, Step, UpError, UpRun};

impl UpRun<'_> {
    /// Fetches each model that is neither a local path nor fetched yet. With `is_update`, for a server that already has
    /// its models, a source that fails is only recorded.
    pub(super) fn fetch_models(&mut self, setup: &mut Setup, is_update: bool) -> Result<(), UpError> {
        self.begin_step(Step::Fetch)?;
        for (model, files) in setup.config.models.iter().zip(&mut setup.models) {
            let source =
                files.source.as_deref().filter(|source| files.fetched.is_none() && !Path::new(source).exists());
            match source.map(|source| self.fetch_model(&model.name, source)) {
                Some(Ok(fetched)) => (files.fetched, files.update_error) = (Some(fetched.path), fetched.not_updated),
                Some(Err(error)) if !is_update || error.kind == ErrorKind::Stopped => return Err(error),
                Some(Err(error)) => files.update_error = Some(error.why),
                None => {}
            }
        }
        Ok(())
    }

    /// Uses a detached thread, since a hung download may be slow to notice its stop flag.
    fn fetch_model(&mut self, name: &str, source: &str) -> Result<Fetched, UpError> {
        let mut options = FetchOptions::default();
        options.hub = self.options.hub.clone();
        let (download_stop, (sender, receiver)) = (StopFlag::default(), mpsc::channel());
        let (source, stop) = (source.to_owned(), download_stop.clone());
        let download = move || fetch(&source, &options, |progress| drop(sender.send(progress)), &stop);
        let failed = |reason| Step::Fetch.create_failure(format!("the model `{name}`: {reason}"));
        let thread = std::thread::Builder::new().name("metainfer-up".into()).spawn(download);
        let thread = thread.map_err(|error| failed(error.to_string()))?;
        let mut last_progress_at = Instant::now();
        let error = loop {
            match receiver.recv_timeout(POLL_INTERVAL) {
                Ok(progress) => {
                    (self.progress)(Progress::Fetch { model: name.to_owned(), progress });
                    last_progress_at = Instant::now();
                }
                Err(RecvTimeoutError::Disconnected) => {
                    let fetched = thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
                    return fetched.map_err(|error| failed(error.to_string()));
                }
                Err(RecvTimeoutError::Timeout) if self.options.hub.rate_limit.is_waiting() => {
                    last_progress_at = Instant::now()
                }
                Err(RecvTimeoutError::Timeout) => {}
            }
            if self.stop.is_stopped() {
                break Step::Fetch.create_stopped_error();
            }
            if last_progress_at.elapsed() > self.options.patience {
                let timeout = self.options.patience;
                let reason = format!("the download of `{name}` made no progress for {timeout:?} (--stall-timeout)");
                break Step::Fetch.create_error(ErrorKind::Stalled, reason);
            }
        };
        download_stop.stop();
        Err(error)
    }
}
