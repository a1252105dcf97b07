"""Signals, forks, memory and exits, each in a process of its own."""

import json
import os
import signal
import socket
import sys

import pytest
from support import (
    RECORDING,
    TIMEOUT,
    TINY,
    assert_script_prints,
    get_stdout,
    spawn_python,
    spawn_script,
    wait_for_exit,
    wait_until,
    write_executable,
)

import metainfer


def interrupt(process):
    """Sends SIGINT, and expects KeyboardInterrupt. The work of these tests would otherwise not end."""
    process.send_signal(signal.SIGINT)
    # Less than the cleanup timeout of ten seconds, which work that ignores cancellation would reach.
    process.wait(8)
    status, _, errors = wait_for_exit(process)
    assert status == -signal.SIGINT and errors.endswith("KeyboardInterrupt\n"), errors


@pytest.mark.parametrize(
    "work",
    [
        "engine.chat(HELLO, **ENDLESS)",
        "list(engine.stream(HELLO, **ENDLESS))",
        "engine.respond({'messages': HELLO, **ENDLESS})",
        "asyncio.run(engine.achat(HELLO, **ENDLESS))",
        "engine.bench(prompt=8, generate=100_000)",
    ],
)
def test_ctrl_c_interrupts_generation_and_engine_stays_usable(long_model, work):
    source = f"""
        engine = metainfer.Engine(sys.argv[1], threads=1)
        def announce():
            while not engine.stats().running: time.sleep(0.01)
            print("running")
        threading.Thread(target=announce).start()
        try:
            {work}
        finally:
            while engine.stats().running: time.sleep(0.01)
            assert engine.chat(HELLO, max_tokens=1).tokens
    """
    with spawn_script(source, long_model) as process:
        assert process.stdout.readline() == "running\n"
        interrupt(process)


