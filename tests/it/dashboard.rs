//! `metainfer dashboard` on a real remote populated by `learn` and `tune`, in Chromium and over plain HTTP.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use metainfer_core::StopFlag;
use metainfer_core::evolution::{Brief, LearnError, LearnOptions, Outcome, Roles, Work, learn_with};
use metainfer_core::knowledge::{Change, Note, Origin, Severity, Writer};
use metainfer_core::race::{self, Claim, Race, RaceKind, Target};
use metainfer_core::reference::Source;
use serde_json::Value;

use crate::support::*;

/// `ELSEWHERE` is replaced by a second origin that the test listens on.
const XSS_NOTE: &str = r#"<script>document.title = "run"</script>

<img src="ELSEWHERE/raw.png" onerror="document.title = 'run'">

旋转位置编码 is **bold**, <b onclick="alert(1)">inline</b> is not. ![image](ELSEWHERE/image.png)
[script](javascript:alert(1)) <javascript:alert(2)> [web](ELSEWHERE/page) [operators](../03_operators/rotary.md)"#;

impl Fleet {
    /// Uses a separate workspace, so that all its data comes from the remote.
    fn dashboard(&self) -> Command {
        let mut command = metainfer("dashboard", "--interval=0.1");
        command.arg("--workspace").arg(self.join("watch").folder()).env("no_proxy", "127.0.0.1");
        command
    }

    /// Runs the real gates on the tiny Llama under an unsupported `model_type`.
    fn learn(&self, machine: &str, recipe: String, rounds: u32) -> Outcome {
        struct FixedRecipe(String);
        impl Roles for FixedRecipe {
            fn implement(&mut self, _: &Brief) -> Result<Work, LearnError> {
                Ok(Work::Recipe { toml: rename_model_type(&self.0), account: "照搬 llama。".into() })
            }
        }
        let (model, mut options) = (create_unsupported_model(), LearnOptions::default());
        write_file(self.path("wombat.json"), rename_model_type(&read_file(RECORDING_PATH)));
        options.reference.source = Some(Source::new(self.path("wombat.json")));
        (options.label, options.engine.threads, options.caps.rounds) = (Some("<i>袋熊</i>".into()), Some(1), rounds);
        let (model, stop) = (model.path().to_str().unwrap(), StopFlag::default());
        learn_with(&self.join(machine), model, &options, &mut FixedRecipe(recipe), &stop, drop).unwrap().outcome
    }
}

/// Returns the paths of Chromium and playwright-core.
fn find_browser() -> Option<[PathBuf; 2]> {
    let playwright = std::env::var_os("METAINFER_TEST_PLAYWRIGHT").map(PathBuf::from);
    let found = which::which("node").and(which::which("chromium")).ok().zip(playwright);
    let reason = "it needs `chromium` and `node` on PATH, and playwright-core's directory in METAINFER_TEST_PLAYWRIGHT";
    needed(found, reason).map(Into::into)
}

