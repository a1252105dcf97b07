//! The options of `up`, `down`, `tunnel` and `endpoint refresh`.

use std::convert::Infallible;
use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::{Args, value_parser};
use metainfer_cloud::ssh::{SshOptions, SshTarget, TunnelOptions};
use metainfer_cloud::up::{Source, UpOptions};
use metainfer_server::SystemPolicy;
use metainfer_server::endpoint::{Address, EndpointError, RefreshOptions};
use serde::Deserialize;

use super::format_default;
use super::values::{FilePath, PositiveSeconds, Seconds, Secret, parse_string, set_field, set_fields};

/// The directory that identifies a background server.
#[derive(Args, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct DirectoryOverride {
    /// The directory for the server's files, key and log [default: up under METAINFER_HOME, or ~/.metainfer/up]
    #[arg(long, value_name = "DIR")]
    dir: Option<FilePath>,
}

impl DirectoryOverride {
    /// Returns the directory, or the default one.
    pub fn resolve(self) -> PathBuf {
        self.dir.map_or_else(|| UpOptions::from_env().dir, Into::into)
    }
}

/// How a background server is started.
#[derive(Args, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct UpOverrides {
    /// A TOML file of named models, as for `serve`
    #[arg(long, value_name = "FILE")]
    config: Option<FilePath>,
    #[command(flatten)]
    #[serde(rename = "...directory")]
    directory: DirectoryOverride,
    /// The address to listen on [default: the config's, or 127.0.0.1]
    #[arg(long)]
    host: Option<String>,
    /// The port to listen on; 0 selects a free port [default: the config's, or 6006]
    #[arg(long)]
    port: Option<u16>,
    #[arg(skip)]
    api_key: Option<Secret>,
    /// The policy for clients' system messages [default: the config's, the last one used for the directory, or keep]
    #[arg(long, value_name = "POLICY")]
    #[serde(default, deserialize_with = "parse_string")]
    system: Option<SystemPolicy>,
    /// Fail after a download or a load makes no progress for this long
    #[arg(long = "stall-timeout", value_name = "SECONDS", default_value = "180")]
    stall_timeout_seconds: Option<PositiveSeconds>,
    /// Accept a server that runs on the CPU instead of the GPU
    #[arg(long)]
    #[serde(default)]
    allow_cpu: bool,
    #[cfg(feature = "engine")]
    #[command(flatten)]
    #[serde(rename = "...engine")]
    engine: UpEngineOverrides,
}

#[cfg(feature = "engine")]
#[derive(Args, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[command(next_help_heading = "Engine")]
struct UpEngineOverrides {
    /// Weight precision: auto, f32, bf16, f16, int8 or int4 [default: auto]
    #[arg(long)]
    precision: Option<metainfer_engine::Precision>,
    /// The compute device: auto, cpu, cuda, cuda:N or wgpu [default: auto]
    #[arg(long)]
    device: Option<metainfer_engine::Device>,
    /// Compute threads [default: one per physical core]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// The maximum number of concurrent requests [default: 16, or what fits on the GPU]
    #[arg(long, value_name = "N")]
    max_batch: Option<usize>,
    /// The maximum sequence length [default: the model's limit, or what fits]
    #[arg(long, value_name = "TOKENS")]
    max_seq: Option<usize>,
}

impl UpOverrides {
    /// Applies the options to the environment's defaults. Fails unless exactly one of `model` and `config` is set.
    pub fn resolve(self, model: Option<String>) -> Result<(Source, UpOptions)> {
        let source = match (model, self.config) {
            (Some(model), None) => Source::Model(model),
            (None, Some(config)) => Source::Config(config.0),
            _ => bail!("exactly one of `model` and `config` is required"),
        };
        let mut options = UpOptions::from_env();
        set_fields!(self, options => host, port, system);
        set_field(&mut options.dir, self.directory.dir);
        set_field(&mut options.key, self.api_key);
        set_field(&mut options.patience, self.stall_timeout_seconds);
        options.allow_cpu = self.allow_cpu;
        #[cfg(feature = "engine")]
        set_fields!(self.engine, options => precision, device, threads, max_batch, max_seq);
        Ok((source, options))
    }
}

