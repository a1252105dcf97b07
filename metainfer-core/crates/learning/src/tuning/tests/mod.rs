//! The loop on a real repository, with a mock evaluator that reads a server's throughput from its file `speed`.

mod driver;
mod state_machine;

use std::collections::BTreeMap;
use std::path::PathBuf;

use metainfer_knowledge::Workspace;
use metainfer_knowledge::race::{RaceKind, Target};
use metainfer_test_support::fixture;
use metainfer_util::StopFlag;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::driver::Driver;
use super::entry::Job;
use super::evaluator::{BenchmarkResult, Evaluated, Evaluator};
use super::{Brief, Build, Decision, Ending, Kpi, Measurement, Offer, Progress, Proposer, TuneError, TuneOptions};
use crate::gates::Report;
use crate::testing::{TestRemote, create_report, read_decision_log};

fn create_kpi(speed: f64) -> Kpi {
    Kpi { throughput_tok_s: speed, ttft_ms: 10.0, tpot_ms: 1.0 }
}

/// A server with speed 0 fails L1.
fn create_server(speed: u32) -> Build {
    let files = json!({"files": {"speed": {"executable": false, "text": format!("{speed}\n")}}});
    Build::Server(serde_json::from_value(files).unwrap())
}

fn get_speed(build: &Build) -> f64 {
    match build {
        Build::Server(source) => source.text("speed").unwrap().trim().parse().unwrap(),
        Build::Settings(settings) => json!(settings)["prefill_chunk"].as_f64().unwrap_or(256.0),
    }
}

/// Multiplies every speed by this factor.
struct MockEvaluator(f64);

impl Evaluator for MockEvaluator {
    fn run_gates(&self, build: &Build, _: &mut dyn FnMut(Progress)) -> Evaluated<Report> {
        Ok(Ok(create_report(get_speed(build) > 0.0)))
    }

    fn measure(&self, build: &Build, _: &mut dyn FnMut(Progress)) -> Result<Kpi, TuneError> {
        Ok(create_kpi(get_speed(build) * self.0))
    }

    fn compare(&self, old: &Build, new: &Build, _: &mut dyn FnMut(Progress)) -> Evaluated<BenchmarkResult> {
        let gain = get_speed(new) / get_speed(old) - 1.0;
        let (baseline, candidate) = (self.measure(old, &mut drop)?, self.measure(new, &mut drop)?);
        Ok(Ok((Measurement::new(baseline, candidate, gain, gain.abs() >= 0.02), Value::Null)))
    }
}

/// Proposes the scripted build for each round, at $1 per call.
#[derive(Default)]
struct MockProposer {
    offers: BTreeMap<u32, Build>,
    calls: Vec<String>,
    reviews: Vec<u32>,
    is_out_of_quota: bool,
    spend: f64,
}

impl MockProposer {
    fn from_speeds(speeds: &[(u32, u32)]) -> Self {
        Self { offers: speeds.iter().map(|&(round, speed)| (round, create_server(speed))).collect(), ..Self::default() }
    }

    fn record_call(&mut self, call: &str, brief: &Brief) {
        self.calls.push(format!("{call} {}", brief.round));
        self.spend += 1.0;
    }
}

impl Proposer for MockProposer {
    fn propose(&mut self, brief: &Brief) -> Result<Offer, TuneError> {
        if self.is_out_of_quota {
            return Err(TuneError::Proposer("no quota".into()));
        }
        let Some(build) = self.offers.get(&brief.round.0).cloned() else { return Ok(Offer::Nothing) };
        self.record_call("propose", brief);
        Ok(Offer::Candidate { direction: format!("speed\u{1b} {}", get_speed(&build)), build })
    }

    /// Has no cost, and objects to the speed 666.
    fn review(&mut self, brief: &Brief, candidate: &Build) -> Result<Option<String>, TuneError> {
        self.reviews.push(brief.round.0);
        Ok((get_speed(candidate) == 666.0).then(|| "FAIL\nit replays answers".into()))
    }

    fn summarize(&mut self, brief: &Brief, _: &str) -> Result<String, TuneError> {
        self.record_call("summarize", brief);
        Ok("心得".into())
    }

    fn take_spend(&mut self) -> f64 {
        std::mem::take(&mut self.spend)
    }
}

struct Fleet {
    remote: TestRemote,
    _directory: TempDir,
}

impl Fleet {
    fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        Self { remote: TestRemote::create(directory.path()), _directory: directory }
    }

    fn join(&self, machine: &str) -> Tuner {
        let (workspace, start) = (self.remote.join(&format!("机器 {machine}"), machine), create_server(100));
        let options = TuneOptions { rounds: Some(100), ..TuneOptions::default() };
        Tuner { workspace, options, task: "task", start, speed_factor: 1.0, stop: StopFlag::default() }
    }
}

struct Tuner {
    workspace: Workspace,
    options: TuneOptions,
    task: &'static str,
    start: Build,
    speed_factor: f64,
    stop: StopFlag,
}

impl Tuner {
    fn run(&self, proposer: &mut MockProposer) -> Result<Ending, TuneError> {
        self.run_with_progress(proposer, &mut drop)
    }

    fn run_with_progress(
        &self,
        proposer: &mut MockProposer,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Ending, TuneError> {
        let model = &fixture("llama");
        let target = &Target::of_model(model, "tiny", RaceKind::Server).unwrap();
        let Self { workspace, options, task, stop, .. } = self;
        let job =
            Job { workspace, model, target, task, hardware: "测试机", options, max_spend: options.max_spend, stop };
        Driver { job, proposer, evaluator: &MockEvaluator(self.speed_factor), progress }
            .run(|_| Ok((self.start.clone(), 0.0)))
    }

    fn get_path(&self, path: &str) -> PathBuf {
        self.workspace.folder().join(path)
    }

    fn read_log(&self) -> Vec<String> {
        let decisions = read_decision_log::<Decision>(&self.get_path("master"));
        decisions.iter().map(|line| format!("{} {}", line.iter_id, line.verdict)).collect()
    }

    /// What tuners have pushed.
    fn read_pushed_files(&self) -> BTreeMap<String, String> {
        let snapshot = self.workspace.fetch().unwrap();
        let paths = snapshot.list("").unwrap().into_iter().filter(|path| path.contains("iter-"));
        paths.map(|path| (path.clone(), snapshot.read_text(&path).unwrap().unwrap())).collect()
    }
}
