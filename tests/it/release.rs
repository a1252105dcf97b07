//! A workspace that the first release stored still opens, and both loops resume in it.

use std::path::Path;
use std::process::Command;

use metainfer_core::EngineOptions;
use metainfer_core::knowledge::Workspace;
use metainfer_core::tuning::winners;
use metainfer_test_support::recording;
use serde_json::Value;
use tempfile::TempDir;

use crate::support::*;

fn extract_workspace() -> TempDir {
    let (directory, archive) = (tempfile::tempdir().unwrap(), recording::fixture("release/workspace.tar.gz"));
    run_for_stdout(Command::new("tar").arg("-xozf").arg(archive).current_dir(&directory));
    run_for_stdout(Command::new("cp").arg("-R").arg(TINY_MODEL).arg("model").current_dir(&directory));
    directory
}

#[track_caller]
fn run_in_workspace(directory: &Path, arguments: &[&str]) -> Value {
    let mut command = metainfer_in(&directory.join("home"), &[]);
    run_for_json(command.args(arguments).args(["--workspace", "workspace"]).current_dir(directory))
}

fn read_state(directory: &Path, loop_directory: &str) -> Value {
    read_json(directory.join("workspace").join(loop_directory).join("state.json"))
}

#[test]
fn released_states_lose_no_field_and_the_queued_change_is_pushed() {
    let directory = extract_workspace();
    let directory = directory.path();
    let status = run_in_workspace(directory, &["status", "--offline"]);
    assert_json_includes(&status["learning"], &read_state(directory, "evolution"));
    assert_json_includes(&status["tuning"]["state"], &read_state(directory, "master"));

    let workspace = Workspace::open(directory.join("workspace")).unwrap();
    assert_eq!(workspace.sync().unwrap().pushed, 1);
    assert!(workspace.snapshot().unwrap().read("fleet/gpu-1/iter-002.md").unwrap().is_some());
}

#[test]
fn released_race_resumes_its_interrupted_round_with_a_released_recording() {
    let directory = extract_workspace();
    let arguments = ["learn", "model", "--again", "--reference", RECORDING_PATH];
    let stored = read_state(directory.path(), "evolution");
    let result = run_in_workspace(directory.path(), &arguments);
    assert_eq!((&result["outcome"], &result["rounds"]), (&"won".into(), &1.into()));
    assert_eq!(result["target"], stored["target"]);
}

#[test]
fn released_tuning_task_resumes_on_the_same_hardware_and_restarts_on_other_hardware() {
    let directory = extract_workspace();
    let directory = directory.path();
    let (stored, workspace) = (read_state(directory, "master"), Workspace::open(directory.join("workspace")).unwrap());
    // Tuned settings are stored per hardware, which is also part of a task's id.
    let is_same_hardware = winners::best(&workspace, directory.join("model"), &EngineOptions::default()).is_some();
    run_in_workspace(directory, &["tune", "model", "--workload", "workload.jsonl", "--rounds", "0"]);
    let state = read_state(directory, "master");
    assert_eq!(state["task"] == stored["task"], is_same_hardware, "{state}");
    if is_same_hardware {
        assert_json_includes(&state["history"], &stored["history"]);
    }
}
