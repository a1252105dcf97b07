"""Starts `metainfer serve` on a free loopback port, and builds requests to it."""

import contextlib
import json
import subprocess
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
RELEASE_PROGRAM = ROOT / "target/release/metainfer"
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class LoadError(Exception):
    """The server failed to load the model."""


@contextlib.contextmanager
def launch_server(*command: str | Path, **popen_options: Any) -> Iterator[str]:
    """Runs a `metainfer serve` command, and yields the server's URL."""
    with subprocess.Popen([*command, "--port", "0", "--json"], stdout=subprocess.PIPE, **popen_options) as server:
        try:
            ready = json.loads((server.stdout and server.stdout.readline()) or '{"error": "the server exited"}')
            if "url" not in ready:
                raise LoadError(ready["error"])
            yield ready["url"]
        finally:
            server.terminate()


def create_request(url: str, body: dict[str, Any]) -> urllib.request.Request:
    return urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