#[test]
fn chromium_shows_live_races_tuning_runs_and_notes_without_running_their_scripts() {
    let Some(browser) = find_browser() else { return };
    let (fleet, other_origin) = (Fleet::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let (_dashboard, client) = Process::serve(fleet.dashboard().arg("--api-key=secret"));
    let mut node = Command::new("node");
    node.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients/dashboard.cjs"));
    node.args(browser).arg(format!("http://{}", client.0));
    let mut node = Process(node.stdout(Stdio::piped()).spawn().unwrap());

    // The script prints the next step, then waits for its effect on the page.
    for step in BufReader::new(node.0.stdout.take().unwrap()).lines().map(Result::unwrap) {
        match step.as_str() {
            "fail a round" => {
                let wrong = LLAMA_RECIPE.replace("\"$hidden_act\"", "{ first = [\"gelu\", \"$hidden_act\"] }");
                assert_eq!(fleet.learn("gpu-1", wrong, 1), Outcome::GaveUp);
            }
            "write notes" => {
                let body = XSS_NOTE.replace("ELSEWHERE", &format!("http://{}", other_origin.local_addr().unwrap()));
                let note = Note::experience(&Origin::new("agent", "iter-001"), "<u>不可信</u>", &body);
                let change = Change::new("Add notes").note(&note).file("later.md", "---\nformat: 2\n---\n");
                fleet.join("agent").publish(Writer::Person, change).unwrap();
            }
            "win" => assert_eq!(fleet.learn("gpu-2", LLAMA_RECIPE.into(), 2), Outcome::Won),
            "tune" => {
                write_file(fleet.path("workload.jsonl"), r#"{"prompt": "Once", "max_tokens": 4}"#);
                let mut tune = metainfer("tune", TINY_MODEL);
                tune.args(["--rounds=1", "--workload"]).arg(fleet.path("workload.jsonl"));
                run_for_stdout(tune.arg("--workspace").arg(fleet.join("gpu-3").folder()));
            }
            "lose the remote" => fs::rename(fleet.remote(), fleet.path("away")).unwrap(),
            "find the remote" => fs::rename(fleet.path("away"), fleet.remote()).unwrap(),
            unknown => panic!("{unknown}"),
        }
    }
    assert!(node.0.wait().unwrap().success());
    other_origin.set_nonblocking(true).unwrap();
    assert!(other_origin.accept().is_err(), "the browser connected to another origin");

    // The plot's medians are those that the verdict was based on.
    let get = |path: &str| client.send("GET", path, &[("authorization", "Bearer secret")], b"").json();
    let run = get(&format!("/api/run?id={}", get("/api/fleet")["runs"][0]["id"].as_str().unwrap()));
    let local = read_json(fleet.path("gpu-3/master/results/iter-001.json"));
    for side in ["baseline", "candidate"] {
        for metric in ["throughput_tok_s", "ttft_ms", "tpot_ms"] {
            let (plotted, measured) = (&run["rounds"][0]["figures"][metric][side], &local["timings"][side][metric]);
            let difference = plotted["median"].as_f64().unwrap() - measured.as_f64().unwrap();
            assert!(difference.abs() < 0.001, "{plotted} {measured}");
            assert!(plotted["runs"].as_u64().unwrap() >= 2, "{plotted}");
        }
    }
}

fn poll_until(client: Client, path: &str, predicate: impl Fn(&Value) -> bool) -> Value {
    wait_until(&format!("{path} is updated"), || predicate(&client.get(path).json()));
    client.get(path).json()
}

#[test]
fn reports_unreadable_files_and_serves_the_rest() {
    let (fleet, model) = (Fleet::new(), create_unsupported_model());
    let (workspace, mut claim) = (fleet.join("a"), Claim::new("1"));
    claim.recipe = Some(rename_model_type(LLAMA_RECIPE));
    Race::new(&workspace, &Target::of_model(model.path(), "wombat", RaceKind::Recipe).unwrap()).claim(&claim).unwrap();
    let (_dashboard, client) = Process::serve(&mut fleet.dashboard());
    assert_eq!(client.get("/api/fleet").json()["races"][0]["winner"], "a");

    race::revoke(&workspace, "wombat", "错了").unwrap();
    let victory = "notebooks-cn/02_model_specifics/x/victories/recipe-0000000000000000-0000000000000000.json";
    let issue = |machine, cause| Note::issue(&Origin::new(machine, "evo-001"), "失败", cause, Severity::Major, "正文");
    let change = Change::new("Damage")
        .file("fleet/a/evo-001.md", "---\nformat: 1\nmachine: \"a")
        .file("huge.md", "x".repeat(2 << 20))
        .file(victory, r#"{"format": 7}"#)
        .file("private.txt", "not a note")
        .note(&issue("a", "Wrong 旋转"))
        .note(&issue("b", "wrong  旋转"));
    workspace.publish(Writer::Person, change).unwrap();

    let overview = poll_until(client, "/api/fleet", |overview| overview["problem_count"] == 3);
    let expected =
        ["evo-001.md: its front matter is damaged", "huge.md is larger than 1 MiB", ".json: it is in format 7"];
    assert_contains_all(&overview["problems"], &expected);
    assert_eq!([&overview["races"][0]["state"], &overview["races"][1]["state"]], ["reopened", "unreadable"]);
    let race = client.get(&format!("/api/race?id={}", overview["races"][0]["id"].as_str().unwrap())).json();
    assert_eq!(race["victories"][0]["revoked"], "错了");

    let found = client.get("/api/notes?limit=9&folder=08_issues&q=WRONG+%E6%97%8B%E8%BD%AC").json();
    assert_eq!([&found["total"], &found["entries"][0]["reports"]], [1, 2], "{found}");
    client.get("/api/note?path=huge.md").assert_error(422, "unreadable", "larger than");
    client.get("/api/note?path=private.txt").assert_error(404, "not_found", "private.txt");
    let recipe = client.get(&format!("/api/note?path={LLAMA_RECIPE_PATH}")).json();
    assert_eq!(recipe["body"][1], LLAMA_RECIPE);
}

#[test]
fn remote_timeout_error_redacts_credentials() {
    let (fleet, unresponsive) = (Fleet::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let (_dashboard, client) = Process::serve(fleet.dashboard().env("METAINFER_REMOTE_TIMEOUT", "1"));
    let host = unresponsive.local_addr().unwrap();
    let url = format!("http://me:hunter2@{host}/a");
    run_for_stdout(Command::new("git").args(["remote", "set-url", "origin", &url]).current_dir(fleet.path("watch")));

    let status =
        poll_until(client, "/api/status", |status| status["error"].to_string().contains(&format!("***@{host}")));
    assert!(!status.to_string().contains("hunter2"), "{status}");
    assert!(client.get("/api/fleet").json()["notes"].as_u64().unwrap() > 0);
}

#[test]
fn applies_the_same_access_control_as_the_server() {
    let fleet = Fleet::new();
    assert_contains(expect_exit(fleet.dashboard().args(["--host=0.0.0.0", "--port=0"]), 1).1, "needs a key");

    let (_keyless, client) = Process::serve(fleet.dashboard().arg("--allow-host=fleet.example"));
    for path in ["/", "/api/fleet"] {
        client.send("GET", path, &[("host", "other.example")], b"").assert_error(403, "host_not_allowed", "other");
        client.send("GET", path, &[("origin", "https://a.example")], b"").assert_error(403, "origin_not_allowed", "");
        assert_eq!(client.send("GET", path, &[("host", "fleet.example")], b"").status, 200);
    }

    let (_keyed, client) = Process::serve(fleet.dashboard().env("METAINFER_API_KEY", "secret"));
    assert_eq!(client.get("/").status, 200);
    for route in ["status", "fleet", "race", "run", "notes", "note"] {
        client.get(&format!("/api/{route}")).assert_error(401, "invalid_api_key", "needs its API key");
    }
}
