//! The options of `serve`, `Engine.serve` and `Gateway`.

use std::convert::Infallible;
use std::num::ParseIntError;

use clap::Args;
use metainfer_server::{ApiKey, Config, ServerOptions, SystemPolicy};
use serde::Deserialize;

use super::values::{PositiveSeconds, Seconds, Secret, parse_string, set_field, set_fields};

/// A server's listen address, access control and request policy.
#[derive(Args, Clone, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct ServerOverrides {
    /// The address to listen on. A non-loopback address requires an API key [default: 127.0.0.1]
    #[arg(long)]
    host: Option<String>,
    /// The port to listen on; 0 selects a free port [default: 8000]
    #[arg(long)]
    port: Option<u16>,
    #[arg(help = "The key that clients must send. Prefer METAINFER_API_KEY, which `ps` does not show")]
    #[arg(long, value_name = "KEY", allow_hyphen_values = true, value_parser = parse_secret)]
    api_key: Option<Secret>,
    /// Allow a non-loopback address without an API key
    #[arg(long, num_args = 0, default_missing_value = "true")]
    allow_keyless: Option<bool>,
    /// A host name that a keyless server also accepts in Host and Origin. May be repeated
    #[arg(long = "allow-host", value_name = "NAME", value_delimiter = ',')]
    allowed_hosts: Option<Vec<String>>,
    /// The origin of a web page that may call the server, or * for all. May be repeated
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',')]
    cors: Option<Vec<String>>,
    /// The policy for clients' system messages: keep, strip, replace or prepend [default: keep]
    #[arg(long, value_name = "POLICY")]
    #[serde(default, deserialize_with = "parse_string")]
    system: Option<SystemPolicy>,
    /// The system message of the policies replace and prepend
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system_prompt: Option<String>,
    /// A stop string to add to every request. May be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Option<Vec<String>>,
    /// The limit on completion tokens, regardless of the request's own
    #[arg(long, value_name = "TOKENS")]
    max_output_tokens: Option<usize>,
    #[arg(help = "The maximum request body size [default: 8]")]
    #[arg(long = "max-body-mib", value_name = "MIB", value_parser = parse_mib)]
    max_body_bytes: Option<usize>,
    /// The maximum number of open connections [default: 2048]
    #[arg(long, value_name = "N")]
    max_connections: Option<usize>,
    #[arg(skip)]
    max_buffered_bytes: Option<usize>,
    #[arg(skip)]
    header_timeout_seconds: Option<PositiveSeconds>,
    #[arg(skip)]
    body_timeout_seconds: Option<PositiveSeconds>,
    #[arg(skip)]
    heartbeat_seconds: Option<PositiveSeconds>,
    #[arg(skip)]
    shutdown_grace_seconds: Option<Seconds>,
}

impl ServerOverrides {
    /// Removes the API key, which a config file needs before it is parsed.
    pub fn take_api_key(&mut self) -> Option<ApiKey> {
        self.api_key.take().and_then(Into::into)
    }

    /// Overwrites the fields of `options` that are set here.
    pub fn apply(self, options: &mut ServerOptions) {
        set_fields!(self, options => host, port, api_key, allow_keyless, allowed_hosts, cors, system, system_prompt);
        set_fields!(self, options => stop, max_output_tokens, max_body_bytes, max_buffered_bytes, max_connections);
        set_field(&mut options.header_timeout, self.header_timeout_seconds);
        set_field(&mut options.body_timeout, self.body_timeout_seconds);
        set_field(&mut options.heartbeat, self.heartbeat_seconds);
        set_field(&mut options.shutdown_grace, self.shutdown_grace_seconds);
    }

    /// Unlike a binding's option, a flag overrides a model's own config table too.
    pub(crate) fn override_config(self, config: &mut Config) {
        for model in &mut config.models {
            model.system.take_if(|_| self.system.is_some());
            model.system_prompt.take_if(|_| self.system_prompt.is_some());
            model.stop.take_if(|_| self.stop.is_some());
            model.max_output_tokens.take_if(|_| self.max_output_tokens.is_some());
        }
        self.apply(&mut config.server);
    }
}

fn parse_secret(text: &str) -> Result<Secret, Infallible> {
    Ok(Secret(text.into()))
}

fn parse_mib(text: &str) -> Result<usize, ParseIntError> {
    Ok(text.parse::<usize>()?.saturating_mul(1 << 20))
}