/// The remote port and the credentials of a tunnel.
#[derive(Args, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct TunnelOverrides {
    /// The server's port on the remote [default: the SSH command's -L, or 6006]
    #[arg(long, value_name = "PORT", value_parser = value_parser!(u16).range(1..))]
    remote_port: Option<u16>,
    /// A private key file [default: the SSH command's -i]
    #[arg(long, short = 'i', value_name = "FILE")]
    key: Option<FilePath>,
    /// The name to pin the host key under, so that the pin survives a port change [default: the host and port]
    #[arg(long, value_name = "NAME")]
    instance: Option<String>,
    /// The directory of pinned host keys [default: ssh under METAINFER_HOME]
    #[arg(long, value_name = "DIR")]
    host_keys: Option<FilePath>,
}

impl TunnelOverrides {
    /// Applies the options to the defaults of `target` and of the environment.
    pub fn resolve(self, target: &SshTarget) -> (TunnelOptions, SshOptions) {
        let (mut forward, mut login) = (TunnelOptions::for_target(target), SshOptions::from_env());
        set_field(&mut forward.remote_port, self.remote_port);
        set_fields!(self, login => instance, key);
        set_field(&mut login.folder, self.host_keys);
        (forward, login)
    }
}

/// How the endpoint file is pointed at a server.
#[derive(Args, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct RefreshOverrides {
    /// The server's address. It may include a scheme, a port, spaces or full-width punctuation
    #[arg(long)]
    #[cfg_attr(feature = "schema", schemars(skip))]
    host: String,
    /// The server's port, unless the host includes one [default: 8000, or the scheme's own for a URL]
    #[arg(long, value_parser = |text: &str| Ok::<_, Infallible>(Port::Text(text.into())))]
    port: Option<Port>,
    /// http or https, unless the host includes one [default: http]
    #[arg(long)]
    scheme: Option<String>,
    /// The endpoint file
    #[arg(long, default_value = format_default(RefreshOptions::default().file.display()))]
    file: Option<FilePath>,
    /// 刷新推理端点 to write the file. Without it, this is a dry run
    #[arg(long, value_name = "PHRASE")]
    confirm: Option<String>,
    /// Recorded as refreshed_by_run_id
    #[arg(long, value_name = "ID", env = "GITHUB_RUN_ID")]
    run_id: Option<String>,
    #[arg(skip)]
    api_key: Option<Secret>,
    /// The maximum number of health checks
    #[arg(skip)]
    tries: Option<u32>,
    #[arg(skip)]
    timeout_seconds: Option<PositiveSeconds>,
    /// The delay between health checks
    #[arg(skip)]
    pause_seconds: Option<Seconds>,
}

/// A web form provides the port as text.
#[derive(Clone, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(untagged, expecting = "expected an integer or a string")]
enum Port {
    Number(i64),
    Text(String),
}

impl RefreshOverrides {
    /// Parses the address, and applies the other options to the library's defaults.
    pub fn resolve(self) -> Result<(Address, RefreshOptions), EndpointError> {
        let port = match self.port {
            Some(Port::Number(port)) => port.to_string(),
            Some(Port::Text(port)) => port,
            None => String::new(),
        };
        let mut options = RefreshOptions::default();
        set_fields!(self, options => file, confirm, tries);
        set_field(&mut options.key, self.api_key);
        set_field(&mut options.timeout, self.timeout_seconds);
        set_field(&mut options.pause, self.pause_seconds);
        options.run_id = self.run_id.filter(|id| !id.is_empty());
        Ok((Address::from_form(&self.host, &port, &self.scheme.unwrap_or_default())?, options))
    }
}
