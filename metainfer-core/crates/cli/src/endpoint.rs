//! `metainfer endpoint refresh`: updates the GPU server address that a gateway uses.

use std::process::{Command, Stdio};

use anyhow::Result;
use clap::{Args, Subcommand};
use metainfer_server::endpoint::{EndpointError, Receipt};
use metainfer_server::{ApiKey, endpoint};
use serde_json::json;

use crate::examples;
use crate::options::RefreshOverrides;
use crate::output::{Exit, Output, log};
use crate::signals::create_runtime;

#[derive(Subcommand)]
pub enum Endpoint {
    /// Check that a server is ready, then point the endpoint file at it
    #[command(after_help = examples::REFRESH)]
    Refresh(Refresh),
}

#[derive(Args)]
pub struct Refresh {
    #[command(flatten)]
    overrides: RefreshOverrides,
    /// The environment variable that contains the server's API key [default: keep the file's bearer token]
    #[arg(long, value_name = "NAME")]
    key_env: Option<String>,
    /// A shell command to run once the file is written, such as "pm2 reload portal"
    #[arg(long, value_name = "COMMAND")]
    after: Option<String>,
}

impl Endpoint {
    pub fn run(self, output: Output) -> Result<Exit> {
        let Self::Refresh(Refresh { overrides, key_env, after }) = self;
        let runtime = create_runtime()?;
        let result = runtime.block_on(refresh_endpoint(overrides, key_env));
        // A name lookup that timed out may still be running.
        runtime.shutdown_background();

        let (mut document, mut text, mut error) = match &result {
            Ok(receipt) => (receipt.to_json(), receipt.to_string(), None),
            Err(error) => (json!({"written": false}), error.receipt(), Some(error.to_string())),
        };
        let failure = if matches!(result, Err(EndpointError::Confirmation)) { Exit::UsageError } else { Exit::Failure };
        let written = result.is_ok_and(|receipt| receipt.written);
        if let Some(command) = after.filter(|command| written && !command.trim().is_empty()) {
            error = run_after_command(&command)
                .err()
                .map(|reason| format!("the file was written, but --after failed: {reason}"));
            text += if error.is_none() {
                "\n后续命令：已执行"
            } else {
                "\n后续命令：失败。端点文件已是新地址，请查看日志后重新执行该命令。"
            };
        }
        document["receipt"] = text.as_str().into();
        if let Some(error) = &error {
            log(format_args!("error: {error}"));
            document["error"] = error.as_str().into();
        }
        output.finish(&document, text, if error.is_some() { failure } else { Exit::Success })
    }
}

async fn refresh_endpoint(overrides: RefreshOverrides, key_variable: Option<String>) -> Result<Receipt, EndpointError> {
    let (address, mut options) = overrides.resolve()?;
    if let Some(name) = key_variable {
        // The error omits the argument, which may be the key itself.
        let unset_error = || EndpointError::Key("the variable that --key-env names is not set".to_owned());
        options.key = Some(ApiKey::new(&std::env::var_os(name).ok_or_else(unset_error)?.to_string_lossy()));
    }
    endpoint::refresh(&address, &options).await
}

/// Redirects the command's stdout to stderr, since stdout is reserved for the summary.
fn run_after_command(command: &str) -> Result<(), String> {
    let (shell, flag) = if cfg!(windows) { ("cmd", "/C") } else { ("/bin/sh", "-c") };
    match Command::new(shell).args([flag, command]).stdin(Stdio::null()).stdout(std::io::stderr()).status() {
        Ok(status) if status.success() => Ok(()),
        Ok(status) => Err(status.to_string()),
        Err(error) => Err(error.to_string()),
    }
}
