//! Agent-generated servers, and their approval before another machine serves them.

use std::os::unix::fs::PermissionsExt;

use metainfer_core::knowledge::Source;
use metainfer_core::race::{self, Claim, Race, RaceKind, Target};

use super::scripted::{ScriptedModel, format_directory_edits, format_file_edit};
use super::*;
use crate::gates::directories::EXAMPLE;

fn get_winning_source(workspace: &Workspace) -> Source {
    race::winning_server(workspace, &Target::of_model(TINY_MODEL, "", RaceKind::Server).unwrap()).unwrap().unwrap().1
}

#[test]
fn aider_wins_a_server_race_and_a_peer_serves_the_result_after_approval() {
    let (Some(aider), Some(python)) = (installed("METAINFER_TEST_AIDER"), installed("METAINFER_TEST_PYTHON")) else {
        return;
    };
    let model = ScriptedModel::start(|prompt| match prompt {
        _ if prompt.contains("Write the implementer's plan") => {
            format_file_edit("answer.md", "方案：numpy 写的 Llama。")
        }
        _ if prompt.contains("Write a whole inference server in your") => format_directory_edits(Path::new(EXAMPLE)),
        _ if prompt.contains("has passed every other check") => format_file_edit("answer.md", "PASS\n符合契约。"),
        _ if prompt.contains("Write the draft") => format_file_edit("answer.md", "整理：RMSNorm、RoPE、SwiGLU。"),
        _ => "Nothing to do.".into(),
    });
    let machine = Machine::new();
    let mut learn =
        machine.metainfer(&[&"learn", &TINY_MODEL, &"--engine", &"--repairs=0", &"--threads=1", &"--python", &python]);
    model.configure_aider(&mut learn, &aider);
    assert_wins(&mut learn, 2);
    assert_eq!(machine.list_calls("evo-001"), "consolidator explorer implementer spec_reviewer");
    assert_eq!(machine.list_calls("evo-002"), "spec_reviewer verifier");
    let verifier_prompt = model.prompts().into_iter().find(|prompt| prompt.contains("You have only the notes"));
    assert_contains(verifier_prompt.unwrap(), "整理：RMSNorm、RoPE、SwiGLU。");
    assert!(machine.read_state()["spend"].as_f64().unwrap() > 0.0);
    assert_eq!(run_for_json(learn_again(&machine))["outcome"], "covered");

    let (other, exported) = (machine.path("other"), machine.path("exported"));
    Workspace::join(machine.workspace().remote(), &other, "other").unwrap();
    let export =
        run_for_json(machine.metainfer(&[&"knowledge", &"export", &TINY_MODEL, &exported, &"--workspace", &other]));
    let digest = export["digest"].as_str().unwrap();
    assert_eq!(Source::read(&exported).unwrap(), get_winning_source(&machine.workspace()));
    let serve =
        || machine.metainfer(&[&"serve", &TINY_MODEL, &"--workspace", &other, &"--python", &python, &"--engine"]);
    assert_contains(run_for_error(serve().arg("--port=0")), &format!("--approve {digest}"));

    let (_server, client) = Process::serve(serve().args(["--approve", digest]));
    let request =
        json!({"prompt": "Monday, ", "max_tokens": 6, "temperature": 0, "repetition_penalty": 1, "ignore_eos": true});
    let built_in = Running::tiny();
    let [actual, expected] = [client, built_in.client].map(|client| client.post(COMPLETIONS, &request).json());
    assert_eq!(actual["choices"][0]["text"], expected["choices"][0]["text"]);
}

fn learn_again(machine: &Machine) -> Command {
    machine.metainfer(&[&"learn", &TINY_MODEL, &"--engine", &"--agent=false"])
}

