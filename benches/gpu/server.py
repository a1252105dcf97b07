"""Runs `metainfer serve` with timeouts, keeps its log, and times requests to it."""

import contextlib
import dataclasses
import json
import os
import random
import select
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .context import Case, Context
from .report import describe_error
from .shapes import LONG_PROMPT_LENGTH, STREAM_COUNT

START_TIMEOUT_SECONDS = 150
REQUEST_TIMEOUT_SECONDS = 45
STOP_TIMEOUT_SECONDS = 15
# Lower ids include the end token, at which the engine may split a prefill.
FIRST_PROMPT_TOKEN = 259


@dataclasses.dataclass(frozen=True)
class Server:
    context: Context
    url: str
    vocabulary_size: int
    # In the clock of time.perf_counter.
    start_time: float

    def post_completion(self, **fields: object) -> tuple[Any, float]:
        """Returns the response and its latency. It does not stream, so the client does no work per token."""
        body = json.dumps({"temperature": 0, "ignore_eos": True} | fields).encode()
        request = urllib.request.Request(f"{self.url}/v1/completions", body, {"Content-Type": "application/json"})
        start = time.perf_counter()
        with urllib.request.urlopen(request, timeout=self.context.limit_timeout(REQUEST_TIMEOUT_SECONDS)) as response:
            content = response.read()
            seconds = time.perf_counter() - start
        return json.loads(content), seconds

    def time_completion(self, prompt_length: int, token_count: int, stream_count: int = 1, **fields: object) -> float:
        """Sends fresh random prompts in one request, so that all streams start in the same step."""
        tokens = range(FIRST_PROMPT_TOKEN, self.vocabulary_size)
        prompts = [random.choices(tokens, k=prompt_length) for _ in range(stream_count)]
        response, seconds = self.post_completion(prompt=prompts, max_tokens=token_count, **fields)
        actual_count, expected_count = response["usage"]["completion_tokens"], stream_count * token_count
        if actual_count != expected_count:
            raise RuntimeError(f"completion_tokens is {actual_count}, expected {expected_count}")
        return seconds


def read_line(process: subprocess.Popen[bytes], timeout_seconds: float) -> bytes:
    """The next line of an unbuffered stdout, which is empty if the process has exited."""
    assert process.stdout
    if not select.select([process.stdout], [], [], timeout_seconds)[0]:
        raise TimeoutError(f"no output after {timeout_seconds:.0f} s")
    return process.stdout.readline()


def stop_process(process: subprocess.Popen[bytes], timeout_seconds: float = STOP_TIMEOUT_SECONDS) -> int:
    process.terminate()
    try:
        return process.wait(timeout_seconds)
    except subprocess.TimeoutExpired:
        process.kill()
        return process.wait()


@contextlib.contextmanager
def start_server(
    context: Context, label: str, directory: Path, flags: str, environment: dict[str, str]
) -> Iterator[Server]:
    """Adds the end of the server's stderr to any exception, and records a self-check warning as a failure."""
    timeout_seconds = context.limit_timeout(START_TIMEOUT_SECONDS)
    config = json.loads((directory / "config.json").read_text())
    command = [str(context.program), "serve", str(directory), *flags.split()]
    command += ["--port", "0", "--json", "--speculate", "0", "--no-prefix-reuse", "--no-tuned"]
    packed_cache = context.work_directory / "cache/metainfer/packed"
    variables = {"NO_COLOR": "1", "METAINFER_PACKED_CACHE": str(packed_cache)} | environment
    failure: Exception | None = None
    message = ""
    with tempfile.TemporaryFile() as log_file:
        start_time = time.perf_counter()
        with subprocess.Popen(
            command, bufsize=0, env=os.environ | variables, stdout=subprocess.PIPE, stderr=log_file
        ) as process:
            try:
                ready = json.loads(read_line(process, timeout_seconds) or '{"error": "the server exited"}')
                if "url" not in ready:
                    raise RuntimeError(ready["error"])
                yield Server(context, ready["url"], config.get("text_config", config)["vocab_size"], start_time)
            except Exception as error:
                failure, message = error, describe_error(error)
            finally:
                exit_status = stop_process(process, 2 if failure else STOP_TIMEOUT_SECONDS)
        log_file.seek(0)
        log = log_file.read().decode(errors="replace")
    context.report.append_text("servers.log", f"=== {label}: {flags}: exit status {exit_status}\n{log}\n")
    lines = [line for line in log.splitlines() if line.strip() and not line.startswith(("Listening on", "Stopping"))]
    details = "\n  ".join([f"exit status {exit_status}", *(line for line in lines[-6:] if line != f"error: {message}")])
    if failure:
        raise RuntimeError(f"{message}; {details}") from failure
    if warnings := [line for line in lines if "self-check" in line]:
        context.report.record_failure(label, "\n  ".join(warnings))
    elif exit_status != 0:
        context.report.record_failure(label, f"after SIGTERM, {details}")


def start_case_server(
    context: Context, case: Case, label: str, environment: dict[str, str], extra_flags: str = ""
) -> contextlib.AbstractContextManager[Server]:
    """All servers of a case have the same limits, so that they share cached kernels."""
    flags = f"--device {context.device} --precision {case.precision} --max-batch {STREAM_COUNT}"
    flags += f" --max-seq {LONG_PROMPT_LENGTH + 512} --cache-mib {256 if context.is_tiny else 4096} {extra_flags}"
    return start_server(context, label, context.ensure_checkpoint(case.shape_name), flags, environment)
