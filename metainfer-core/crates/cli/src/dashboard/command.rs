//! `metainfer dashboard`: serves the fleet's page until stopped.

use std::time::Duration;

use anyhow::Result;
use clap::Args;
use metainfer_server::site::Site;
use metainfer_server::{ApiKey, ServerOptions};
use serde_json::json;

use super::poller::Poller;
use super::routes::create_router;
use crate::output::Output;
use crate::signals::{Signals, create_runtime};
use crate::workspace::WorkspaceArg;

#[derive(Args)]
pub struct Dashboard {
    /// The address to listen on. A non-loopback address requires an API key
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 selects a free port
    #[arg(long, default_value_t = 8100)]
    port: u16,
    /// The key that the page asks for. Prefer METAINFER_API_KEY, which `ps` does not show
    #[arg(long, value_name = "KEY", allow_hyphen_values = true)]
    api_key: Option<String>,
    /// Allow a non-loopback address without an API key
    #[arg(long)]
    allow_keyless: bool,
    /// A host name that a keyless dashboard also accepts in Host and Origin. May be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    allow_host: Vec<String>,
    /// The interval between fetches from the remote, while a page is open
    #[arg(long, value_name = "SECONDS", default_value = "2", value_parser = parse_interval)]
    interval: Duration,
    #[command(flatten)]
    workspace: WorkspaceArg,
}

impl Dashboard {
    pub fn run(self, output: Output) -> Result<()> {
        let mut options = ServerOptions::default();
        options.host = self.host;
        options.port = self.port;
        options.api_key = self.api_key.as_deref().map(ApiKey::new).or(ServerOptions::from_env().api_key);
        options.allow_keyless = self.allow_keyless;
        options.allowed_hosts = self.allow_host;
        options.max_connections = 256;
        options.shutdown_grace = Duration::ZERO;
        let site = Site::bind(options)?;
        let poller = Poller::start(self.workspace.resolve_options(), self.interval)?;
        create_runtime()?.block_on(async {
            let mut signals = Signals::install()?;
            let url = format!("http://{}", site.address);
            output.emit_startup(&json!({"url": url}), format_args!("The dashboard is on {url}"));
            let router = create_router(&site, poller.handle());
            let shutdown = async {
                signals.next().await;
            };
            Ok(site.run(router, shutdown).await?)
        })
    }
}

fn parse_interval(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.1..=3600.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected seconds, from 0.1 to 3600")
}
