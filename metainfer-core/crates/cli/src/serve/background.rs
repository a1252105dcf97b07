//! The hidden flags of a `serve` that `up` has started.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use clap::Args;
use metainfer_model::Progress;
use metainfer_server::{ApiKey, Config, SystemPolicy};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::output::log;

const LOG_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct Background {
    /// The id by which `up` identifies this process. If set, the API key is read from stdin
    #[arg(long, hide = true, requires = "config")]
    up_id: Option<String>,
    /// The system policy for models that do not set one
    // `up` restores a server from its command line, which may be that of an earlier release.
    #[arg(long, hide = true, requires = "up_id", alias = "up-strip", num_args = 0..=1, default_missing_value = "strip")]
    up_system: Option<SystemPolicy>,
    /// A copy of the config as `up` read it
    #[arg(long, hide = true, requires = "up_id")]
    pub up_snapshot: Option<PathBuf>,
    /// INDEX=DIRECTORY: the download directory of a model in the config
    #[arg(long, hide = true, requires = "up_id")]
    up_path: Vec<String>,
}

impl Background {
    /// Starts a new session, to avoid SIGHUP when the parent's ends, and logs the output of child processes.
    pub fn detach(&self) {
        if self.up_id.is_none() {
            return;
        }
        #[cfg(unix)]
        let _ = rustix::process::setsid();
        let child_log_target = "metainfer_server::upstream::group";
        let layer = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_ansi(false).with_target(false);
        let levels = Targets::new().with_default(Level::WARN).with_target(child_log_target, Level::INFO);
        let _ = tracing_subscriber::registry().with(layer.log_internal_errors(false)).with(levels).try_init();
    }

    pub fn read_key(&self) -> Result<Option<ApiKey>> {
        let text = self.up_id.as_ref().map(|_| std::io::read_to_string(std::io::stdin())).transpose();
        Ok(text.map_err(|error| anyhow!("cannot read the key: {error}"))?.map(|text| ApiKey::new(&text)))
    }

    pub fn override_config(&self, config: &mut Config) -> Result<()> {
        if self.up_id.is_none() {
            return Ok(());
        }
        config.server.system = self.up_system.unwrap_or(config.server.system);
        for entry in &self.up_path {
            let (index, directory) = entry.split_once('=').unwrap_or_default();
            let model = index.parse().ok().and_then(|index: usize| config.models.get_mut(index));
            model.ok_or_else(|| anyhow!("the config has changed since `up` read it"))?.path =
                Some(directory.to_owned());
        }
        // A progress bar is hidden in a log file, and `up` must see that a slow load makes progress.
        config.watcher = || {
            let mut last_logged = Instant::now();
            Box::new(move |progress| {
                if last_logged.elapsed() > LOG_INTERVAL {
                    last_logged = Instant::now();
                    log(match progress {
                        Progress::Download { file, done, total } => format!("Downloading {file}: {done} of {total}"),
                        Progress::Weights { done, total } => format!("Loading weights: {done} of {total}"),
                    });
                }
            })
        };
        Ok(())
    }
}
