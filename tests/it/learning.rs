//! `metainfer learn` and `status`, and serving what has been learned.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Command;

use metainfer_core::coverage;
use metainfer_core::fetch::HubOptions;
use metainfer_core::knowledge::Workspace;
use metainfer_core::model::ModelError;
use serde_json::json;

use crate::support::*;

const SMALL: &str = "distilbert/distilgpt2";
const LARGER: &str = "openai-community/gpt2";

#[track_caller]
fn assert_fails(command: Command, cause: &str) {
    let (document, log) = run_json(command, 1);
    assert_contains(document["error"].as_str().unwrap(), cause);
    assert_eq!(log.matches("error: ").count(), 1, "{log}");
}

/// Returns whether `model` is available, downloading it into the Hugging Face cache on first use.
pub fn is_model_available(model: &str) -> bool {
    match coverage::check(model, &[], &HubOptions::from_env(), drop) {
        Err(error @ (ModelError::Download { .. } | ModelError::NotFound { .. })) => {
            skip(error);
            false
        }
        checked => checked.map(|_| true).unwrap(),
    }
}

#[test]
fn three_learners_have_one_winner_and_every_machine_serves_a_larger_model() {
    if !is_model_available(SMALL) || !is_model_available(LARGER) {
        return;
    }
    let directory = tempfile::tempdir().unwrap();
    let (home, other) = (&directory.path().join("家 home"), directory.path().join("other"));
    let remote = run_for_json(metainfer_in(home, &[&"status"]))["remote"].clone();
    Workspace::join(remote.as_str().unwrap(), &other, "other").unwrap();
    assert_fails(metainfer_in(home, &[&"chat", &LARGER, &"Hi"]), "metainfer learn openai-community/gpt2");

    let (result, log) = run_json(metainfer_in(home, &[&"learn", &SMALL, &"--learners", &"3"]), 0);
    assert_eq!((&result["outcome"], &result["rounds"]), (&json!("won"), &json!(2)), "{log}");
    let winner = result["winner"].as_str().unwrap();
    for learner in result["learners"].as_array().unwrap() {
        assert_eq!(learner["outcome"], if learner["machine"] == winner { "won" } else { "lost" }, "{log}");
    }
    assert_contains(&log, &format!("[{winner}] evo-001 started in phase attempt_with_opensource"));
    assert_contains(&log, &format!("[{winner}] evo-002 started in phase verify_without_opensource"));
    assert_contains(&log, &format!("[{winner}] L3 review: passed"));
    let (status, _) = run_json(metainfer_in(home, &[&"status"]), 0);
    assert_eq!(["victories", "fleet"].map(|list| status[list].as_array().unwrap().len()), [1, 3], "{status}");
    assert_eq!(run_for_json(metainfer_in(home, &[&"learn", &LARGER]))["outcome"], "covered");

    // The state left by a learner that was killed before the race was won.
    let killed = json!({"target_model": SMALL, "target": result["target"], "evo_round": 1,
        "phase": "attempt_with_opensource", "entry_reason": "coverage_fail"});
    write_file(home.join("workspace/evolution/state.json"), killed.to_string());
    let status = run_for_stdout(metainfer_in(home, &[&"status"]));
    assert_contains(status, &format!("unfinished here, and {winner} has won"));

    // This workspace has not pulled since it joined.
    let (_server, client) = Process::serve(&mut metainfer_in(home, &[&"serve", &LARGER, &"--workspace", &other]));
    let request = json!({"prompt": "Monday, Tuesday, Wednesday,", "max_tokens": 3, "temperature": 0});
    assert_eq!(client.post(COMPLETIONS, &request).json()["choices"][0]["text"], " Thursday, Friday");
}

#[cfg(unix)]
#[test]
fn workspace_runs_one_race_at_a_time_and_leaks_no_learner() {
    if !is_model_available(SMALL) {
        return;
    }
    let home = tempfile::tempdir().unwrap();
    let learn = || metainfer_in(home.path(), &[&"learn", &SMALL, &"--learners", &"2"]);
    // A learner holds its workspace's lock until it exits.
    let all_exited = || {
        let open_workspace =
            |number| Workspace::open(home.path().join(format!("workspace/iterations/learners/{number}")));
        [1, 2].into_iter().all(|number| try_lock_loop(open_workspace(number).unwrap().folder(), "learn").is_some())
    };
    for signal in ["INT", "KILL"] {
        let mut process = Process(learn().spawn().unwrap());
        let mut log = BufReader::new(process.0.stderr.take().unwrap());
        let lines = (&mut log).lines().map(Result::unwrap);
        let mut rounds = lines.filter(|line| line.contains("] evo-001 started in phase attempt_with"));
        assert!(rounds.nth(1).is_some(), "the learners did not begin");
        assert_fails(metainfer_in(home.path(), &[&"learn", &SMALL]), "already running");

        process.signal(signal);
        let status = process.0.wait().unwrap();
        if signal == "INT" {
            assert!(status.code() == Some(1) && all_exited());
            assert!(read_all(log).ends_with("error: stopped; learning the same model again resumes from here\n"));
        }
        wait_until("no learner is left", all_exited);
    }
    assert_eq!(run_for_json(metainfer_in(home.path(), &[&"status"]))["victories"], json!([]));
}

#[test]
fn built_in_architecture_needs_neither_git_nor_valid_workspace() {
    let directory = tempfile::tempdir().unwrap();
    let home = &directory.path().join("home");
    let chat = |model: &Path| {
        let mut command = metainfer_in(home, &[&"chat", &model, &"Hi", &"--max-tokens", &"1", &"--threads", &"1"]);
        command.env("PATH", "");
        command
    };
    let unknown = create_unsupported_model();
    assert_eq!(run_json(chat(Path::new(TINY_MODEL)), 0).1, "");
    assert_fails(chat(unknown.path()), "metainfer learn");
    assert!(!home.exists());

    assert_eq!(run_for_json(metainfer_in(home, &[&"learn", &TINY_MODEL]))["outcome"], "covered");
    assert_eq!(run_json(chat(Path::new(TINY_MODEL)), 0).1, "");
    write_file(home.join("workspace/.git/metainfer/workspace.json"), "{");
    assert!(run_json(chat(Path::new(TINY_MODEL)), 0).1.contains("workspace.json"));
}

#[test]
fn rejects_unusable_reference_before_first_round() {
    let (home, unknown) = (tempfile::tempdir().unwrap(), create_unsupported_model());
    let learn = |flag: &str, value: &str| metainfer_in(home.path(), &[&"learn", &unknown.path(), &flag, &value]);
    assert_fails(learn("--reference", "http://127.0.0.1:9"), "a URL cannot prove a recipe");
    let mut parallel = learn("--learners", "2");
    parallel.arg("--reference=-no such.json");
    assert_fails(parallel, "-no such.json");
    write_file(home.path().join("workspace/.env_agent_infer"), "export PYTHON_PATH=/no/such/bin\n");
    assert_fails(learn("--learners", "1"), "/no/such/bin");
    assert_fails(learn("--learners", "2"), "/no/such/bin");
    assert!(!home.path().join("workspace/evolution/state.json").exists());
}
