//! Custom L0 checks: scripts that receive the running candidate's URL, and pass by exiting with status 0.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use metainfer_util::StopFlag;
use metainfer_util::stop::POLL;

use super::GateOptions;
use super::candidate::format_spawn_error;
use super::report::{Check, CheckFailure, CheckResult};
use crate::process::Process;
use crate::reference::client::Client;
use crate::sandbox::credentials::is_session_variable;

pub(super) fn check(script: &Path, client: &Client, model: &Path, options: &GateOptions, stop: &StopFlag) -> Check {
    let name = format!("scripts/{}", script.file_name().unwrap_or_default().to_string_lossy());
    #[cfg(unix)]
    if script.metadata().is_ok_and(|metadata| std::os::unix::fs::MetadataExt::mode(&metadata) & 0o111 == 0) {
        return Check::not_applicable(&name, "it is not executable, so it is treated as data for other scripts");
    }
    Check::from_result(&name, run(script, client, model, options, stop))
}

fn run(script: &Path, client: &Client, model: &Path, options: &GateOptions, stop: &StopFlag) -> CheckResult {
    let spawn_failure = |cause| CheckFailure::new("it could not run", format_spawn_error(script, &cause));
    let mut command = Command::new(std::path::absolute(script).map_err(spawn_failure)?);
    command.env_clear().envs(std::env::vars_os().filter(|(name, _)| is_session_variable(&name.to_string_lossy())));
    command.env("METAINFER_URL", client.to_string()).env("MODEL_DIR", model);
    command.envs(client.get_api_key().map(|key| ("METAINFER_API_KEY", key.secret())));
    let mut process = Process::spawn_logged(command).map_err(spawn_failure)?;
    let start = Instant::now();
    while !stop.is_stopped() && start.elapsed() < options.request_timeout {
        match process.poll_exit_status() {
            Some(status) if status.success() => return Ok("it exited with 0".into()),
            Some(_) => return Err(CheckFailure::new("it did not exit with 0", process.kill_and_describe())),
            None => std::thread::sleep(POLL),
        }
    }
    Err(CheckFailure::new(format!("it did not end within {:?}", options.request_timeout), process.kill_and_describe()))
}
