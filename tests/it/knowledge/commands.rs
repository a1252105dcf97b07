//! `knowledge list|show|search|sync` and `doctor`, through the CLI.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use super::*;

#[test]
fn list_show_and_search_find_notes_after_sync() {
    let (fleet, [a, _]) = Fleet::with_workspaces(["a", "b"]);
    let issue = |round| Note::issue(&Origin::new("a", round), "oom", "显存不足", Severity::Major, "换成 Wombat\x1b[2J");
    a.publish(Writer::Learner, Change::new("Report").note(&issue("evo-001")).note(&issue("evo-002"))).unwrap();
    let knowledge = |arguments: &[&str]| {
        let mut command = fleet.metainfer(&["knowledge"]);
        command.args(arguments).env("METAINFER_WORKSPACE", "b");
        command
    };
    assert_eq!(run_for_json(knowledge(&["search", "wombat"]))["matches"], serde_json::json!([]));
    assert_eq!(run_for_json(knowledge(&["sync"]))["pulled"], true);

    assert_contains(run_for_stdout(knowledge(&["list", "08_issues"])), "major issue: 显存不足 (2 reports)");
    let listed = run_for_json(knowledge(&["list"]));
    assert_eq!(listed["issues"][0]["notes"][1]["front_matter"]["round"], "evo-002");
    assert!(listed["notes"].as_array().unwrap().iter().any(|note| note["title"] == "llama"));
    assert_eq!(run_for_json(knowledge(&["search", "WOMBAT", "显存", "002"]))["matches"].as_array().unwrap().len(), 1);

    let output = run_for_stdout(knowledge(&["show", "a+evo-001+oom.md"]));
    assert!(output.contains("换成 Wombat") && !output.contains('\x1b'));
    assert_contains(run_failing(knowledge(&["show", "README.md"])), "files, such as");
    assert_contains(run_failing(knowledge(&["show", "../remote.git/config"])), "no file");
    assert!(!fleet.path("home").exists());
}

#[test]
fn doctor_passes_healthy_machine_and_reports_each_failure() {
    let fleet = Fleet::new();
    let directory = fleet.join("a").folder().to_owned();
    write_program(&directory.join("环境 一/bin/python3"), "true");
    write_file(fleet.path("模型/config.json"), "{}");
    let paths = "\u{feff}export PYTHON_PATH=\"${AGENT_INFER_ROOT}/环境 一/bin\"\r\nexport MODEL_DIR=${MODEL_DIR:-$HOME/模型}\r\n";
    write_file(directory.join(".env_agent_infer"), paths);
    let refs = fleet.git(&["for-each-ref"]);
    let doctor = || fleet.metainfer(&["doctor", "--workspace", "a", "--json"]);
    let healthy = run_for_json(doctor());
    assert!(healthy["checks"].as_array().unwrap().iter().all(|check| check["status"] == "ok"), "{healthy}");
    assert_eq!(fleet.git(&["for-each-ref"]), refs);

    Workspace::join(&fleet.remote(), fleet.path("twin"), "a").unwrap();
    write_program(&fleet.path("remote.git/hooks/pre-receive"), "exit 1");
    fs::remove_dir_all(fleet.path("模型")).unwrap();
    fs::remove_file(directory.join("环境 一/bin/python3")).unwrap();
    std::os::unix::fs::symlink(fleet.path("gone"), directory.join("knowledge/vllm")).unwrap();
    write_file(directory.join(".gitignore"), "!/engine\n");
    let failed = || {
        let report: Value = serde_json::from_str(&run_failing(doctor())).unwrap();
        let failed = report["checks"].as_array().unwrap().iter().filter(|check| check["status"] == "failed");
        failed.map(|check| check["name"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(failed(), "writable machine_id model python links private_state");
    assert_contains(fleet.run_offline(failed), "remote writable");
}

#[test]
fn token_in_remote_url_is_redacted() {
    let fleet = Fleet::new();
    let directory = fleet.join("a").folder().to_owned();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://s3cret@{}/a.git", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut connection in listener.incoming().flatten() {
            BufReader::new(&connection).lines().map_while(Result::ok).find(String::is_empty);
            let response =
                "HTTP/1.1 401 No\r\nwww-authenticate: Basic\r\ncontent-length: 0\r\nconnection: close\r\n\r\n";
            let _ = connection.write_all(response.as_bytes());
        }
    });
    git(&directory, &["remote", "set-url", "origin", &address]);
    let join = ["join", &address, "b", "--machine-id=b"];
    for arguments in
        [&["knowledge", "sync", "--workspace=a"][..], &["doctor", "--workspace=a"], &["init", &address], &join]
    {
        let output = run_failing(fleet.metainfer(arguments).arg("--verbose").env("no_proxy", "127.0.0.1"));
        assert!(output.contains("http://***@127.0.0.1") && !output.contains("s3cret"), "{output}");
    }
    assert!(!format!("{:?}", Workspace::open(directory).unwrap()).contains("s3cret"));
}
