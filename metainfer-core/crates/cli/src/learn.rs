//! `metainfer learn`: races to learn a model, in this process or in several subprocesses.

use std::ffi::OsString;
use std::io::{self, Read};
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use clap::builder::RangedU64ValueParser;
use metainfer_knowledge::race::RaceKind;
use metainfer_learning::evolution;
use metainfer_learning::evolution::{Ending, LearnOptions, Outcome};
use metainfer_util::StopFlag;
use serde_json::json;

use crate::model::locate_model;
use crate::options::{LearnOverrides, LoopOverrides, VerificationOverrides};
use crate::output::{Exit, Output, log, pluralize};
use crate::workspace::WorkspaceArg;
use crate::{learners, signals};

#[derive(Args)]
pub struct Learn {
    /// A model directory, a Hugging Face id, or a cos:// or s3:// URL [default: MODEL_DIR]
    #[arg(value_name = "MODEL")]
    model: Option<String>,
    /// The number of learners that race on this machine, each a process with its own workspace
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = RangedU64ValueParser::<usize>::new().range(1..=64))]
    learners: usize,
    #[command(flatten)]
    verification: VerificationOverrides,
    #[command(flatten)]
    shared: LoopOverrides,
    /// Have the agent generate a server instead of a recipe, even for a covered model
    #[arg(long, requires = "agent")]
    engine: bool,
    #[command(flatten)]
    overrides: LearnOverrides,
    /// Compute threads per learner [default: the cores, divided among the learners]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..=1024))]
    threads: Option<usize>,
    /// Use only cached files, like HF_HUB_OFFLINE=1
    #[arg(long)]
    offline: bool,
    #[command(flatten)]
    workspace: WorkspaceArg,
    /// Run as a subprocess of --learners for the model with this label, and stop when stdin closes
    #[arg(long, value_name = "NAME", hide = true)]
    learner_for: Option<String>,
}

impl Learn {
    pub fn run(self, output: Output, argv: &[OsString], self_command: &[OsString]) -> Result<Exit> {
        let Some(model) = self.workspace.resolve_model(self.model.as_deref(), output)? else {
            return Ok(Exit::UsageError);
        };
        let mut options = self.overrides.resolve(&self.shared, &self.verification)?;
        options.kind = if self.engine { RaceKind::Server } else { RaceKind::Recipe };
        options.engine.threads = self.threads;
        options.engine.hub.offline |= self.offline;
        let workspace = self.workspace.open()?;
        let directory = locate_model(&model, &options.engine.hub)?;
        let label = options.label.insert(self.learner_for.clone().unwrap_or(model)).clone();
        let stop = signals::stop_on_signal()?;

        let (result, learner_results) = if self.learners > 1 {
            options.reference.python = options.reference.python.or(workspace.environment()?.python_path);
            let arguments = self.list_learner_arguments(&options, directory, argv);
            let (result, learner_results) = learners::race(&workspace, self.learners, self_command, &arguments, &stop)?;
            (result, Some(learner_results))
        } else {
            if self.learner_for.is_some() {
                stop_when_stdin_closes(stop.clone());
            }
            (evolution::learn(&workspace, &directory.to_string_lossy(), &options, &stop, log)?, None)
        };

        let mut document = json!(result);
        if let Some(learner_results) = learner_results {
            document["learners"] = learner_results;
        }
        let exit = if result.outcome == Outcome::GaveUp { Exit::Rejected } else { Exit::Success };
        output.finish(&document, format_summary(&result, &label, options.again, self.engine), exit)
    }

