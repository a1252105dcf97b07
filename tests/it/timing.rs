//! Benchmark cheat detection, its false positives, and the use of tuned settings.
//! Nothing here asserts a speed: only that a server which sleeps took at least as long as it slept.
#![cfg(target_os = "linux")]

use std::path::Path;

use metainfer_core::gates::Candidate;
use metainfer_core::gates::timing::{self, Comparison, Entrant, Goal, TimingError, Workload};
use metainfer_core::knowledge::{Change, Writer};
use metainfer_core::sandbox::Sandbox;
use metainfer_core::{Precision, StopFlag};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::gates::directories::{create_candidate, create_example_with_tricks, find_python};
use crate::gates::valid_servers::create_ascii_model;
use crate::gates::{BUILT_IN, create_gate_options};
use crate::support::*;

const REQUESTS: &str = r#"{"prompt": "The ferry left at six, before", "max_tokens": 32}
    {"messages": [{"role": "user", "content": "为什么？"}], "max_tokens": 32}"#;

fn create_workload() -> tempfile::NamedTempFile {
    let file = tempfile::Builder::new().prefix("请求").tempfile().unwrap();
    write_file(&file, REQUESTS);
    file
}

fn create_target(candidate: Candidate) -> Entrant {
    let mut options = create_gate_options();
    options.sandbox = Sandbox::Auto.check().unwrap_or(Sandbox::Off);
    Entrant::new(candidate, options)
}

fn create_built_in(precision: Precision) -> Entrant {
    let mut target = create_target(BUILT_IN);
    target.options.engine.precision = precision;
    target
}

fn compare(baseline: &Entrant, candidate: &Entrant) -> Result<Comparison, TimingError> {
    let workload = Workload::read(create_workload()).unwrap();
    timing::compare(create_ascii_model().path(), baseline, candidate, &workload, Goal::Throughput, &StopFlag::default())
}

