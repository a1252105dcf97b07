//! `metainfer tune`: optimizes a model's speed on this machine, in rounds.

use anyhow::Result;
use clap::Args;
use metainfer_learning::tuning;
use metainfer_learning::tuning::{End, Ending, Goal, TuneError};
use serde_json::json;

use crate::model::{Model, locate_model};
use crate::options::{LoopOverrides, TuneOverrides, VerificationOverrides};
use crate::output::{Exit, Output, log, pluralize};
use crate::signals;

const MODEL_HELP: &str = "A model directory, a Hugging Face id, or a cos:// or s3:// URL [default: MODEL_DIR]";

#[derive(Args)]
#[command(mut_arg("name", |model| model.required(false).default_value("").hide_default_value(true).help(MODEL_HELP)))]
#[command(mut_arg("python", |python| python.conflicts_with("reference")))]
pub struct Tune {
    #[command(flatten)]
    overrides: TuneOverrides,
    #[command(flatten)]
    verification: VerificationOverrides,
    #[command(flatten)]
    shared: LoopOverrides,
    #[command(flatten)]
    model: Model,
}

impl Tune {
    pub fn run(self, output: Output) -> Result<Exit> {
        let argument = Some(self.model.name.as_str()).filter(|name| !name.is_empty());
        let Some(model) = self.model.workspace.resolve_model(argument, output)? else { return Ok(Exit::UsageError) };
        let mut options = self.overrides.resolve(&self.shared, &self.verification)?;
        options.set_engine(self.model.flags.resolve());
        let workspace = self.model.workspace.open()?;
        let directory = locate_model(&model, &options.engine.hub)?;
        options.label = Some(model);

        match tuning::tune(&workspace, &directory.to_string_lossy(), &options, &signals::stop_on_signal()?, log) {
            Ok(result) => {
                let exit = if result.end == End::Spend { Exit::Rejected } else { Exit::Success };
                output.finish(&json!(result), format_summary(&result, options.goal), exit)
            }
            Err(error @ (TuneError::Baseline(_) | TuneError::NotLearned(_))) => {
                output.report_error(&error.into());
                Ok(Exit::Rejected)
            }
            Err(error) => Err(error.into()),
        }
    }
}

fn format_summary(result: &Ending, goal: Goal) -> String {
    let rounds = pluralize(result.rounds, "round");
    let mut lines = vec![match result.end {
        End::Stopped => format!("Stopped after {rounds}; the same command resumes."),
        End::Spend => {
            format!("Stopped after {rounds}, having spent ${:.2}; raise --max-spend to continue.", result.spend)
        }
        End::NothingLeft => format!("Nothing is left to try after {rounds}."),
        _ => format!("Ran {rounds}."),
    }];
    lines.push(match &result.baseline_iter_id {
        Some(round) => {
            format!("Best: {} ({goal} {:+.1}%, from {round}).", result.baseline_kpi, result.total_gain * 100.0)
        }
        None => format!("Nothing has beaten the starting point: {}.", result.baseline_kpi),
    });
    let best_settings =
        result.settings.iter().filter(|settings| result.baseline_iter_id.is_some() && !settings.is_empty());
    lines.extend(best_settings.map(|settings| format!("Settings: {settings}")));
    lines.extend(result.server.iter().map(|directory| format!("The server is in {}", directory.display())));
    lines.join("\n")
}
