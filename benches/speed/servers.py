"""Starting a server on loopback, and timing requests to it."""

import contextlib
import http.client
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

HOST = "127.0.0.1"
POLL_SECONDS, TIMEOUT_SECONDS = 0.002, 600


@dataclass(frozen=True)
class TimedResponse:
    seconds: float
    body: Any


@dataclass
class Server:
    """A MetaInfer or llama.cpp server. Both accept the same requests."""

    process: subprocess.Popen[bytes]
    port: int
    log: IO[bytes]
    # From the start of the process to the first token of a short prompt.
    start_seconds: float = 0

    def post(self, route: str, **fields: Any) -> tuple[int, bytes]:
        with contextlib.closing(http.client.HTTPConnection(HOST, self.port, timeout=TIMEOUT_SECONDS)) as connection:
            body = json.dumps({"temperature": 0} | fields)
            connection.request("POST", f"/v1/{route}", body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, response.read()

    def time_request(self, route: str, **fields: Any) -> TimedResponse:
        start = time.perf_counter()
        status, body = self.post(route, **fields)
        seconds = time.perf_counter() - start
        if status != 200:
            sys.exit(f"/v1/{route} returned {status}: {body.decode(errors='replace')}")
        return TimedResponse(seconds, json.loads(body))

    def chat(self, turns: list[str], max_tokens: int, **fields: Any) -> TimedResponse:
        """The turns are the user's and the assistant's in alternation."""
        messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]
        return self.time_request("chat/completions", messages=messages, max_tokens=max_tokens, **fields)

    def wait_for_first_token(self) -> None:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(ConnectionError):
                status, body = self.post("completions", prompt="The capital of France is", max_tokens=1)
                if status == 200:
                    return
                if status != 503:
                    sys.exit(f"the first request got {status}: {body.decode(errors='replace')}")
            time.sleep(POLL_SECONDS)
        self.log.seek(0)
        sys.exit(f"{self.process.args!r} did not start:\n{self.log.read().decode(errors='replace')[-2000:]}")


@contextlib.contextmanager
def start_server(*command: str | int | Path) -> Iterator[Server]:
    """Yields the server after its first successful response."""
    with socket.create_server((HOST, 0)) as listener:
        port = listener.getsockname()[1]
    arguments = [*map(str, command), "--host", HOST, "--port", str(port)]
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        with subprocess.Popen(arguments, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process:
            try:
                server = Server(process, port, log)
                server.wait_for_first_token()
                server.start_seconds = time.perf_counter() - start
                yield server
            finally:
                process.terminate()
