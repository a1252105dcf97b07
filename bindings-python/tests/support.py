"""Shared constants and helper functions. Fixtures are in conftest.py."""

import dataclasses
import json
import shutil
import signal
import subprocess
import sys
import textwrap
import time
import types
import typing
from contextlib import contextmanager
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests/fixtures"
TINY = FIXTURES / "models/llama"
RECORDING = FIXTURES / "recordings/llama.json"

HELLO = [{"role": "user", "content": "Hello, 世界"}]
SHORT = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
BODY = {"messages": HELLO, **SHORT}
# On `long_model` this takes many minutes, so it ends only by being cancelled.
ENDLESS = {"max_tokens": 100_000, "temperature": 0, "ignore_eos": True}
TIMEOUT = 120


def copy_tiny_model(directory, **fields):
    shutil.copytree(TINY, directory)
    config = json.loads((TINY / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | fields))
    return directory


def write_executable(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@contextmanager
def assert_raises(kind, code, status, match=None):
    with pytest.raises(kind, match=match) as caught:
        yield
    assert (caught.value.code, caught.value.status) == (code, status)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, "timed out waiting for the condition"
        time.sleep(0.005)


def wait_until_idle(engine):
    wait_until(lambda: ((stats := engine.stats()).running, stats.queued, stats.pages_in_use) == (0, 0, 0))


@contextmanager
def spawn_python(*arguments):
    """A Python process that does not outlive the test, and handles SIGINT even if this one ignores it."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen([sys.executable, "-u", *map(str, arguments)], encoding="utf-8", **pipes)
    finally:
        signal.signal(signal.SIGINT, previous)
    with process:
        try:
            yield process
        finally:
            process.kill()


def spawn_script(source, *arguments):
    prelude = f"import asyncio, os, sys, threading, time, metainfer\nHELLO, ENDLESS = {HELLO!a}, {ENDLESS}\n"
    return spawn_python("-c", prelude + textwrap.dedent(source), *arguments)


def wait_for_exit(process):
    """Returns the exit status, stdout and stderr."""
    output, errors = process.communicate(timeout=TIMEOUT)
    return process.returncode, output, errors


def get_stdout(process_context):
    """Runs a process of `spawn_python` to its end, and requires exit status 0."""
    with process_context as process:
        status, output, errors = wait_for_exit(process)
    assert status == 0, errors
    return output


def assert_script_prints(expected, source, *arguments):
    with spawn_script(source, *arguments) as process:
        assert wait_for_exit(process) == (0, expected, "")


def check_shape(kind, value, seen, path="result"):
    """Fails unless the core's JSON has exactly the declared fields and types. Adds their classes to `seen`."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if kind is typing.Any:
        return
    if origin in (typing.Union, types.UnionType):
        if value is not None:
            check_shape(parts[0], value, seen, path)
    elif origin is typing.Literal:
        assert value in parts, f"{path} is {value!r}"
    elif origin in (list, dict):
        assert type(value) is origin, f"{path} is {value!r}"
        for item in value.values() if origin is dict else value:
            check_shape(parts[-1], item, seen, f"{path}[]")
    elif dataclasses.is_dataclass(kind):
        seen.add(kind)
        hints = typing.get_type_hints(kind)
        required = {field.name for field in dataclasses.fields(kind) if field.default is dataclasses.MISSING}
        assert required <= set(value) <= set(hints), f"{kind.__name__} differs in {set(value) ^ set(hints)}"
        for name, item in value.items():
            check_shape(hints[name], item, seen, f"{kind.__name__}.{name}")
    else:
        allowed = {Path: [str], float: [float, int], None: [types.NoneType]}.get(kind, [kind])
        assert type(value) in allowed, f"{path} is {value!r}, not {kind}"
