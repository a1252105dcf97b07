//! `metainfer tune` with real gates and timing. Asserted verdicts rest on severalfold speed differences.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use metainfer_core::StopFlag;
use metainfer_core::knowledge::CheckStatus;
use metainfer_core::reference::Source;
use metainfer_core::tuning::{Brief, Build, Offer, Proposer, TuneError, TuneOptions, Workload, tune_with};
use serde_json::{Value, json};

use crate::support::*;

pub const WORKLOAD_FILE: &str = "负载.jsonl";

impl Machine {
    /// With a workload of one request.
    pub fn with_workload(prompt: &str, max_tokens: u32) -> Self {
        let (machine, request) = (Self::new(), json!({"prompt": prompt, "max_tokens": max_tokens}));
        write_file(machine.path(WORKLOAD_FILE), format!("\u{feff}{request}\r\n"));
        machine
    }

    pub fn tune(&self, arguments: &[&str]) -> Command {
        let mut command = self.metainfer(&[&"tune", &TINY_MODEL, &"--json", &"--workload", &self.path(WORKLOAD_FILE)]);
        command.args(arguments);
        command
    }

    /// The text of each pushed file whose path contains `substring`.
    pub fn read_pushed(&self, substring: &str) -> Vec<String> {
        let snapshot = self.workspace().snapshot().unwrap();
        let paths =
            snapshot.list("").unwrap().into_iter().filter(|path| path.contains("iter-") && path.contains(substring));
        paths.map(|path| snapshot.read_text(&path).unwrap().unwrap()).collect()
    }
}

/// Sends SIGINT after a log line contains `trigger` and `wait` returns. Returns the command's JSON output.
pub fn run_and_interrupt(command: &mut Command, trigger: &str, wait: impl FnOnce()) -> Value {
    let mut process = Process(command.stdin(Stdio::null()).spawn().unwrap());
    let mut lines = BufReader::new(process.0.stderr.take().unwrap()).lines().map(Result::unwrap);
    let mut log = String::new();
    assert!(lines.by_ref().inspect(|line| log += &format!("{line}\n")).any(|line| line.contains(trigger)), "{log}");
    wait();
    process.signal("INT");
    log.extend(lines);
    let document = read_all(process.0.stdout.take().unwrap());
    assert!(process.0.wait().unwrap().success(), "{log}");
    serde_json::from_str(&document).unwrap()
}

#[test]
#[cfg(unix)]
fn built_in_tuner_needs_no_python_runs_until_ctrl_c_and_resumes() {
    let machine = Machine::with_workload("Once upon a time", 4);
    let stopped = run_and_interrupt(&mut machine.tune(&[]), "iter-002 candidate", || {});
    assert_eq!(stopped["end"], "stopped");
    let before = stopped["history"].as_array().unwrap();

    let (result, log) = run_json(machine.tune(&["--rounds", "1"]), 0);
    assert!(log.contains("baseline: ") && !log.contains("starting point"), "{log}");
    let history = result["history"].as_array().unwrap();
    assert_eq!((history.len(), &history[..before.len()]), (before.len() + 1, &before[..]));
    assert!(history.iter().all(|round| round["kpi"]["ttft_ms"].as_f64().unwrap() > 0.0), "{result}");
    assert!(result["baseline_kpi"]["throughput_tok_s"].as_f64().unwrap() > 0.0);
    assert_eq!(machine.read_pushed("fleet/").len(), history.len());

    let status = run_for_stdout(machine.metainfer(&[&"status", &"--offline"]));
    assert_contains_all(status, &["tuning     ", &format!("iter-{:03} tuning", history.len())]);
}

#[test]
fn rejects_invalid_tuning_requests_with_the_cause() {
    let machine = Machine::with_workload("Once", 4);
    for (arguments, cause) in [
        (["--settings", "thread=2"], "not one of the settings"),
        (["--quality-budget", "5"], "0.02 or 2%"),
        (["--goal", "speed"], "throughput or latency"),
        (["--engine", "--rounds=1"], "--agent"),
    ] {
        assert_contains(expect_exit(machine.tune(&arguments), 2).1, cause);
    }
    let guard = try_lock_loop(machine.workspace().folder(), "tune").unwrap();
    assert_contains(expect_exit(machine.tune(&[]), 1).1, "tune");
    guard.unlock().unwrap();
    assert_contains(expect_exit(Machine::with_workload("Once", 5000).tune(&[]), 3).1, "the baseline cannot be tuned");
}

#[test]
fn uncovered_model_starts_learning_which_requires_a_reference() {
    let (machine, model) = (Machine::new(), create_unsupported_model());
    let tune = machine.metainfer(&[&"tune", &model.path(), &"--python", &"no-such-python"]);
    assert_contains(expect_exit(tune, 1).1, "no-such-python");
}

#[test]
fn reference_failure_pauses_the_round_and_files_no_issue() {
    struct ReferenceStopper(Option<Running>);
    impl Proposer for ReferenceStopper {
        fn propose(&mut self, _: &Brief) -> Result<Offer, TuneError> {
            self.0 = None;
            Ok(Offer::Candidate { direction: "any".into(), build: Build::Settings("max_batch=3".parse().unwrap()) })
        }
    }
    let (machine, reference, mut options) =
        (Machine::with_workload("Once", 4), Running::tiny(), TuneOptions::default());
    options.reference.source = Some(Source::new(reference.url()));
    (options.rounds, options.workload) = (Some(1), Workload::read(machine.path(WORKLOAD_FILE)).unwrap());
    let proposer = &mut ReferenceStopper(Some(reference));
    let result = tune_with(&machine.workspace(), TINY_MODEL, &options, proposer, &StopFlag::default(), drop);
    assert!(result.as_ref().is_err_and(|error| error.to_string().starts_with("the reference failed")), "{result:?}");
    assert!(proposer.0.is_none() && machine.read_pushed("").is_empty());
}

#[test]
fn doctor_reports_corrupt_state_of_either_loop() {
    let machine = Machine::new();
    let workspace = machine.workspace();
    for name in ["master/state.json", "evolution/state.json"] {
        write_file(workspace.folder().join(name), "{\"history\": [");
        let check = workspace.doctor().into_iter().find(|check| check.name == "private_state").unwrap();
        assert_eq!(check.status, CheckStatus::Failed, "{check:?}");
        assert_contains(check.detail, &format!("{name} is damaged"));
    }
}
