//! `metainfer fetch`: downloads a model, with a progress bar in a terminal and periodic lines in a log.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use clap::Args;
use indicatif::HumanBytes;
use metainfer_download::{FetchOptions, Fetched, HubOptions, Progress, fetch};

use crate::output::{BYTE_COUNTER, Output, log, new_progress_bar};
use crate::signals::stop_on_signal;

const LOG_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Args)]
pub struct Fetch {
    /// A Hugging Face id, or a cos:// or s3:// URL
    model: String,
    /// The output directory [default: the cache, where other commands find MODEL]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// The number of concurrent connections
    #[arg(long, value_name = "N", default_value_t = HubOptions::default().connections as u8)]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=64))]
    connections: u8,
}

impl Fetch {
    pub fn run(self, output: Output) -> Result<()> {
        if self.out.is_some() && std::path::Path::new(&self.model).is_dir() {
            bail!("`{}` is a local directory, so there is nothing to fetch into --out", self.model);
        }
        let mut options = FetchOptions::from_env();
        options.out = self.out;
        options.hub.connections = self.connections.into();
        let fetched = fetch(&self.model, &options, track_progress(), &stop_on_signal()?)?;
        if let Some(reason) = &fetched.not_updated {
            bail!("{} is whole, but could not be brought up to date: {reason}", fetched.path.display());
        }
        if !fetched.files.is_empty() {
            log(format_summary(&fetched));
        }
        output.emit(&serde_json::to_value(&fetched)?, fetched.path.display())
    }
}

fn track_progress() -> impl FnMut(Progress) {
    let (mut bar, mut last_logged) = (None, None::<Instant>);
    move |Progress { done, total, read_back, files_done, files, .. }| {
        let bar = bar.get_or_insert_with(|| new_progress_bar(String::new(), BYTE_COUNTER).with_position(done));
        let label = match files {
            0 => format!("Checking existing files: {} read", HumanBytes(read_back)),
            _ => format!("Fetching: {files_done} of {files} files"),
        };
        if bar.is_hidden() && last_logged.is_none_or(|last_logged| last_logged.elapsed() >= LOG_INTERVAL) {
            let bytes =
                if files == 0 { String::new() } else { format!(", {} of {}", HumanBytes(done), HumanBytes(total)) };
            log(format_args!("{label}{bytes}"));
            last_logged = Some(Instant::now());
        }
        bar.set_message(label);
        bar.set_length(total);
        bar.set_position(done);
    }
}

fn format_summary(fetched: &Fetched) -> String {
    let mut checks = BTreeMap::<String, usize>::new();
    for file in &fetched.files {
        *checks.entry(file.checked.to_string()).or_default() += 1;
    }
    let checks: Vec<_> = checks.iter().map(|(check, count)| format!("{check} ({count})")).collect();
    let (size, downloaded) = (HumanBytes(fetched.bytes), HumanBytes(fetched.downloaded_bytes));
    format!("{size} in total, {downloaded} downloaded. Files checked: {}.", checks.join(", "))
}
