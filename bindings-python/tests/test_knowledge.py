import asyncio
import threading

import pytest
from support import TINY, assert_raises

import metainfer


def test_published_note_is_read_by_a_peer(remote, workspace, tmp_path):
    peer = asyncio.run(metainfer.Workspace.ajoin(remote, tmp_path / "peer", machine_id="2"))
    issue = dict(kind="issue", round="evo-001", title="第 0 层不一致", root_cause="旋转方式", body="输出不同。")
    published = workspace.publish("Report a mismatch", notes=[issue], writer="learner")
    [path] = published.paths
    assert (published.published, peer.read(path)) == ("pushed", None)

    assert peer.sync().pulled
    assert path in peer.list() and "输出不同。" in peer.read(path)
    assert [note.path for note in peer.notes(query="第 0 层不一致")] == [path]
    [group] = [group for group in peer.issues() if group.root_cause == "旋转方式"]
    assert [note.path for note in group.notes] == [path]
    assert metainfer.Workspace(peer.folder).machine_id == peer.status().machine == "2"
    assert "failed" not in [check.status for check in peer.doctor()]


def test_forbidden_path_and_invalid_workspace_are_rejected(workspace, tmp_path):
    with assert_raises(metainfer.KnowledgeError, "forbidden", 403):
        workspace.publish("Relax", files={"notebooks-cn/00_contracts/easier.md": ""}, writer="learner")
    with assert_raises(metainfer.KnowledgeError, "not_a_workspace", 404):
        metainfer.Workspace.open(tmp_path)
    with pytest.raises(TypeError, match="expected a Workspace"):
        metainfer.Race(workspace.folder, TINY)


def test_imported_scripts_require_approval(tmp_path):
    (tmp_path / "project/scripts").mkdir(parents=True)
    (tmp_path / "project/scripts/check.sh").write_text("true\n")
    remote = metainfer.init(tmp_path / "remote.git", from_=tmp_path / "project").remote
    workspace = metainfer.Workspace.join(remote, tmp_path / "workspace", "1")
    assert not workspace.scripts().approved
    workspace.approve_scripts(workspace.scripts().hash)
    assert workspace.scripts().approved


def test_race_has_one_winner_until_it_is_revoked(workspace, peer, uncovered):
    first, second = metainfer.Race(workspace, uncovered.model), metainfer.Race(peer, uncovered.model)
    assert first.target == second.target != metainfer.Race(peer, TINY).target
    assert second.winner() is None and not peer.coverage(uncovered.model).covered

    async def race():
        watch = asyncio.create_task(second.awatch(interval_seconds=0.05))
        return await first.aclaim(recipe=uncovered.recipe, evidence={"camelCase": [1]}), await watch

    won, watched = asyncio.run(race())
    assert (won.verdict, won.victory, watched.evidence) == ("won", watched, {"camelCase": [1]})
    lost = second.claim(recipe=uncovered.recipe)
    assert (lost.verdict, lost.victory.machine) == ("lost", "1")
    assert peer.victories("wombat") == [watched] and peer.coverage(uncovered.model).covered

    assert peer.revoke(watched.name, "the window is off by one").victory == watched.name
    assert first.winner() is None
    assert second.claim(recipe=uncovered.recipe).verdict == "won"
    assert second.revoke("again").machine == "2"


def test_stop_event_cancels_a_watch(workspace):
    stop = threading.Event()
    threading.Timer(0.1, stop.set).start()
    with pytest.raises(metainfer.CancelledError):
        metainfer.Race(workspace, TINY).watch(stop_event=stop)
