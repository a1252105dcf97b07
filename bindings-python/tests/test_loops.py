import asyncio
import json
import threading

import pytest
from support import RECORDING, SHORT, TINY, assert_raises, wait_until, write_executable

import metainfer


def get_learn_options(uncovered):
    return {"model": uncovered.model, "reference": uncovered.reference, "engine": {"threads": 1}}


def test_gates_pass_the_engine_and_fail_a_server_that_does_not_start(tmp_path):
    steps = []
    report = metainfer.verify(TINY, reference=RECORDING, engine={"threads": 1}, on_progress=steps.append)
    assert report.passed and [gate.gate for gate in report.gates] == ["L0", "L1", "L2", "L3"]
    assert [step.data for step in steps if step.event == "started"] == ["L0", "L1", "L2", "L3"]

    write_executable(tmp_path / "serve.sh", "#!/bin/sh\nexit 1\n")
    assert not asyncio.run(metainfer.averify(TINY, reference=RECORDING, candidate=tmp_path)).passed


def test_record_reference_error_names_the_missing_python(tmp_path):
    with pytest.raises(metainfer.LearningError, match="no-python"):
        metainfer.record_reference(TINY, tmp_path / "out.json", python=tmp_path / "no-python")


def test_role_callbacks_win_a_race(workspace, uncovered):
    calls, steps = [], []

    def implement(brief):
        assert threading.current_thread() is threading.main_thread() and brief.is_wanted()
        assert brief.engine.is_dir() and brief.target.model_type == "wombat"
        calls.append(brief.round.phase)
        return {"cause": "no idea yet"} if len(calls) == 1 else {"recipe": uncovered.recipe}

    result = metainfer.learn(
        workspace,
        **get_learn_options(uncovered),
        implement=implement,
        review=lambda brief, work, report: {"agrees": report.passed and work.recipe == uncovered.recipe},
        consolidate=lambda brief, work, report: "与 Llama 相同。",
        analyze=lambda brief, work, cause, report: {"root_cause": "还没有思路", "body": cause},
        on_progress=steps.append,
    )
    assert (result.outcome, result.winner, result.rounds) == ("won", "1", 3)
    assert calls == ["attempt_with_opensource"] * 2 + ["verify_without_opensource"]
    assert {"began", "gate", "claimed"} <= {step.event for step in steps}
    assert workspace.notes(query="与 Llama 相同。")
    assert "还没有思路" in [issue.root_cause for issue in workspace.issues()]
    with metainfer.Engine(uncovered.model, workspace=workspace) as learned, metainfer.Engine(TINY) as shipped:
        assert learned.complete("Hello", **SHORT) == shipped.complete("Hello", **SHORT)


def test_role_exception_propagates_and_the_race_resumes(workspace, uncovered):
    failure = ZeroDivisionError("my secret")

    def fail(_):
        raise failure

    for run in (metainfer.learn, lambda *arguments, **options: asyncio.run(metainfer.alearn(*arguments, **options))):
        for hooks in ({"implement": fail}, {"implement": lambda _: {"cause": "none"}, "on_progress": fail}):
            with pytest.raises(ZeroDivisionError) as caught:
                run(workspace, **get_learn_options(uncovered), **hooks)
            assert caught.value is failure
    with assert_raises(metainfer.LearningError, "role_failed", 500, "implement"):
        metainfer.learn(workspace, **get_learn_options(uncovered), implement=lambda _: 7)
    assert "my secret" not in (workspace.folder / "evolution/decision-log.jsonl").read_text()

    async def implement(_):
        await asyncio.sleep(0)
        return {"recipe": uncovered.recipe}

    result = asyncio.run(metainfer.alearn(workspace, **get_learn_options(uncovered), implement=implement))
    assert (result.outcome, result.rounds) == ("won", 2)


def test_slow_role_is_notified_that_a_peer_has_won(workspace, peer, uncovered):
    def implement(brief):
        metainfer.Race(peer, uncovered.model).claim(recipe=uncovered.recipe)
        wait_until(lambda: not brief.is_wanted())
        return {"cause": "too late"}

    options = get_learn_options(uncovered) | {"watch_interval_seconds": 0.05}
    result = metainfer.learn(workspace, **options, implement=implement)
    assert (result.outcome, result.winner) == ("lost", "2")


def test_proposer_callbacks_tune_until_stopped(workspace, tune_options):
    stop, histories = threading.Event(), []

    def propose(brief):
        histories.append(brief.history)
        if brief.history:
            stop.set()
            wait_until(lambda: not brief.is_wanted())
        return {"direction": "larger pages", "settings": {"page_size": 32}}

    result = metainfer.tune(
        workspace,
        **tune_options,
        propose=propose,
        review=lambda brief, candidate: f"{candidate.settings['page_size']} is unlucky",
        summarize=lambda brief, facts: "没有采用。",
        stop_event=stop,
    )
    [decision] = histories[1]
    assert (decision.verdict, decision.direction) == ("ROLLBACK", "larger pages")
    assert result.end == "stopped" and result.history[0] == decision and result.baseline_kpi.throughput_tok_s > 0
    assert workspace.status().tuning.state is not None


def test_learn_step_state_round_trips_through_json():
    state, event, actions = metainfer.learn_state("my model", "coverage_fail"), {"type": "start"}, []
    replies = {
        "pull": {"type": "open", "knowledge": "a commit"},
        "attempt": {"type": "passed"},
        "claim": {"type": "won", "machine": "1"},
        "finish": {"type": "finished"},
    }
    while not (step := metainfer.learn_step(state, event)).finished:
        state, event = json.loads(json.dumps(step.state)), replies[step.actions[-1].type]
        actions += step.actions
    assert [action.round.number for action in actions if action.type == "attempt"] == [1, 2]
    assert [action.decision.verdict for action in actions if action.type == "log"] == ["ADVANCE", "DONE"]
    with assert_raises(metainfer.InvalidRequestError, "unexpected_event", 400):
        metainfer.learn_step(metainfer.learn_state("my model", "manual"), {"type": "won", "machine": "1"})


def test_tune_step_advances_on_a_measured_gain():
    before, after = metainfer.results.Kpi(100, 50, 10), metainfer.results.Kpi(150, 50, 7)
    measured = {"baseline": before, "candidate": after, "gain": 0.5, "shown": True}
    state, actions = metainfer.tune_state("my model", "throughput"), []
    for event in (
        {"type": "start"},
        {"type": "established", "kpi": before},
        {"type": "pulled", "knowledge": "a commit"},
        {"type": "tried", "direction": "more threads", "settings": {"threads": 4}, "measured": measured},
    ):
        step = metainfer.tune_step(state, event)
        state, actions = step.state, actions + step.actions
    [decision] = [action.decision for action in actions if action.type == "log"]
    assert (decision.verdict, decision.kpi) == ("ADVANCE", after)


@pytest.mark.parametrize("run_loop", [metainfer.learn, metainfer.tune])
def test_patience_seconds_is_rejected_and_its_replacement_listed(run_loop, workspace):
    with pytest.raises(metainfer.InvalidRequestError, match="unknown option `patience_seconds`.*`remote_timeout_"):
        run_loop(workspace, TINY, patience_seconds=1)