def test_ctrl_c_interrupts_joining_an_unresponsive_remote(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as idle_listener:
        remote = f"git://127.0.0.1:{idle_listener.getsockname()[1]}/knowledge.git"
        with spawn_script("metainfer.Workspace.join(*sys.argv[1:], machine_id='1')", remote, tmp_path) as process:
            idle_listener.settimeout(TIMEOUT)
            with idle_listener.accept()[0] as git:
                interrupt(process)
                git.settimeout(TIMEOUT)
                while git.recv(1024):
                    pass


def test_ctrl_c_interrupts_a_load_from_an_unresponsive_hub(tmp_path):
    source = "metainfer.Engine('some/model', hub_endpoint=sys.argv[1], hub_cache=sys.argv[2])"
    with socket.create_server(("127.0.0.1", 0)) as hub:
        hub.settimeout(TIMEOUT)
        with spawn_script(source, f"http://127.0.0.1:{hub.getsockname()[1]}", tmp_path) as process, hub.accept()[0]:
            interrupt(process)


def test_ctrl_c_interrupts_a_role(workspace, uncovered):
    source = """
        def implement(brief):
            print("thinking")
            while True: time.sleep(0.01)
        metainfer.learn(metainfer.Workspace(sys.argv[1]), sys.argv[2], reference=sys.argv[3], implement=implement)
    """
    with spawn_script(source, workspace.folder, uncovered.model, uncovered.reference) as process:
        assert process.stdout.readline() == "thinking\n"
        interrupt(process)
    log = (workspace.folder / "evolution/decision-log.jsonl").read_text()
    assert json.loads(log.splitlines()[-1])["verdict"] == "PAUSE"


def test_ctrl_c_interrupts_tuning(workspace, tune_options):
    source = "metainfer.tune(metainfer.Workspace(sys.argv[1]), sys.argv[2], workload=sys.argv[3], on_progress=print)"
    with spawn_script(source, workspace.folder, TINY, tune_options["workload"]) as process:
        assert any(line.startswith("iter-001") for line in process.stdout)
        interrupt(process)


def test_gil_is_released_while_a_call_blocks(long_model):
    source = """
        sys.setswitchinterval(3600)  # From here on a thread runs until it releases the GIL.
        engine = metainfer.Engine(sys.argv[1], threads=1)
        threading.Thread(target=lambda: engine.chat(HELLO, **ENDLESS), daemon=True).start()
        while not engine.stats().running: time.sleep(0.01)
        print("this thread ran")
    """
    assert_script_prints("this thread ran\n", source, long_model)


def is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


@pytest.mark.parametrize("exit_cause", ["ctrl-c", "exit"])
def test_no_candidate_outlives_the_interpreter(tmp_path, exit_cause):
    pid, candidate = tmp_path / "pid", tmp_path / "candidate"
    write_executable(candidate / "serve.sh", f"#!/bin/sh\necho $$ >'{pid}'\nexec sleep 600\n")
    source = """
        verify = lambda: metainfer.verify(sys.argv[1], reference=sys.argv[2], candidate=sys.argv[3], sandbox="off")
        if sys.argv[4] == "exit":
            threading.Thread(target=verify, daemon=True).start()
            sys.stdin.read()
        else:
            verify()
    """
    with spawn_script(source, TINY, RECORDING, candidate, exit_cause) as process:
        wait_until(lambda: process.poll() is not None or (pid.exists() and pid.read_text()))
        if exit_cause == "exit":
            assert wait_for_exit(process) == (0, "", "")
        else:
            interrupt(process)
    assert not is_alive(int(pid.read_text()))


def test_interpreter_exits_cleanly_with_work_in_flight(long_model):
    source = """
        engine = metainfer.Engine(sys.argv[1], threads=1)
        server = engine.serve(port=0)
        held = engine.stream(HELLO, **ENDLESS)
        for work in (
            lambda: engine.chat(HELLO, **ENDLESS),
            lambda: list(engine.stream(HELLO, **ENDLESS)),
            lambda: asyncio.run(engine.achat(HELLO, **ENDLESS)),
        ):
            threading.Thread(target=work, daemon=True).start()
        while engine.stats().running < 4: time.sleep(0.01)
    """
    assert_script_prints("", source, long_model)


def test_use_after_fork_raises_and_does_not_affect_the_parent(long_model):
    source = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # Python 3.12's own, about threads.
        engine = metainfer.Engine(sys.argv[1], threads=2)
        server = engine.serve(port=0)
        stream = engine.stream(HELLO, **ENDLESS)
        next(stream)
        if os.fork() == 0:
            for use in (
                engine.stats,
                lambda: engine.chat(HELLO),
                lambda: asyncio.run(engine.achat(HELLO)),
                lambda: list(stream),
            ):
                try:
                    use()
                except metainfer.ClosedError as error:
                    print(error.code, "fork" in str(error))
            del engine, server, stream
            sys.exit()
        assert os.wait()[1] == 0
        print(len(engine.chat(HELLO, max_tokens=3, ignore_eos=True).tokens), next(stream).finish, server.closed)
    """
    assert_script_prints("forked True\n" * 4 + "3 None False\n", source, long_model)


def test_forked_child_loads_its_own_engine():
    source = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        engine = metainfer.Engine(sys.argv[1], threads=2)
        asyncio.run(engine.achat(HELLO, max_tokens=1))
        if os.fork() == 0:
            engine = metainfer.Engine(sys.argv[1], threads=2)
            print(len(asyncio.run(engine.achat(HELLO, max_tokens=3, ignore_eos=True)).tokens))
        else:
            assert os.wait()[1] == 0
    """
    assert_script_prints("3\n", source, TINY)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_repeated_load_and_close_leaks_nothing():
    source = """
        import gc
        def measure_usage():
            gc.collect()
            with open("/proc/self/statm") as pages:
                mib = int(pages.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20
            return mib, len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))
        kept = []  # Keeps references, so that only closing frees them.
        for count in range(60):
            if count == 10: before = measure_usage()
            with metainfer.Engine(sys.argv[1], precision="f32", threads=2) as engine:
                asyncio.run(engine.achat(HELLO, max_tokens=2))
            kept.append(engine)
        print(*(new - old for new, old in zip(measure_usage(), before)))
    """
    output = get_stdout(spawn_script(source, TINY))
    mib, threads, files = map(float, output.split())
    # Fifty engines that leaked would hold 25 MiB of weights alone, and 100 threads.
    assert mib < 10 and threads < 5 and files < 5, output


def test_command_runs_as_a_module_with_its_exit_status():
    with spawn_python("-m", "metainfer", "--version") as process:
        assert wait_for_exit(process) == (0, f"metainfer {metainfer.__version__}\n", "")
    assert json.loads(get_stdout(spawn_python("-m", "metainfer", "chat", TINY, "你好", "--max-tokens", "2", "--json")))
    with spawn_python("-m", "metainfer", "nonsense") as process:
        status, _, errors = wait_for_exit(process)
        assert status == 2 and "Usage: metainfer" in errors


def test_ctrl_c_stops_serve_command_without_traceback():
    with spawn_python("-m", "metainfer", "serve", TINY, "--port", "0") as process:
        assert any("http://127.0.0.1" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        status, _, errors = wait_for_exit(process)
        assert status == 0 and "KeyboardInterrupt" not in errors


def test_learn_command_spawns_learners_through_python(workspace):
    arguments = [TINY, "--again", "--learners", 2, "--workspace", workspace.folder, "--reference", RECORDING]
    assert len(json.loads(get_stdout(spawn_python("-m", "metainfer", "learn", *arguments, "--json")))["learners"]) == 2
