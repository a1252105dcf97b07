"""Runs the peers in their own process, so that they compile during untimed work and a CUDA error stays there."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from .context import Context
from .report import Report
from .server import read_line, stop_process

COMPILE_TIMEOUT_SECONDS = 120
DESCRIPTIONS = {
    "decode": "decode",
    "decode_streams": "32 streams",
    "prefill": "prefill",
    "hybrid_prefill": "transformers' hybrid prefill",
}


@contextlib.contextmanager
def start_peer(context: Context, shape_names: list[str]) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-m", "gpu.peer_worker", context.torch_device, *shape_names]
    command += ["--tiny"] if context.is_tiny else []
    # The few kernels compile sooner than a pool of workers starts, and it would compete with the servers for cores.
    environment = {"TORCHINDUCTOR_COMPILE_THREADS": "1"} | dict(os.environ)
    log_path = context.work_directory / "peer.log"
    with (
        log_path.open("wb") as log_file,
        subprocess.Popen(
            command,
            bufsize=0,
            cwd=Path(__file__).resolve().parent.parent,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log_file,
        ) as process,
    ):
        try:
            yield process
        finally:
            stop_process(process)
            context.report.append_text("servers.log", f"=== peer\n{log_path.read_text(errors='replace')}\n")


def measure_peer(context: Context, process: subprocess.Popen[bytes]) -> None:
    """Waits for the compilation, then lets the peers run. Nothing else may use the GPU meanwhile."""
    assert process.stdin
    while line := read_line(process, context.limit_timeout(COMPILE_TIMEOUT_SECONDS)):
        message = json.loads(line)
        if "done" in message:
            return
        if "ready" in message:
            process.stdin.write(b"\n")
        elif "error" in message:
            context.report.record_failure(f"peer {message['name']}", message["error"])
        else:
            context.report.record_figure("peer", message["name"], message["value"])
    log = (context.work_directory / "peer.log").read_text(errors="replace")
    raise RuntimeError(f"the peer exited with status {process.wait()}: {log[-400:]}")


def reuse_peer_results(report: Report, path: Path, device_name: str) -> bool:
    """Returns whether `path` has the peers' figures for this model of GPU."""
    figures = json.loads(path.read_text())
    if figures["machine"] != report.figures["machine"] or "peer" not in figures:
        report.print_line(f"peer: {path.name} has no results for {device_name}, so they are measured again")
        return False
    for name, value in figures["peer"].items():
        report.record_figure("peer", name, value)
    report.record_figure("settings", "peer_results", path.name)
    return True


def print_peer(report: Report) -> None:
    if figures := report.figures.get("peer"):
        parts = [f"read bandwidth {figures['bandwidth'] / 1e9:,.0f} GB/s"] if "bandwidth" in figures else []
        parts += [f"{text} {figures[name]:,.0f} tokens/s" for name, text in DESCRIPTIONS.items() if name in figures]
        source = " (reused)" if "peer_results" in report.figures["settings"] else ""
        report.print_line(f"peer{source}: {', '.join(parts)}")