    /// Each value is joined to its flag with `=`, so that it may start with a dash.
    fn list_learner_arguments(&self, options: &LearnOptions, model: PathBuf, argv: &[OsString]) -> Vec<OsString> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let mut arguments = Vec::from(
            [
                format!("--learner-for={}", options.label.as_deref().unwrap_or_default()),
                format!("--max-rounds={}", options.caps.rounds),
                format!("--max-minutes={}", options.caps.time.as_secs_f64() / 60.0),
                format!("--remote-timeout={}", options.patience.as_secs_f64()),
                format!("--threads={}", self.threads.unwrap_or((cores / self.learners).clamp(1, 1024))),
            ]
            .map(OsString::from),
        );
        let join_flag = |flag: &str, value: OsString| OsString::from_iter([flag.into(), value]);
        arguments.extend(self.verification.reference.clone().map(|path| join_flag("--reference=", path.0.into())));
        arguments.extend(options.reference.python.as_ref().map(|python| join_flag("--python=", python.into())));
        if let Some(agent) = &options.agent {
            let flags = [
                format!("--sandbox={}", agent.sandbox),
                format!("--agent-minutes={}", agent.call_timeout.as_secs_f64() / 60.0),
                format!("--silence-minutes={}", agent.silence_timeout.as_secs_f64() / 60.0),
                format!("--repairs={}", options.repairs),
                format!("--max-spend={}", options.caps.spend / self.learners as f64),
            ];
            arguments.extend(flags.map(OsString::from));
            arguments.extend(find_agent_argument(argv).map(|command| join_flag("--agent=", command)));
            arguments.extend(agent.state.iter().map(|path| join_flag("--agent-state=", path.into())));
            arguments.extend(self.shared.agent_env.iter().flatten().map(|name| join_flag("--agent-env=", name.into())));
        }
        arguments.extend(self.engine.then(|| "--engine".into()));
        arguments.extend(options.again.then(|| "--again".into()));
        arguments.extend(["--".into(), model.into()]);
        arguments
    }
}

/// Recovers `--agent` from the command line: an [`Agent`](metainfer_learning::agent::Agent) displays only its program,
/// since its arguments may contain a key.
fn find_agent_argument(argv: &[OsString]) -> Option<OsString> {
    let mut arguments = argv.iter().cloned();
    let flag = arguments
        .find_map(|argument| argument.into_string().ok().filter(|text| text.split('=').next() == Some("--agent")))?;
    flag.split_once('=').map(|(_, command)| command.into()).or_else(|| arguments.next())
}

/// The pipe closes however the parent exits, so no learner outlives it.
fn stop_when_stdin_closes(stop: StopFlag) {
    std::thread::spawn(move || {
        let _ = io::stdin().read(&mut [0]);
        stop.stop();
    });
}

fn format_summary(result: &Ending, model: &str, again: bool, is_server: bool) -> String {
    let hint = match is_server {
        true => "`metainfer knowledge export` exports its server, and `metainfer serve --engine` runs it.",
        false => "It can be served now.",
    };
    let recipe = match (&result.recipe, &result.recipe_path) {
        (Some(name), Some(path)) => format!("\nRecipe: {name}, at {path} in the knowledge repository"),
        (Some(name), None) => format!("\nRecipe: {name}"),
        (None, _) => String::new(),
    };
    let rounds = pluralize(result.rounds, "round");
    let summary = match (result.outcome, &result.winner) {
        (Outcome::Won, Some(winner)) => format!("Learned {model}: {winner} won after {rounds}. {hint}"),
        (Outcome::Lost, Some(winner)) => format!("{winner} learned {model} first. {hint}"),
        (Outcome::Covered, Some(winner)) if is_server => format!("{winner} has won for {model} already. {hint}"),
        (Outcome::Covered, Some(winner)) if again => format!("{model} passes the gates with the recipe of {winner}."),
        (Outcome::Covered, Some(winner)) => format!("{model} is covered already, by the victory of {winner}."),
        (Outcome::Covered, None) => format!("{model} is covered already; --again verifies it on its real weights."),
        _ if result.rounds == 0 => format!("Gave up on {model}: {}", result.reason.as_deref().unwrap_or_default()),
        _ => format!(
            "Gave up on {model} after {rounds}: {}\n`metainfer knowledge list` shows the issues that were written.",
            result.reason.as_deref().unwrap_or_default()
        ),
    };
    if result.outcome == Outcome::GaveUp {
        return summary;
    }
    format!("{summary}\nModel type: {}{recipe}", result.model_type)
}
