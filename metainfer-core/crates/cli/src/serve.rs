//! `metainfer serve`: binds the port, loads the model, and serves until stopped.

mod background;
#[cfg(feature = "engine")]
mod engine;
#[cfg(feature = "learn")]
mod generated;

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use clap::Args;
use metainfer_server::{Config, Gateway, ServerOptions};
use serde_json::json;
use tokio::runtime::Builder;
use tokio::sync::oneshot;

use crate::options::ServerOverrides;
use crate::output::{Output, log};
use crate::signals::Signals;

#[derive(Args)]
#[command(override_usage = "metainfer serve [OPTIONS] <MODEL>\n       metainfer serve [OPTIONS] --config <FILE>")]
pub struct Serve {
    /// A model directory, a Hugging Face id, or a cos:// or s3:// URL
    #[arg(value_name = "MODEL", required_unless_present = "config", conflicts_with = "config")]
    model: Option<String>,
    /// A TOML file of named models. Flags override it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    overrides: ServerOverrides,
    #[command(flatten)]
    pub background: background::Background,
    #[cfg(feature = "engine")]
    #[command(flatten)]
    built_in: engine::BuiltInFlags,
}

impl Serve {
    pub fn run(mut self, output: Output) -> Result<()> {
        #[cfg(unix)]
        crate::signals::ignore_hangup()?;
        if let Some(file) = self.config.take() {
            return self.serve_config(&file, output);
        }
        #[cfg(feature = "engine")]
        {
            let mut options = ServerOptions::from_env();
            self.overrides.apply(&mut options);
            self.built_in.serve(self.model.unwrap_or_default(), &options, output)
        }
        #[cfg(not(feature = "engine"))]
        Err(anyhow!("this build is a gateway and takes no MODEL: pass --config FILE with upstream models"))
    }

    fn serve_config(mut self, file: &Path, output: Output) -> Result<()> {
        let key = self.background.read_key()?.or(self.overrides.take_api_key());
        let mut config = Config::from_file_over(file, self.background.up_snapshot.as_deref(), key)?;
        self.overrides.override_config(&mut config);
        #[cfg(feature = "engine")]
        self.built_in.override_config(&mut config)?;
        self.background.override_config(&mut config)?;
        let gateway = Gateway::bind(&config)?;
        let (url, handle) = (format!("http://{}", gateway.local_addr()), gateway.handle());
        run_until_signal(&config.server, async |shutdown| {
            log(format_args!("Listening on {url} while the model starts"));
            let announce = async {
                if handle.started().await {
                    let (model, models): (_, Vec<_>) =
                        (&config.models[config.default_model].name, config.model_names().collect());
                    let document = json!({"url": url, "model": model, "models": models});
                    output.emit_startup(&document, format_args!("Serving {model} on {url}"));
                }
            };
            Ok(tokio::join!(gateway.run(async { drop(shutdown.await) }), announce).0?)
        })
    }
}

/// The first signal completes the receiver passed to `serve`, and the second cancels `serve`.
fn run_until_signal(
    options: &ServerOptions,
    serve: impl AsyncFnOnce(oneshot::Receiver<()>) -> Result<()>,
) -> Result<()> {
    #[cfg(unix)]
    raise_open_file_limit(options.max_connections);
    // Proxying is so cheap that waking a second thread costs more than it saves.
    let mut runtime =
        if cfg!(feature = "engine") { Builder::new_multi_thread() } else { Builder::new_current_thread() };
    let runtime = runtime.enable_all().build().map_err(|error| anyhow!("cannot start the async runtime: {error}"))?;
    let result = runtime.block_on(async {
        let mut signals = Signals::install()?;
        let (stop, stopped) = oneshot::channel();
        let second_signal = async {
            signals.next().await;
            let grace = options.shutdown_grace.as_secs_f64();
            log(format_args!("Stopping once running requests end, or in {grace} s; Ctrl-C again stops at once"));
            let _ = stop.send(());
            signals.next().await;
        };
        tokio::select! {
            result = serve(stopped) => result,
            () = second_signal => Ok(()),
        }
    });
    // A download may still be running, and dropping the runtime would wait for it.
    runtime.shutdown_background();
    result
}

/// A proxied stream uses two file descriptors, and the default soft limit is typically 1,024.
#[cfg(unix)]
fn raise_open_file_limit(connections: usize) {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

    const RESERVED_FILES: u64 = 256;
    let required = (connections as u64).saturating_mul(2).saturating_add(RESERVED_FILES);
    let Rlimit { current: Some(current), maximum } = getrlimit(Resource::Nofile) else { return };
    let raised = required.min(maximum.unwrap_or(u64::MAX));
    let is_raised = raised > current && setrlimit(Resource::Nofile, Rlimit { current: Some(raised), maximum }).is_ok();
    let limit = if is_raised { raised } else { current };
    if limit < required {
        let streams = limit.saturating_sub(RESERVED_FILES) / 2;
        tracing::warn!("the limit of {limit} open files leaves room for about {streams} streams; see `ulimit -Hn`");
    }
}
