//! `metainfer tune --agent`, with shell scripts as agents and with the real aider.

use std::time::Duration;

use metainfer_core::StopFlag;
use metainfer_core::agent::{AgentError, AgentOptions};
use metainfer_core::knowledge::Source;
use metainfer_core::tuning::{self, TuneError, TuneOptions, Workload};

use super::learning::scripted::{ScriptedModel, format_file_edit};
use super::*;
use crate::gates::directories::EXAMPLE;
use crate::tuning::{WORKLOAD_FILE, run_and_interrupt};

/// `max_tokens` of the workload's only request. No gate request uses this value.
const SLOW_TOKENS: u32 = 13;

const REPORT_ONE_DOLLAR: &str = r#"echo '{"total_cost_usd": 1.0}'"#;

/// `--agent` for a script whose implementer runs `rounds[N - 1]` in round N. Other roles approve or summarize.
fn format_agent_flag(rounds: &[&str]) -> String {
    let cases: String =
        rounds.iter().zip(1..).map(|(body, round)| format!("*/iter-{round:03}/implementer) {body};;\n")).collect();
    let script = format!(
        "cat > /dev/null; echo \"working as $METAINFER_ROLE\"\ncase $PWD in\n{cases}\
         *review*) echo PASS > answer.md;;\n*) echo 这是心得 > answer.md;;\nesac\n"
    );
    format!("--agent=sh -c {}", shlex::try_quote(&script).unwrap())
}

/// The example server, patched to sleep on the workload's request, and its Python. `None` if the test must skip.
fn create_slow_server(machine: &Machine) -> Option<(PathBuf, PathBuf)> {
    let python = installed("METAINFER_TEST_PYTHON")?;
    let directory = machine.path("my server");
    Source::read(EXAMPLE).unwrap().write(&directory).unwrap();
    let (text, line) = (read_file(directory.join("server.py")), "        cache: Cache = {}\n");
    assert!(text.contains(line));
    let patch = format!(
        "{line}        if request['max_tokens'] == {SLOW_TOKENS}:\n            import delay\n            delay.wait()\n"
    );
    write_file(directory.join("server.py"), text.replace(line, &patch));
    write_file(directory.join("delay.py"), "import time\ndef wait(): time.sleep(0.6)\n");
    Some((directory, python))
}

fn tune_server(machine: &Machine, (directory, python): &(PathBuf, PathBuf), rounds: &str) -> Command {
    let mut command = machine.tune(&["--engine", "--threads", "1", "--rounds", rounds]);
    command.arg("--from").arg(directory).arg("--python").arg(python);
    command
}

fn list_outcomes(result: &Value) -> Vec<String> {
    let rounds = result["history"].as_array().unwrap().iter();
    rounds
        .map(|round| format!("{}: {}", round["verdict"].as_str().unwrap(), round["reason"].as_str().unwrap()))
        .collect()
}

#[test]
fn rollback_is_exact_review_resumes_after_spend_limit_and_advance_pushes_patch() {
    let machine = Machine::with_workload("Once upon a time", SLOW_TOKENS);
    let Some(server) = create_slow_server(&machine) else { return };
    let original = Source::read(&server.0).unwrap();
    let wrong = "sed -i 's/scores = self.model.next_logprobs(tokens, cache)/& * 0/' server.py; rm delay.py; \
        echo junk > junk.py; echo 'Skip the scores' > DIRECTION.md";
    let faster = &format!("{REPORT_ONE_DOLLAR}; echo 'def wait(): pass' > delay.py; echo '# 去掉等待' > DIRECTION.md");
    let (capped, log) =
        run_json(tune_server(&machine, &server, "2").arg(format_agent_flag(&[wrong, faster])).arg("--max-spend=1"), 3);
    assert_eq!((list_outcomes(&capped).len(), &capped["spend"]), (1, &json!(1.0)), "{log}");
    let (result, log) = run_json(tune_server(&machine, &server, "1").arg(format_agent_flag(&[])), 0);
    let outcomes = list_outcomes(&result);
    assert!(outcomes[0].starts_with("ROLLBACK: L") && outcomes[1].starts_with("ADVANCE"), "{log}");
    assert_eq!(result["history"][1]["direction"], "去掉等待");

    let tuned = Source::read(result["server"].as_str().unwrap()).unwrap();
    assert_eq!(Source::read(&server.0).unwrap(), original);
    let patches = machine.read_pushed(".patch");
    assert!(matches!(&patches[..], [patch] if patch.matches("diff --git").count() == 1), "{patches:?}");
    let patched = machine.path("patched");
    original.write(&patched).unwrap();
    write_file(patched.join(".patch"), &patches[0]);
    run_for_stdout(Command::new("git").args(["apply", ".patch"]).current_dir(&patched));
    assert_eq!((Source::read(&patched).unwrap(), tuned.text("delay.py")), (tuned.clone(), Some("def wait(): pass\n")));
    for (directory, round) in [("08_issues", "iter-001"), ("06_experience", "iter-002")] {
        let notes = machine.read_pushed(directory);
        assert!(matches!(&notes[..], [note] if note.contains(&format!("## Δ from {round}\n\n这是心得"))), "{notes:?}");
        let transcript = read_file(machine.workspace_path(&format!("iterations/{round}/implementer.log")));
        assert_contains(transcript, "working as implementer");
    }
}

