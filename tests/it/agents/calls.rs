//! The agent sandbox, through the CLI. Single invocations have unit tests in the `agent` module.

use std::fs::File;
use std::process::Stdio;

use metainfer_core::sandbox::Sandbox;
use tempfile::TempDir;

use super::*;

/// An agent that hangs after spawning a process in a new session. Both hold a file lock until they exit.
const HANGING_AGENT: &str =
    r#"sh -c 'exec 9>"$STATE/lock"; flock 9; (setsid env -i sleep 600 &); touch "$STATE/ready"; sleep 600'"#;

fn create_tune_command(home: &Path, sandbox: &str, agent: &str) -> Command {
    let (mut command, state) = (metainfer_in(home, &[]), home.join("state"));
    fs::create_dir_all(&state).unwrap();
    let workload = home.join("workload.jsonl");
    write_file(&workload, r#"{"prompt": "Hi", "max_tokens": 4}"#);
    command.args(["tune", TINY_MODEL, "--rounds", "1", "--threads", "1", "--sandbox", sandbox, "--agent", agent]);
    command.arg("--workload").arg(workload);
    command.arg("--agent-state").arg(&state).arg("--agent-env=STATE").env("STATE", &state);
    command
}

fn is_available(sandbox: &str) -> bool {
    sandbox.parse::<Sandbox>().unwrap().check().map_err(skip).is_ok()
}

/// A home directory with a `bwrap` that fails as it does in a container.
fn mock_container() -> TempDir {
    let home = tempfile::tempdir().unwrap();
    write_program(&home.path().join("bwrap"), "echo No permissions to create new namespace; exit 1");
    home
}

#[test]
fn interrupt_or_kill_leaves_no_agent_process() {
    for sandbox in ["bubblewrap", "landlock"].into_iter().filter(|sandbox| is_available(sandbox)) {
        let home = tempfile::tempdir().unwrap();
        let (ready, lock) = (home.path().join("state/ready"), home.path().join("state/lock"));
        let is_unlocked = || File::open(&lock).unwrap().try_lock().is_ok();
        for signal in ["INT", "KILL"] {
            let mut command = create_tune_command(home.path(), sandbox, HANGING_AGENT);
            let mut running = Process(command.stdout(Stdio::null()).stderr(Stdio::inherit()).spawn().unwrap());
            wait_until("the agent works", || {
                assert_eq!(running.0.try_wait().unwrap(), None);
                fs::remove_file(&ready).is_ok()
            });
            assert!(!is_unlocked());
            running.signal(signal);
            running.0.wait().unwrap();
            assert!(signal == "KILL" || is_unlocked(), "{sandbox}");
            wait_until("the agent has ended", is_unlocked);
        }
    }
}

#[test]
fn broken_sandbox_is_rejected_unless_disabled() {
    let home = mock_container();
    let (agent, ran) = (r#"sh -c 'touch "$STATE/ran"'"#, home.path().join("state/ran"));
    let path = prepend_to_path(home.path());
    let run_tune = |sandbox| capture_output(create_tune_command(home.path(), sandbox, agent).env("PATH", &path));
    let (status, stdout, stderr) = run_tune("bubblewrap");
    assert_contains_all(stdout + &stderr, &["No permissions to create new namespace", "--sandbox off"]);
    assert!(status != Some(0) && !ran.exists());
    run_tune("off");
    assert!(ran.exists());
}

#[test]
fn doctor_reports_available_sandboxes() {
    let home = mock_container();
    let get_detail = |path| {
        let (_, stdout, _) = capture_output(metainfer_in(home.path(), &[&"doctor", &"--json"]).env("PATH", path));
        let report: Value = serde_json::from_str(&stdout).unwrap();
        report["checks"].as_array().unwrap().iter().find(|check| check["name"] == "sandbox").unwrap()["detail"].clone()
    };
    if is_available("bubblewrap") && is_available("landlock") {
        assert_eq!(get_detail(std::env::var_os("PATH").unwrap()), "bubblewrap works and is used; landlock works too");
        assert_eq!(get_detail(prepend_to_path(home.path())), "only landlock works, and is used");
    }
}
