//! `metainfer nomad`: keeps one rented GPU serving, starts one, or stops it.

use std::ffi::OsString;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Result, anyhow, bail};
use chrono::{SecondsFormat, Utc};
use clap::{Args, Subcommand};
use metainfer_cloud::nomad;
use metainfer_cloud::nomad::{Config, Event, NomadError, Place, Progress, Report, Status};
use metainfer_util::process::set_new_process_group;
use serde_json::json;

use crate::examples;
use crate::output::{Exit, Output, log, print};
use crate::signals::stop_on_signal;

#[derive(Args)]
pub struct Nomad {
    #[command(subcommand)]
    command: NomadCommand,
    /// The nomad's config
    #[arg(long, global = true, value_name = "FILE", env = "METAINFER_NOMAD", default_value = "nomad.toml")]
    config: PathBuf,
}

#[derive(Subcommand)]
enum NomadCommand {
    /// Keep one GPU serving, and switch instances when the GPU becomes unavailable
    #[command(after_help = examples::RUN)]
    Run(DryRunFlag),
    /// Start a GPU server once, and keep its tunnel open in the background
    #[command(after_help = examples::GO)]
    Go {
        /// The SSH command of a machine without a provider API, in quotes: "ssh -p PORT user@host"
        #[arg(value_name = "LINE")]
        ssh_command: Option<String>,
        /// An existing instance to adopt. The nomad stops it once another replaces it, and never deletes it
        #[arg(long, value_name = "ID", conflicts_with = "ssh_command")]
        instance: Option<String>,
        #[command(flatten)]
        flag: DryRunFlag,
    },
    /// Stop the GPU, and keep it off until `go`
    #[command(after_help = examples::OFF)]
    Off(DryRunFlag),
    /// The keeper process that `go` spawns
    #[command(hide = true)]
    Keep,
}

#[derive(Args)]
struct DryRunFlag {
    /// Print the planned actions without executing them
    #[arg(long)]
    dry_run: bool,
}

impl Nomad {
    pub fn run(self, output: Output, self_command: &[OsString]) -> Result<Exit> {
        let config = Config::from_file(&self.config)?;
        let (log_path, deadline) = (config.state_dir.join("keeper.log"), config.rules.deadline);
        let (nomad, stop) = (nomad::Nomad::from_env(config), stop_on_signal()?);
        let spawn_keeper_if_needed = |nomad: &nomad::Nomad| -> Result<()> {
            if nomad.needs_keeper(stop.is_stopped())? {
                let (pid, path) = (spawn_keeper(&self.config, &log_path, self_command)?.id(), log_path.display());
                log(format_args!(
                    "process {pid} retries, stops the machine unless it serves within {deadline:?}, and logs to {path}"
                ));
            }
            Ok(())
        };
        match self.command {
            NomadCommand::Run(DryRunFlag { dry_run: true }) => print_dry_run(&nomad, Event::Start, output),
            NomadCommand::Off(DryRunFlag { dry_run: true }) => print_dry_run(&nomad, Event::Off, output),
            NomadCommand::Run(_) => {
                nomad.run_before_keep(&stop, log_progress)?;
                log("the tunnel is closed, and the instance is left as it is; `nomad off` stops it");
                spawn_keeper_if_needed(&nomad)?;
                if output.json { print_report(&nomad.report()?, Exit::Success, output) } else { Ok(Exit::Success) }
            }
            NomadCommand::Go { ssh_command, instance, flag } => {
                let target = ssh_command.map(Place::Line).or(instance.map(Place::Instance));
                if flag.dry_run {
                    return print_dry_run(&nomad, Event::On(target), output);
                }
                let result = nomad.go_before_keep(target, &stop, log_progress);
                if matches!(result, Ok(Report { status: Status::Stuck, .. }) | Err(NomadError::Stopped)) {
                    spawn_keeper_if_needed(&nomad)?;
                }
                let mut report = result?;
                if report.holds_tunnel {
                    drop(nomad);
                    spawn_keeper_and_wait(&self.config, &log_path, self_command)?;
                    report = nomad::Nomad::from_env(Config::from_file(&self.config)?).report()?;
                }
                let exit = if report.status == Status::Serving { Exit::Success } else { Exit::Rejected };
                print_report(&report, exit, output)
            }
            NomadCommand::Off(_) => {
                let result = nomad.off(&stop, log_progress);
                if matches!(result, Ok(Report { status: Status::Stuck, .. }) | Err(NomadError::Stopped))
                    && nomad.needs_keeper(stop.is_stopped())?
                {
                    let pid = spawn_keeper(&self.config, &log_path, self_command)?.id();
                    log(format_args!("process {pid} retries the stop, and logs to {}", log_path.display()));
                }
                let report = result?;
                let is_off = report.status == Status::Off && report.problem.is_none();
                print_report(&report, if is_off { Exit::Success } else { Exit::Rejected }, output)
            }
            NomadCommand::Keep => {
                let mut is_parent_waiting = true;
                nomad.keep(&stop, |progress| {
                    if progress.status != Status::Busy && std::mem::take(&mut is_parent_waiting) {
                        let _ = print("settled\n");
                    }
                    log_progress(progress);
                })?;
                Ok(Exit::Success)
            }
        }
    }
}

fn log_progress(progress: Progress) {
    log(format_args!("{} {progress}", Utc::now().to_rfc3339_opts(SecondsFormat::Secs, true)));
}

fn print_report(report: &Report, exit: Exit, output: Output) -> Result<Exit> {
    let mut document = json!(report);
    // Only relevant to a caller that keeps running.
    document.as_object_mut().and_then(|fields| fields.shift_remove("holds_tunnel"));
    document["receipt"] = report.to_string().into();
    output.finish(&document, report, exit)
}

fn print_dry_run(nomad: &nomad::Nomad, event: Event, output: Output) -> Result<Exit> {
    let steps = nomad.dry_run(event)?;
    let listed: String = steps.iter().map(|step| format!("\n- {step}")).collect();
    let summary = format!(
        "演练：没有改动任何东西。{}{listed}",
        if steps.is_empty() { "目前无事可做。" } else { "实际执行时会：" }
    );
    output.emit(&json!({"dry_run": true, "steps": steps, "receipt": summary}), &summary).map(|()| Exit::Success)
}

fn spawn_keeper(config: &Path, log_path: &Path, self_command: &[OsString]) -> Result<Child> {
    let (program, arguments) = self_command
        .split_first()
        .ok_or_else(|| anyhow!("cannot start the tunnel's keeper: the executable's path is unknown"))?;
    let log_file = File::create(log_path).map_err(|error| anyhow!("cannot write {}: {error}", log_path.display()))?;
    let mut command = Command::new(program);
    command.args(arguments).args(["nomad", "keep", "--config"]).arg(config);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log_file);
    // A separate process group receives neither Ctrl-C nor the terminal's SIGHUP.
    set_new_process_group(&mut command);
    command.spawn().map_err(|error| anyhow!("cannot start the tunnel's keeper: {error}"))
}

/// Spawns the keeper and waits until it has taken over the tunnel.
fn spawn_keeper_and_wait(config: &Path, log_path: &Path, self_command: &[OsString]) -> Result<()> {
    let mut keeper = spawn_keeper(config, log_path, self_command)?;
    if keeper.stdout.take().and_then(|stdout| BufReader::new(stdout).lines().next()).is_none() {
        let _ = keeper.wait();
        bail!("the GPU is up, but the tunnel's keeper exited immediately; see {}", log_path.display());
    }
    log(format_args!("process {} keeps the tunnel, and logs to {}", keeper.id(), log_path.display()));
    Ok(())
}