#[test]
fn missing_server_is_learned_first_and_peers_must_opt_in_to_run_it() {
    let machine = Machine::with_workload("Once", 4);
    let Some((directory, python)) = create_slow_server(&machine) else { return };
    let agent = format!(
        "--agent=sh -c 'cat > /dev/null; case $METAINFER_ROLE in implementer|verifier) cp \"$0\"/* .;; \
         *) echo PASS > answer.md;; esac' '{}'",
        directory.display()
    );
    let tune = || {
        let mut command = machine.tune(&["--engine", "--threads", "1", "--rounds", "0", &agent]);
        command.arg("--python").arg(&python);
        command
    };
    let (result, log) = run_json(tune(), 0);
    assert!(log.contains("learning first: evo-002 DONE"), "{log}");
    assert_eq!(Source::read(result["server"].as_str().unwrap()).unwrap(), Source::read(&directory).unwrap());

    let (first, other) = (machine.workspace(), machine.path("other"));
    Workspace::join(first.remote(), &other, "other").unwrap();
    let (_, log) = expect_exit(tune().arg("--workspace").arg(&other), 1);
    assert!(log.contains("is not run without approval") && !log.contains("L0"), "{log}");
    run_json(tune().arg("--workspace").arg(&other).arg("--trust-fleet-code"), 0);
}

#[test]
fn aider_completes_a_server_tuning_round() {
    let machine = Machine::with_workload("Once upon a time", SLOW_TOKENS);
    let (Some(aider), Some(server)) = (installed("METAINFER_TEST_AIDER"), create_slow_server(&machine)) else { return };
    let model = ScriptedModel::start(move |prompt| match prompt {
        _ if prompt.contains("This is tuning round") => {
            format_file_edit("delay.py", "def wait(): pass") + &format_file_edit("DIRECTION.md", "Do not sleep")
        }
        _ if prompt.contains("Review the server") => format_file_edit("answer.md", "PASS"),
        _ => format_file_edit("answer.md", "等待是多余的。"),
    });
    let mut command = tune_server(&machine, &server, "1");
    model.configure_aider(&mut command, &aider);
    let (result, log) = run_json(command, 0);
    assert!(list_outcomes(&result)[0].starts_with("ADVANCE"), "{log}");
    assert_eq!(model.prompts().len(), 3);
    assert!(machine.read_pushed("06_experience")[0].contains("等待是多余的。"));
    assert!(result["spend"].as_f64().unwrap() > 0.0, "{result}");
}

