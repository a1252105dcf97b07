//! `learn --learners N`: subprocesses that race through a shared remote, as separate machines would.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use metainfer_knowledge::{KnowledgeError, Workspace, WorkspaceOptions};
use metainfer_learning::evolution::{Ending, LearnError, Outcome};
use metainfer_util::StopFlag;
use metainfer_util::process::set_new_process_group;
use serde_json::{Value, json};

use crate::output::log;

/// The time between a stop request and killing the learner.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

/// Runs `count` learners to completion. Returns the best result and a JSON summary of each.
pub fn race(
    workspace: &Workspace,
    count: usize,
    self_command: &[OsString],
    arguments: &[OsString],
    stop: &StopFlag,
) -> Result<(Ending, Value)> {
    let _guard = workspace.lock("learn")?;
    // Agents take their roles' prompts from this workspace.
    if let Err(error) = workspace.interruptible(stop).sync() {
        tracing::warn!("{error}");
    }
    let mut clones = Vec::new();
    for number in 1..=count {
        clones.push(open_learner_workspace(workspace, number)?);
        if stop.is_stopped() {
            bail!(LearnError::Stopped);
        }
    }
    let mut learners =
        clones.iter().map(|clone| Learner::spawn(clone, self_command, arguments)).collect::<Result<Vec<_>>>()?;
    while !stop.is_stopped() && learners.iter_mut().any(Learner::is_running) {
        thread::sleep(Duration::from_millis(20));
    }
    learners.iter_mut().for_each(Learner::request_stop);
    let results: Vec<_> = learners.into_iter().map(Learner::wait_for_result).collect();
    match workspace.interruptible(stop).sync() {
        Ok(_) | Err(KnowledgeError::Stopped) => {}
        Err(error) => tracing::warn!("{error}"),
    }

    let summaries = clones.iter().zip(&results).map(|(clone, result)| match result {
        Ok(result) => json!({"machine": clone.machine_id(), "outcome": result.outcome, "rounds": result.rounds}),
        Err(error) => json!({"machine": clone.machine_id(), "error": error}),
    });
    let preference = [Outcome::Won, Outcome::Lost, Outcome::Covered, Outcome::GaveUp];
    let best = preference.iter().find_map(|&outcome| results.iter().flatten().find(|result| result.outcome == outcome));
    let errors = || clones.iter().zip(&results).filter_map(|(clone, result)| Some((clone, result.as_ref().err()?)));
    match best {
        None | Some(Ending { outcome: Outcome::GaveUp, .. }) if stop.is_stopped() => bail!(LearnError::Stopped),
        None => bail!("{}", errors().next().map_or("no learner ran", |(_, error)| error)),
        Some(best) => {
            errors().for_each(|(clone, error)| log(format_args!("{}: {error}", clone.machine_id())));
            Ok((best.clone(), summaries.collect()))
        }
    }
}

/// A learner's clone of the workspace. It persists so that the learner can resume, in a git-ignored directory.
fn open_learner_workspace(workspace: &Workspace, number: usize) -> Result<Workspace> {
    let directory = workspace.folder().join(format!("iterations/learners/{number}"));
    let mut options = WorkspaceOptions::from_env();
    options.folder = Some(directory.clone());
    let clone = match options.open() {
        Err(KnowledgeError::NotAWorkspace { .. }) => {
            options.join(workspace.remote(), &directory, &format!("{}-learner-{number}", workspace.machine_id()))?
        }
        opened => opened?,
    };
    if clone.remote() != workspace.remote() {
        bail!("{} belongs to a remote that this workspace no longer uses; move it away", directory.display());
    }
    if let Some(scripts) = workspace.scripts()?.filter(|scripts| scripts.approved) {
        clone.sync()?;
        clone.approve_scripts(&scripts.hash)?;
    }
    Ok(clone)
}

/// A learner subprocess, which is stopped on drop.
struct Learner {
    child: Child,
    stop_requested_at: Option<Instant>,
    log_thread: Option<JoinHandle<()>>,
}

impl Learner {
    fn spawn(clone: &Workspace, self_command: &[OsString], arguments: &[OsString]) -> Result<Self> {
        let to_error = |error| anyhow!("cannot start a learner: {error}");
        let Some((program, leading_arguments)) = self_command.split_first() else {
            bail!("cannot start a learner: the executable's path is unknown");
        };
        let mut command = Command::new(program);
        command.args(leading_arguments).args(["learn", "--json", "--workspace"]).arg(clone.folder()).args(arguments);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // Only this process receives Ctrl-C, and it then stops each learner once.
        set_new_process_group(&mut command);
        let mut child = command.spawn().map_err(to_error)?;

        let (machine, stderr) = (clone.machine_id().to_owned(), child.stderr.take());
        let log_thread = thread::spawn(move || {
            let lines = stderr.into_iter().flat_map(|stderr| BufReader::new(stderr).split(b'\n').map_while(Result::ok));
            let mut failed = false;
            for line in lines {
                // The error is the last output. It is reported once, from the learner's JSON result.
                failed |= line.starts_with(b"error: ");
                if !failed {
                    log(format_args!("[{machine}] {}", String::from_utf8_lossy(&line)));
                }
            }
        });
        Ok(Self { child, stop_requested_at: None, log_thread: Some(log_thread) })
    }

    fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    fn request_stop(&mut self) {
        self.child.stdin = None;
        self.stop_requested_at.get_or_insert_with(Instant::now);
    }

    fn reap(&mut self) -> String {
        self.request_stop();
        while self.is_running() && self.stop_requested_at.is_some_and(|since| since.elapsed() < STOP_TIMEOUT) {
            thread::sleep(Duration::from_millis(20));
        }
        let _ = self.child.kill();
        self.child.wait().map_or_else(|error| error.to_string(), |status| status.to_string())
    }

    fn wait_for_result(mut self) -> Result<Ending, String> {
        let status = self.reap();
        let _ = self.log_thread.take().map(JoinHandle::join);
        let mut text = String::new();
        let _ = self.child.stdout.take().map(|mut stdout| stdout.read_to_string(&mut text));
        let document: Value = serde_json::from_str(&text).map_err(|_| format!("a learner died ({status})"))?;
        match document["error"].as_str() {
            Some(error) => Err(error.into()),
            None => {
                serde_json::from_value(document).map_err(|error| format!("cannot read a learner's result: {error}"))
            }
        }
    }
}

impl Drop for Learner {
    fn drop(&mut self) {
        self.reap();
    }
}
