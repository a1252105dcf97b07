//! `metainfer verify` and `metainfer reference`: their output and their exit status.

use std::process::Command;

use super::proxy::Proxy;
use super::*;

/// Asserts exit code `status` on a machine with no Python. Returns stdout and stderr.
#[track_caller]
fn run_without_python(command: &mut Command, status: i32) -> (String, String) {
    let home = tempfile::tempdir().unwrap();
    expect_exit(command.env("METAINFER_HOME", home.path()).env("PATH", home.path()), status)
}

pub(super) fn verify_command() -> Command {
    let mut command = metainfer("verify", TINY_MODEL);
    command.args(["--threads", "1", "--reference", RECORDING_PATH]);
    command
}

#[test]
fn verify_prints_one_json_document_with_every_gate() {
    let (stdout, stderr) = run_without_python(verify_command().arg("--json"), 0);
    let document: Value = serde_json::from_str(&stdout).unwrap();
    assert_eq!(document["passed"], true, "{stderr}");
    assert_eq!(collect_field(&document["gates"], "/gate"), ["L0", "L1", "L2", "L3"]);
    assert!(document.get("regression").is_none() && stderr.contains("L1 correctness"));
}

#[test]
fn failed_gate_exits_with_3_and_reports_case_and_token() {
    let wrong = Proxy::new(|call| call.edit_logprobs(|logprob| json!(logprob - 0.01)));
    let (stdout, _) = run_without_python(verify_command().args(["--precision", "f32", "--url", &wrong.url()]), 3);
    assert_contains_all(stdout, &["L1 correctness: FAILED", "case 1 (", "completion token 1", "should have"]);
}

#[test]
fn built_in_engine_is_the_reference_without_python() {
    let (correct, wrong) = (Running::tiny(), Proxy::new(|call| call.edit_logprobs(|logprob| json!(logprob - 0.01))));
    for (url, status) in [(correct.url(), 0), (wrong.url(), 3)] {
        let flags = ["--precision", "f32", "--url", &url];
        let (stdout, _) = run_without_python(metainfer("verify", TINY_MODEL).args(flags), status);
        assert_contains(stdout, "against the built-in engine");
    }
}

#[test]
fn two_candidates_are_a_usage_error() {
    run_without_python(verify_command().args(["--url", "x", "--candidate", "y"]), 2);
}

#[test]
fn missing_reference_error_lists_remedies() {
    let directory = tempfile::tempdir().unwrap();
    let out = directory.path().join("out.json");
    for command in [&mut metainfer("verify", TINY_MODEL), metainfer("reference", TINY_MODEL).arg("--out").arg(&out)] {
        assert_contains_all(run_without_python(command, 1).1, &["pip install", "--python", "--reference FILE"]);
    }
    assert!(!out.exists());
}