#[test]
fn agent_failures_roll_back_and_quota_errors_do_not_count_as_rounds() {
    let machine = Machine::with_workload("Once", 4);
    let rounds = [
        ("sleep 600", "idle timeout"),
        ("yes", "output limit"),
        ("true", "did nothing"),
        ("echo idea > DIRECTION.md", "it changes nothing"),
        (r#"echo '{"ignore_pins": true}' > settings.json"#, "not one of the settings"),
        (r#"echo '{"precision": "int4"}' > settings.json"#, "quality"),
    ];
    let tune = |last, count| {
        let bodies = [&rounds.map(|round| round.0)[..], &[last]].concat();
        let mut agent =
            AgentOptions::from_env(format_agent_flag(&bodies).trim_start_matches("--agent=").parse().unwrap());
        (agent.silence_timeout, agent.output_limit) = (Duration::from_secs(5), 10_000);
        let mut options = TuneOptions::default();
        (options.agent, options.rounds) = (Some(agent), Some(count));
        options.workload = Workload::read(machine.path(WORKLOAD_FILE)).unwrap();
        tuning::tune(&machine.workspace(), TINY_MODEL, &options, &StopFlag::default(), drop)
    };
    let paused = tune("echo 'Error: 429 You exceeded your current quota'; exit 1", 7);
    assert!(matches!(paused, Err(TuneError::Agent(AgentError::Quota(_)))), "{paused:?}");
    let result = json!(tune("true", 1).unwrap());
    let outcomes = list_outcomes(&result);
    assert_eq!((outcomes.len(), &result["history"][6]["iter_id"]), (7, &"iter-007".into()));
    for (outcome, (_, cause)) in outcomes.iter().zip(rounds) {
        assert!(outcome.starts_with("ROLLBACK") && outcome.contains(cause), "{outcomes:#?}");
    }
}

#[test]
fn interrupted_round_leaves_no_child_resumes_with_its_cost_and_serve_uses_the_winner() {
    let machine = Machine::with_workload(&"A long prompt. ".repeat(40), 2);
    let sleep_seconds = generate_sleep_duration();
    let tune = |body: &str| machine.tune(&[&format_agent_flag(&[body]), "--prefill-chunk", "1", "--rounds", "1"]);
    let hanging = &mut tune(&format!("{REPORT_ONE_DOLLAR}; setsid sleep {sleep_seconds} & sleep {sleep_seconds}"));
    let stopped = run_and_interrupt(hanging, "agent call started", || {
        wait_until("the agent sleeps", || count_sleepers(&sleep_seconds) == 2)
    });
    assert_eq!(stopped["end"], "stopped");
    assert_eq!((list_outcomes(&stopped).len(), count_sleepers(&sleep_seconds)), (0, 0));

    let mut killed = Process(hanging.spawn().unwrap());
    let cost_path = machine.workspace_path("iterations/iter-001/implementer.spend.json");
    wait_until("the agent has reported its cost", || {
        count_sleepers(&sleep_seconds) == 2 && read_file(&cost_path).contains("2.0")
    });
    killed.0.kill().unwrap();
    killed.0.wait().unwrap();
    wait_until("its processes have ended", || count_sleepers(&sleep_seconds) == 0);

    let (result, log) = run_json(tune(r#"echo '{"prefill_chunk": 512, "max_batch": 3}' > settings.json"#), 0);
    assert_eq!((&result["baseline_iter_id"], &result["spend"]), (&json!("iter-001"), &json!(2.0)), "{log}");
    let (mut server, _) = Process::serve(&mut machine.metainfer(&[&"serve", &TINY_MODEL]));
    server.0.kill().unwrap();
    assert_contains(read_all(server.0.stderr.take().unwrap()), "max_batch=3");
}

#[test]
fn precision_change_within_quality_budget_is_benchmarked_for_the_goal() {
    let machine = Machine::with_workload(&"A long prompt. ".repeat(40), 1);
    let agent = format_agent_flag(&[r#"echo '{"prefill_chunk": 512, "precision": "int8"}' > settings.json"#]);
    let flags = [&agent, "--settings=prefill_chunk=1", "--goal=latency", "--quality-budget=50%", "--rounds=1"];
    let (result, log) = run_json(machine.tune(&flags), 0);
    assert_eq!(result["settings"]["precision"], "int8", "{log}");
    // A one-token completion has no decode steps, so a measured TPOT would be noise.
    assert_eq!(result["baseline_kpi"]["tpot_ms"], 0.001);
    assert!(machine.read_pushed("06_experience")[0].contains("目标：延迟"));
}
