"""Runs commands of CompShare's own command line, and so its SDK, against a server on loopback.

Arguments: the base URL, a project id or nothing, and one command each. The keys are in the environment.
"""

import shlex
import sys
from typing import Any
from urllib.parse import urlsplit

from compshare_cli import config  # type: ignore[import-untyped]
from compshare_cli.cli import app  # type: ignore[import-untyped]
from typer.main import get_command

base_url, project, *commands = sys.argv[1:]
server = ("127.0.0.1", urlsplit(base_url).port)
original_config = config.Profile.sdk_config


def require_loopback(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "subprocess.Popen" or (event == "socket.getaddrinfo" and arguments[:2] != server):
        raise SystemExit(f"refused: {event} {arguments}")


def sdk_config(profile: Any, region: str | None = None) -> dict[str, Any]:
    """The command line has no option for either setting of the SDK."""
    return {**original_config(profile, region), "base_url": base_url, "project_id": project or None}


sys.addaudithook(require_loopback)
config.Profile.sdk_config = sdk_config
# Its `main` would also send telemetry for each command.
run = get_command(app).main
for command in commands:
    if run(["--json", *shlex.split(command)], standalone_mode=False):
        raise SystemExit(f"failed: {command}")
