"""The `metainfer` command, on one model at one precision."""

import json
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peer import run

from speed.servers import Server, start_server

NO_SPECULATION = ("--speculate", "0")


@dataclass(frozen=True)
class MetaInfer:
    program: Path
    directory: Path
    precision: str
    threads: int

    @property
    def settings(self) -> list[str]:
        return ["--precision", self.precision, "--device", "cpu", "--threads", str(self.threads), "--no-tuned"]

    def build_command(self, name: str) -> list[str | Path]:
        return [self.program, name, self.directory, *self.settings]

    def bench(self, prompt: int, generate: int, streams: int = 1) -> Any:
        flags = ["--prompt", str(prompt), "--generate", str(generate), "--concurrency", str(streams)]
        return json.loads(run(*self.build_command("bench"), *flags, "--json").stdout)

    def measure_perplexity(self, text: Path, context: int, chunks: int) -> float:
        process = run(
            *self.build_command("perplexity"), "--text", text, "--context", context, "--chunks", chunks, "--json"
        )
        return float(json.loads(process.stdout)["perplexity"])

    def serve(self, *flags: str) -> AbstractContextManager[Server]:
        return start_server(*self.build_command("serve"), *flags)
