//! Agent failures, limits and user interrupts.

use super::*;

/// The cost report format of `claude`.
const REPORT_ONE_DOLLAR: &str = r#"echo '{"type":"result","is_error":false,"total_cost_usd":1.0}'"#;

#[test]
fn agent_timeout_output_limit_or_missing_output_fails_the_round_with_the_cause() {
    for (agent, flag, cause) in [
        ("exec sleep 600", "--silence-minutes=0.01", "explorer: the agent wrote no output within the idle timeout"),
        ("while :; do echo busy; sleep 0.1; done", "--agent-minutes=0.01", "explorer: the agent timed out"),
        ("exec yes", "--repairs=0", "explorer: the agent exceeded the output limit of 500000 lines"),
        ("exit 0", "--repairs=0", "explorer: the agent did nothing"),
        ("echo 方案 >plan.txt; exit 0", "--repairs=0", "explorer: the agent wrote no answer.md"),
        (r#"ln -s "$RECORDING" answer.md; echo >other; exit 0"#, "--repairs=0", "answer.md must be a plain file"),
    ] {
        let machine = Machine::new();
        let (result, log) =
            run_json(machine.learn(&format!("*) {agent} ;;")).args(["--engine", "--max-rounds=1", flag]), 3);
        assert_contains(result["reason"].as_str().unwrap(), cause);
        assert_contains(&machine.read_notes("08_issues")[0].body, cause);
        assert_eq!(machine.list_calls("evo-001"), "explorer", "{log}");
        assert_eq!(machine.read_state()["consecutive_failures_with_opensource"], 1);
    }
}

#[test]
fn quota_or_login_error_pauses_the_round_and_finished_calls_are_not_repeated() {
    let machine = Machine::new();
    let cases = format!(
        r#"*:explorer) {REPORT_ONE_DOLLAR} ;;
        *:implementer)
            if [ ! -f recipe.toml ]; then {REPORT_ONE_DOLLAR}; echo 'format =' >recipe.toml; exit; fi
            if [ -n "$API_ERROR" ]; then {REPORT_ONE_DOLLAR}; echo "$API_ERROR"; exit 1; fi
            cat "$BRIEF/findings.txt"; cp "$LLAMA" recipe.toml ;;"#
    );
    for (api_error, cause) in
        [("API Error: 429 insufficient_quota", "quota"), ("Invalid API key · Please run /login", "logged in")]
    {
        assert_contains(run_for_error(machine.learn_recipe(&cases).env("API_ERROR", api_error)), cause);
    }
    assert_wins(&mut machine.learn_recipe(&cases), 1);
    let expected_calls = "explorer implementer-2++ implementer-2+ implementer-2 implementer spec_reviewer";
    assert_eq!(machine.list_calls("evo-001"), expected_calls);
    assert_contains(machine.read_transcript("evo-001/implementer-2++"), "TOML");
    assert_eq!(machine.read_state()["spend"], 4.0, "the two calls that paused count too");
    assert_eq!(read_file(machine.workspace_path("evolution/decision-log.jsonl")).matches("PAUSE").count(), 2);
}

#[test]
fn no_call_starts_after_spend_limit() {
    let machine = Machine::new();
    let reason = run_until_limit(machine.learn_recipe(&format!("*) {REPORT_ONE_DOLLAR} ;;")).arg("--max-spend=1"));
    assert_contains(reason, "the spend limit of $1 was reached");
    assert_eq!(machine.list_calls("evo-001"), "explorer");
    assert_eq!(machine.read_state()["spend"], 1.0);
}

#[test]
fn ctrl_c_leaves_no_process_and_the_round_resumes() {
    let machine = Machine::new();
    let cases = r#"*:implementer) if [ -n "$SLEEP_SECONDS" ]; then setsid sleep "$SLEEP_SECONDS" & sleep "$SLEEP_SECONDS"; fi; cp "$LLAMA" recipe.toml ;;"#;
    let sleep_seconds = generate_sleep_duration();
    let mut learner = Process(machine.learn_recipe(cases).env("SLEEP_SECONDS", &sleep_seconds).spawn().unwrap());
    wait_until("the agent has started two processes", || count_sleepers(&sleep_seconds) == 2);
    learner.signal("INT");
    assert_eq!(learner.0.wait().unwrap().code(), Some(1));
    wait_until("they have ended", || count_sleepers(&sleep_seconds) == 0);

    assert_wins(machine.learn_recipe(cases).arg("--repairs=0"), 1);
    assert_eq!(machine.list_calls("evo-001"), "explorer implementer+ implementer spec_reviewer");
}