#[test]
fn verifier_cannot_read_earlier_server_and_its_own_is_published() {
    let Some(python) = installed("METAINFER_TEST_PYTHON") else { return };
    let machine = Machine::new();
    let cases = r#"
        *:implementer) cp "$BRIEF"/example/* .; head -c 20 "$BRIEF/practice.json"; echo "first$((1+1))draft" >mark.txt
            printf '#!/bin/sh\necho no such "mod"ule; exit 1' >serve.sh; check; cp "$BRIEF/example/serve.sh" . ;;
        *:verifier) grep -rsl "first$((1+1))draft" "$METAINFER_HOME" "$WORKSPACE"/iterations/before-evo-002/mark.txt | sed 's/^/COULD READ /'
            try_read "$METAINFER_HOME/knowledge.git/HEAD" "$WORKSPACE/.git/HEAD" "$WORKSPACE/evolution/strategies/evo-001.json"
            cp "$BRIEF"/example/* .; echo rebuilt >mark.txt; mkdir __pycache__; echo x >__pycache__/x; echo key >.env ;;"#;
    let mut learn = machine.learn(cases);
    assert_wins(learn.args(["--engine", "--repairs=0", "--reference", RECORDING_PATH, "--python"]).arg(python), 2);
    let expected = [r#"[{"kind":"#, "FAIL\nL0 contracts: FAILED", "no such module"];
    assert_contains_all(machine.read_transcript("evo-001/implementer"), &expected);
    assert_contains(machine.read_all_text("iterations/before-evo-002"), "first2draft");
    let transcript = machine.read_transcript("evo-002/verifier");
    assert!(!transcript.contains("COULD READ"), "{transcript}");
    assert!(!machine.read_all_text("notebooks-cn").contains("first2draft"));
    let source = get_winning_source(&machine.workspace());
    assert_eq!(["mark.txt", ".env", "__pycache__/x"].map(|name| source.text(name)), [Some("rebuilt\n"), None, None]);
    assert_contains(run_for_error(learn_again(&machine).arg("--again")), "metainfer verify --candidate");
}

#[test]
fn generated_server_cannot_wrap_an_existing_engine() {
    let machine = Machine::new();
    let cases = format!(
        r#"*:implementer) printf '#!/bin/sh\nexec "{EXECUTABLE}" serve "$MODEL_DIR" --port "$1"' >serve.sh; check ;;"#
    );
    let reason = run_until_limit(machine.learn(&cases).args(["--engine", "--repairs=0", "--max-rounds=1"]));
    assert_contains(reason, "did not start");
    assert_contains(machine.read_transcript("evo-001/implementer"), "Permission denied");
}

#[test]
fn pulled_server_runs_only_with_approved_digest() {
    let (machine, model) = (Machine::new(), create_unsupported_model());
    let (directory, marker) = (machine.path("server"), machine.path("it ran"));
    let serve = || machine.metainfer(&[&"serve", &model.path(), &"--port=0"]);
    write_file(directory.join("serve.sh"), format!("#!/bin/sh\ntouch '{}'; echo bye\n", marker.display()));
    let workspace = machine.workspace();
    assert_contains(run_for_error(serve().arg("--engine")), "no server has won");
    assert!(!run_for_error(serve()).contains("--engine"));

    let not_executable = Source::read(&directory).unwrap();
    fs::set_permissions(directory.join("serve.sh"), fs::Permissions::from_mode(0o755)).unwrap();
    let (mut claim, source) = (Claim::new("1"), Source::read(&directory).unwrap());
    claim.source = Some(source.clone());
    Race::new(&workspace, &Target::of_model(model.path(), "", RaceKind::Server).unwrap()).claim(&claim).unwrap();
    assert_contains(run_for_error(serve()), "it runs only if you ask: add --engine");
    let run_unsandboxed =
        |digest: &str| run_for_error(serve().args(["--engine", "--sandbox=off", "--approve", digest]));
    for digest in ["", &source.digest()[..12], &not_executable.digest()] {
        assert_contains(run_unsandboxed(digest), "has not been approved");
    }
    let approved = ["--engine", "--approve", &source.digest()];
    assert_contains(run_for_error(serve().args(approved).env("METAINFER_API_KEY", "k")), "checks no key");
    assert_contains(run_for_error(serve().args(approved)), "bye");
    assert!(!marker.exists());
    assert_contains(run_unsandboxed(&source.digest()), "bye");
    assert!(marker.exists());
}

#[test]
fn local_directory_is_served_and_exits_with_the_command() {
    let Some(python) = installed("METAINFER_TEST_PYTHON") else { return };
    let (machine, model) = (Machine::new(), copy_model(TINY_MODEL));
    let digest = Source::read(EXAMPLE).unwrap().digest();
    let mut serve = machine.metainfer(&[&"serve", &model.path(), &"--python", &python, &"--engine", &EXAMPLE]);
    let (mut server, client) = Process::serve(serve.args(["--approve", &digest]));
    let request = json!({"prompt": "Hi", "max_tokens": 2, "stream": true, "ignore_eos": true});
    assert!(!client.post(COMPLETIONS, &request).events().is_empty());
    for header in [("origin", "http://page.example"), ("host", "page.example"), ("sec-fetch-site", "cross-site")] {
        assert_eq!(client.send("POST", COMPLETIONS, &[header], b"{}").status, 403, "{header:?}");
    }

    let variable = format!("MODEL_DIR={}", model.path().display());
    let is_running = || read_process_files("environ").flatten().any(|entry| entry.contains(&variable));
    assert!(is_running());
    server.signal("INT");
    assert!(server.0.wait().unwrap().success());
    wait_until("the server has ended", || !is_running());
}
