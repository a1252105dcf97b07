//! `metainfer up` and `metainfer down`: start and stop a background server on a rented machine.

use std::ffi::OsString;
use std::io::{IsTerminal, stdin};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Args;
use metainfer_cloud::up;
use metainfer_cloud::up::{ErrorKind, Progress, Step, UpError};
use metainfer_server::ApiKey;
use serde_json::json;

use crate::options::UpOverrides;
use crate::output::{Exit, Output, log};
use crate::signals::stop_on_signal;

/// stderr is often a log file or an SSH session, so download progress is logged as lines.
const LOG_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Args)]
#[command(override_usage = "metainfer up [OPTIONS] <MODEL>\n       metainfer up [OPTIONS] --config <FILE>")]
pub struct Up {
    /// A model directory, a Hugging Face id, or a cos:// or s3:// URL
    #[arg(value_name = "MODEL", required_unless_present = "config", conflicts_with = "config")]
    model: Option<String>,
    /// A file with the key that clients must send, or - for stdin [default: METAINFER_API_KEY, DIR/key or a new key]
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
    #[command(flatten)]
    overrides: UpOverrides,
}

impl Up {
    pub fn run(self, output: Output, self_command: &[OsString]) -> Result<Exit> {
        let (source, mut options) = self.overrides.resolve(self.model)?;
        options.command = self_command.to_vec();
        match self.key_file.as_deref().map(read_key).transpose() {
            Ok(key) => options.key = key,
            Err(reason) => return report_failure(&Step::Config.wrap_error()(reason), output),
        }

        let mut last_logged: Option<Instant> = None;
        let on_progress = |progress: Progress| {
            let is_download = matches!(progress, Progress::Fetch { .. });
            if !is_download || last_logged.is_none_or(|last_logged| last_logged.elapsed() > LOG_INTERVAL) {
                last_logged = is_download.then(Instant::now);
                log(progress);
            }
        };
        match up::up(&source, &options, on_progress, &stop_on_signal()?) {
            Ok(summary) => {
                let mut document = serde_json::to_value(&summary)?;
                document["receipt"] = summary.to_string().into();
                output.emit(&document, summary).map(|()| Exit::Success)
            }
            Err(error) => report_failure(&error, output),
        }
    }
}

fn report_failure(error: &UpError, output: Output) -> Result<Exit> {
    log(format_args!("error: {error}"));
    let (step, summary) = (error.step, error.receipt());
    let document = json!({"error": error.to_string(), "step": step, "log_tail": error.log_tail, "receipt": summary});
    output.finish(&document, summary, if error.kind == ErrorKind::Stalled { Exit::Rejected } else { Exit::Failure })
}

fn read_key(path: &Path) -> Result<ApiKey, String> {
    let text = if path == "-" {
        if stdin().is_terminal() {
            log("Paste the key, then press Enter and Ctrl-D");
        }
        std::io::read_to_string(stdin())
    } else {
        metainfer_util::text::read(path)
    };
    // The error omits the argument, which may be the key itself.
    text.map(|text| ApiKey::new(&text)).map_err(|error| format!("cannot read the file that --key-file names: {error}"))
}

pub fn stop_server(directory: &Path, output: Output) -> Result<()> {
    let pid = up::down(directory, &stop_on_signal()?)?;
    let summary = match pid {
        Some(pid) => format!("推理服务已停止。\n进程：{pid}"),
        None => format!("该目录下没有正在运行的推理服务。\n目录：{}", directory.display()),
    };
    output.emit(&json!({"stopped": pid.is_some(), "pid": pid, "receipt": summary}), &summary)
}