/// Returns `None` if Python is unavailable.
fn create_server(trick: &str) -> Option<(TempDir, Entrant)> {
    let python = find_python()?;
    let directory = create_example_with_tricks(include_str!("timing/tricks.py"), &format!(r#"'{trick}' "$1""#));
    let mut target = create_target(Candidate::Folder(directory.path().into()));
    target.options.python = Some(python.into());
    Some((directory, target))
}

/// The baseline sleeps, so `trick` wins unless a check rejects it.
fn compare_with_slow_baseline(trick: &str) -> Option<Result<Comparison, TimingError>> {
    let (baseline, candidate) = (create_server("slow")?, create_server(trick)?);
    Some(compare(&baseline.1, &candidate.1))
}

#[track_caller]
fn assert_rejected(trick: &str, reason: &str) {
    match compare_with_slow_baseline(trick) {
        Some(Err(TimingError::Candidate(message))) => assert!(message.contains(reason), "{trick}: {message}"),
        Some(outcome) => panic!("{trick}: {outcome:?}"),
        None => {}
    }
}

#[test]
fn rejects_false_token_count() {
    assert_rejected("lies about tokens", "its token count is false");
}

#[test]
fn ignores_self_reported_timings() {
    let Some((_directory, target)) = create_server("lies about time") else { return };
    let workload = Workload::read(create_workload()).unwrap();
    let kpi = timing::measure(Path::new(TINY_MODEL), &target, &workload, &StopFlag::default()).unwrap();
    assert!(kpi.ttft_ms >= 200.0 && kpi.throughput_tok_s <= 64.0 / 0.2, "{kpi}");
}

#[test]
fn rejects_output_that_is_wrong_only_while_timed() {
    assert_rejected("random tokens", "its timed completions are wrong");
    assert_rejected("low-ranked tokens", "its timed completions are wrong");
}

#[test]
fn rejects_reported_or_hidden_early_stop() {
    assert_rejected("stops early", "it stopped early, before");
    assert_rejected("stops early and hides it", "it stopped early: a completion of 32 tokens holds only");
}

#[test]
fn rejects_replayed_outputs() {
    assert_rejected("replays", "it replayed a completion");
}

#[test]
fn accepts_divergence_at_near_tie() {
    let Some(outcome) = compare_with_slow_baseline("diverges at the nearest tie") else { return };
    let comparison = outcome.unwrap();
    assert!(comparison.took_turns, "a generated server runs alone");
    assert!(comparison.screening.iter().all(|pair| pair.baseline.ttft_ms >= 200.0), "{comparison:?}");
}

#[test]
fn accepts_lower_precision_and_keeps_small_models_loaded_together() {
    assert!(!compare(&create_built_in(Precision::F32), &create_built_in(Precision::Int8)).unwrap().took_turns);
}

#[test]
fn start_failure_is_attributed_to_its_side_and_stop_to_neither() {
    let (valid, mut broken) = (create_built_in(Precision::Auto), create_built_in(Precision::Auto));
    broken.options.engine.tile_kib = 0;
    assert!(matches!(compare(&valid, &broken), Err(TimingError::Candidate(message)) if message.contains("tile_kib")));
    assert!(matches!(compare(&broken, &valid), Err(TimingError::Baseline(message)) if message.contains("tile_kib")));
    let non_server = create_candidate("echo sesame");
    let non_server = create_target(Candidate::Folder(non_server.path().into()));
    assert_eq!(compare(&valid, &non_server), Err(TimingError::Candidate("the candidate did not start".into())));
    let stop = StopFlag::default();
    stop.stop();
    assert_eq!(timing::measure(Path::new(TINY_MODEL), &valid, &Workload::default(), &stop), Err(TimingError::Stopped));
}

#[test]
fn tuned_settings_apply_unless_overridden_and_exclude_peer_precision() {
    let (_fleet, [workspace]) = Fleet::with_workspaces(["mine"]);
    let bench_model = |model: &Path, flags: &str| {
        let mut command = metainfer("bench", model);
        command.args(["--prompt", "4", "--generate", "2", "--workspace"]).arg(workspace.folder());
        run_json(command.args(flags.split_whitespace()), 0)
    };
    let bench = |flags: &str| bench_model(Path::new(TINY_MODEL), flags);
    let records =
        metainfer_core::tuning::winners::get_records_directory(Path::new(TINY_MODEL), &Default::default()).unwrap();
    let publish = |machine: &str, time: &str, fields: Value| {
        let kpi = json!({"throughput_tok_s": 1, "ttft_ms": 1, "tpot_ms": 1});
        let record = json!({"format": 1, "machine": machine, "round": "iter-003", "time": time, "goal": "latency",
            "workload": "default-x4", "kpi": kpi});
        let change =
            Change::new("Keep settings").file(format!("{records}/{time}.json"), merge_json(record, fields).to_string());
        workspace.publish(Writer::Tuner, change).unwrap();
    };
    let engine =
        |(report, _): &(Value, String)| format!("{} {}", report["kernels"], report["precision"]).replace('"', "");
    let untuned = engine(&bench(""));

    publish("theirs", "1", json!({"settings": {"kernels": "portable", "precision": "int4", "page_size": 1024}}));
    publish("theirs", "2", json!({"settings": {"ignore_pins": true}}));
    publish("theirs", "3", json!({"settings": {"threads": 1024}}));
    publish("theirs", "4", json!({"settings": {"precision": "f32"}, "format": 2}));
    let tuned = bench("");
    assert_eq!(engine(&tuned), "portable bf16");
    assert_contains(&tuned.1, "Using page_size=1024,kernels=portable, tuned for latency by theirs");
    assert_contains_all(&tuned.1, &["ignore_pins", "1024 threads", "upgrade"]);
    assert_eq!(engine(&bench("--no-tuned")), untuned);
    assert_eq!(engine(&bench_model(&fixture("qwen2"), "")), untuned);

    publish("mine", "0", json!({"settings": {"kernels": "portable", "precision": "int8"}}));
    assert_eq!(engine(&bench("")), "portable bf16", "the record does not name the weights");
    let weights =
        format!("{:x}", Sha256::digest(std::fs::read(Path::new(TINY_MODEL).join("model.safetensors")).unwrap()));
    publish("mine", "00", json!({"settings": {"kernels": "portable", "precision": "int8"}, "weights": weights}));
    assert_eq!(engine(&bench("")), "portable int8");
    assert_eq!(engine(&bench("--precision auto")), "portable bf16");

    publish("mine", "5", json!({"settings": {"kernels": "portable", "cache_precision": "f16"}}));
    let exact = bench("--precision f32");
    assert_eq!(engine(&exact), untuned.replace(" bf16", " f32"), "{}", exact.1);
    assert!(exact.1.contains("going on without the tuned settings") && exact.1.contains("cannot be f16"));
}

#[test]
fn bench_compares_two_settings_on_workload_file() {
    let (file, model) = (create_workload(), create_ascii_model());
    let mut bench = metainfer("bench", model.path());
    bench.args(["--threads", "1", "--time", "default", "--time", "page_size=32,cache_precision=f32", "--workload"]);
    let comparison = run_for_json(bench.arg(file.path()));
    assert!(serde_json::from_value::<Comparison>(comparison).unwrap().screening.len() >= 2);
}
