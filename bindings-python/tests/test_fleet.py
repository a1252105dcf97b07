"""The examples for many machines: on a real Ray, and the job files' own commands."""

import os
import re
import shlex
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import kubernetes_validate
import pytest
import yaml
from support import ROOT, TIMEOUT, spawn_python, wait_for_exit, wait_until, write_executable

import metainfer

EXAMPLES = ROOT / "examples/fleet"

# A cluster from `ray start` would send Ray's maintainers a report that usage statistics are off.
CLUSTER_SCRIPT = """
import sys, ray
cluster = ray.init(address="local", num_cpus=3, num_gpus=0, include_dashboard=False, object_store_memory=80 << 20)
print(cluster.address_info["gcs_address"])
sys.stdin.read()
"""

# The remote's hook. It blocks every claim until the file `go` exists.
BLOCK_CLAIMS_HOOK = """#!/bin/sh
read -r old new _
git diff --name-only "$old" "$new" | grep -q /victories/ || exit 0
git log -1 --format=%an "$new" >>claims
for _ in $(seq 600); do [ -e go ] || sleep 0.05; done
"""


def run_git(remote, *arguments):
    command = ["git", "-C", remote, "-c", "core.quotePath=false", *arguments]
    return subprocess.run(command, check=True, capture_output=True, encoding="utf-8").stdout


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """A Ray cluster on loopback, which contacts no other host."""
    # Without this file Ray asks each cloud's metadata service where it runs, even with usage statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    # Despite its name, this keeps Ray to 127.0.0.1 on Linux too.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    # By default its workers yield to every other process.
    monkeypatch.setenv("RAY_worker_niceness", "0")
    monkeypatch.setenv("RAY_DEDUP_LOGS", "0")
    monkeypatch.setenv("RAY_COLOR_PREFIX", "0")
    with spawn_python("-c", CLUSTER_SCRIPT) as head:
        address = head.stdout.readline().strip()
        assert address.startswith("127.0.0.1:"), wait_for_exit(head)
        monkeypatch.setenv("RAY_ADDRESS", address)
        yield
        wait_for_exit(head)


def test_ray_race_has_one_winner_and_loses_no_note_if_a_worker_is_killed(cluster, uncovered, tune_options, tmp_path):
    remote = tmp_path / "knowledge.git"
    metainfer.init(remote)
    write_executable(remote / "hooks/pre-receive", BLOCK_CLAIMS_HOOK)
    (remote / "claims").touch()

    flags = ["--reference", uncovered.reference, "--workload", tune_options["workload"], "--tuners", 2, "--rounds", 1]
    with spawn_python(EXAMPLES / "on_ray.py", remote, uncovered.model, *flags) as driver, ThreadPoolExecutor() as pool:
        try:
            lines, errors = [], pool.submit(driver.stderr.read)
            reading = pool.submit(lambda: [lines.append(line) for line in driver.stdout])

            def find_pids(machine):
                return {int(pid) for pid in re.findall(rf"pid=(\d+)\) {re.escape(machine)}: ", "".join(lines))}

            wait_until(lambda: (remote / "claims").read_text() or reading.done())
            assert not reading.done(), errors.result()
            # The worst case: its claim may succeed, and it never receives the result.
            victim = (remote / "claims").read_text().split()[0]
            wait_until(lambda: find_pids(victim))
            [pid] = find_pids(victim)
            os.kill(pid, signal.SIGKILL)
            (remote / "go").touch()
            assert driver.wait(TIMEOUT) == 0, errors.result()
        finally:
            driver.kill()
    output = "".join(lines)

    outcomes = dict(re.findall(r"^(\S+) (won|lost|covered|gave_up) after", output, re.MULTILINE))
    [winner] = [machine for machine, outcome in outcomes.items() if outcome == "won"]
    assert len(outcomes) == 3 and "gave_up" not in outcomes.values() and outcomes[victim] != "covered"
    observer = metainfer.Workspace.join(remote, tmp_path / "observer", "observer")
    assert [victory.machine for victory in observer.victories()] == [winner]
    assert len(re.findall(r" gained .* in 1 rounds", output)) == 2

    # Each round in a machine's decision log has exactly one summary on the remote.
    summaries = [path for path in observer.list("fleet") if path.endswith(".md")]
    workspaces = [metainfer.Workspace.open(directory) for directory in (tmp_path / ".metainfer/fleet").iterdir()]
    assert len(workspaces) == 5
    for workspace in workspaces:
        logs = "".join(log.read_text() for log in workspace.folder.glob("*/decision-log.jsonl"))
        rounds = sorted(set(re.findall(r'"(?:evo|iter)_id": ?"([\w-]+)"', logs)))
        pushed = [path for path in summaries if path.startswith(f"fleet/{workspace.machine_id}/")]
        assert [re.search(r"(evo|iter)-\d+", path)[0] for path in pushed] == rounds
        assert rounds or outcomes[workspace.machine_id] == "covered"
        assert workspace.status(sync=False).queued == 0
    assert any(
        note.front_matter["machine"] == victim
        for note in observer.notes("notebooks-cn/02_model_specifics/wombat/drafts")
    )
    assert run_git(remote, "fsck", "--full", "--strict", "--no-dangling") == ""


def run_job(command, variables, directory, remote):
    """Runs a job's commands as one machine, which must win. The programs that they call are this Python's."""
    for name, arguments in (("python", [sys.executable]), ("metainfer", [sys.executable, "-m", "metainfer"])):
        # The package is already installed.
        skip = '[ "$2" != pip ] || exit 0'
        write_executable(directory / "bin" / name, f'#!/bin/sh\n{skip}\nexec {shlex.join(arguments)} "$@"\n')
    variables |= {"PATH": f"{directory / 'bin'}:{os.environ['PATH']}", "HOME": str(directory), "FLEET_ROUNDS": "0"}
    job = subprocess.run(
        command, cwd=directory, env=os.environ | variables, capture_output=True, encoding="utf-8", timeout=TIMEOUT
    )
    assert job.returncode == 0 and "Ran 0 rounds." in job.stdout, job.stderr
    [victory] = metainfer.Workspace.join(remote, directory / "observer", "observer").victories()
    return victory.machine


def test_slurm_job_learns_and_tunes(remote, uncovered, tmp_path):
    variables = {"SLURM_ARRAY_JOB_ID": "41", "SLURM_ARRAY_TASK_ID": "2", "FLEET_REFERENCE": str(uncovered.reference)}
    command = ["sh", EXAMPLES / "slurm.sbatch", remote, uncovered.model]
    assert run_job(command, variables, tmp_path, remote) == "slurm-41-2"


def test_kubernetes_job_matches_the_schema_and_learns_and_tunes(remote, uncovered, tmp_path):
    job = yaml.safe_load((EXAMPLES / "kubernetes.yaml").read_text())
    kubernetes_validate.validate(job, kubernetes_validate.latest_version(), strict=True)
    [container] = job["spec"]["template"]["spec"]["containers"]
    variables = {variable["name"]: variable.get("value", "pod-x7") for variable in container["env"]}
    model, reference = str(uncovered.model), str(uncovered.reference)
    overrides = {"FLEET_REMOTE": remote, "FLEET_MODEL": model, "FLEET_REFERENCE": reference}
    assert set(overrides) <= set(variables)
    assert run_job(container["command"], variables | overrides, tmp_path, remote) == "pod-x7"
