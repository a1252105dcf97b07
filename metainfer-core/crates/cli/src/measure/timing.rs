//! `metainfer bench --time`: benchmarks one or two servers on a workload, with the method that `tune` uses.

use std::num::NonZero;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::Args;
use metainfer_knowledge::coverage;
use metainfer_learning::gates::timing::{Comparison, Entrant, Goal, Workload};
use metainfer_learning::gates::{Candidate, GateOptions, timing};
use metainfer_learning::sandbox::Sandbox;
use metainfer_learning::tuning::Settings;
use serde_json::json;

use crate::model::{Model, locate_model};
use crate::output::Output;
use crate::signals;

#[derive(Args)]
#[command(next_help_heading = "Timing a workload")]
#[group(skip)]
pub struct TimingFlags {
    /// Benchmark a server over HTTP: `default`, settings such as threads=4,page_size=64, or a directory with a
    /// serve.sh. If repeated, the second is compared with the first
    #[arg(long, value_name = "SERVER", conflicts_with_all = ["prompt", "generate"])]
    time: Vec<String>,
    /// OpenAI request bodies, as JSON lines or an array [default: a short mix]
    #[arg(long, value_name = "FILE", requires = "time")]
    workload: Option<PathBuf>,
    /// The metric to optimize: throughput or latency
    #[arg(long, default_value_t, requires = "time")]
    goal: Goal,
    /// The sandbox for a directory's server: auto, bubblewrap, landlock or off
    #[arg(long, default_value_t, requires = "time")]
    sandbox: Sandbox,
}

impl TimingFlags {
    pub fn is_enabled(&self) -> bool {
        !self.time.is_empty()
    }

    pub fn run(&self, model: &Model, concurrency: Option<usize>, output: Output) -> Result<()> {
        let mut workload = self.workload.as_ref().map(Workload::read).transpose()?.unwrap_or_default();
        if let Some(requests) = concurrency {
            workload = workload.at_once(NonZero::new(requests).context("--concurrency must be at least 1")?);
        }
        let mut options = GateOptions::default();
        (options.engine, options.sandbox) = (model.flags.resolve(), self.sandbox);
        options.engine.recipes =
            model.workspace.open_optional()?.as_ref().map(coverage::recipes).transpose()?.unwrap_or_default();
        let targets =
            self.time.iter().map(|server| parse_target(server, options.clone())).collect::<Result<Vec<_>>>()?;
        if targets.len() > 2 {
            bail!("--time takes one server, or two to compare, not {}", targets.len());
        }
        let (directory, stop) = (locate_model(&model.name, &options.engine.hub)?, signals::stop_on_signal()?);
        let [baseline, candidate] = &targets[..] else {
            let kpi = timing::measure(&directory, &targets[0], &workload, &stop)?;
            return output.emit(&json!(kpi), kpi);
        };
        let comparison = timing::compare(&directory, baseline, candidate, &workload, self.goal, &stop)?;
        let Comparison { baseline, candidate, gain, conclusion, screening, confirmation, .. } = &comparison;
        let (gain, pairs) = (gain * 100.0, screening.len() + confirmation.len());
        let verdict = format!("{gain:+.1}% in {} after {pairs} pairs of runs: {conclusion}", self.goal);
        output.emit(&json!(comparison), format_args!("baseline   {baseline}\ncandidate  {candidate}\n{verdict}"))
    }
}

fn parse_target(server: &str, mut options: GateOptions) -> Result<Entrant> {
    if server != "default" {
        if Path::new(server).is_dir() {
            return Ok(Entrant { candidate: Candidate::Folder(server.into()), options });
        }
        let settings: Settings = server.parse().context("--time needs `default`, a directory or settings")?;
        settings.apply(&mut options.engine)?;
    }
    Ok(Entrant { candidate: Candidate::BuiltIn { recipes: Vec::new() }, options })
}
