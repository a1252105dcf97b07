"""Measures the tuner and its verdict on a real model. See docs/development/validation.md.

Results are appended to a file for each part, and a part that is run again resumes where it stopped.
"""

import argparse
import itertools
import json
import random
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from launcher import RELEASE_PROGRAM, ROOT, launch_server

FIXTURE = ROOT / "tests/fixtures/timings.jsonl"
SHORT_REQUEST = {"prompt": "The ferry left at six, and", "max_tokens": 6}
SENTENCE = "the council voted on Monday to close the old market to traffic for a trial period of six months. "
FOUR_REQUESTS = [{"prompt": f"{number}: {SENTENCE * (number % 2 + 1)}", "max_tokens": 10} for number in range(4)]
POOR_SETTINGS = "threads=1,max_batch=1,prefill_chunk=4,page_size=256,tile_kib=8,stream_kib=8,cache_precision=f32"
Json = dict[str, Any]


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.work, self.start = options, Path(options.work).resolve(), time.monotonic()
        self.work.mkdir(parents=True, exist_ok=True)
        self.short = self.work / "short.jsonl"
        self.short.write_text(json.dumps(SHORT_REQUEST))
        self.four = self.work / "four.json"
        self.four.write_text(json.dumps(FOUR_REQUESTS))

    def run_command(self, *arguments: object, prefix: tuple[str, ...] = ()) -> Json:
        command = [*prefix, str(self.options.metainfer), *map(str, arguments), "--json"]
        return dict(json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout))

    def time_servers(self, *servers: object, flags: tuple[object, ...] = ()) -> Json:
        return self.run_command("bench", self.options.model, *(f"--time={server}" for server in servers), *flags)

    def measure_throughput(self, settings: str) -> Json:
        return self.time_servers(settings, flags=("--workload", self.four)) | {"settings": settings}

    def collect_results(self, part: str, count: int = 0, trial: Callable[[int], Json] | None = None) -> list[Json]:
        """Runs trials until `count` results are saved, and returns all of them. Exits when --seconds expires."""
        path = self.work / f"{part}.jsonl"
        results = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
        while trial and len(results) < count:
            if time.monotonic() - self.start > self.options.seconds:
                sys.exit(f"{part}: {len(results)} of {count} are done; run it again to resume")
            results.append(trial(len(results)))
            with path.open("a") as file:
                print(json.dumps(results[-1]), file=file)
        return results

    def print_verdicts(self, part: str, count: int, *servers: object) -> None:
        flags = ("--workload", self.short, "--sandbox", "off")
        trials = self.collect_results(part, count, lambda _: self.time_servers(*servers, flags=flags))
        stages = [trial["screening"] + trial["confirmation"] for trial in trials]
        ratios = [
            result["candidate"]["throughput_tok_s"] / result["baseline"]["throughput_tok_s"]
            for result in sum(stages, [])
        ]
        print(dict(Counter(trial["conclusion"] for trial in trials)), f"{len(ratios) / len(trials):.1f} pairs a trial")
        print(f"a pair's ratio: median {statistics.median(ratios):.3f}, deviation {statistics.stdev(ratios):.3f}")

    def same(self) -> None:
        """The engine against itself."""
        self.print_verdicts("same", 100, "default", "default")

    def gain(self) -> None:
        """The engine against itself slowed by a tenth."""
        # Both sides are one engine, which must not reuse the first side's prefix for the second.
        command = [self.options.metainfer, "serve", self.options.model, "--no-prefix-reuse", "--no-tuned"]
        with launch_server(*command) as url:
            address = url.removeprefix("http://")
            self.print_verdicts("gain", 20, self.write_proxy(address, "1.1"), self.write_proxy(address, "1"))

    def write_proxy(self, address: str, factor: str) -> Path:
        script = self.work / f"slowdown-{factor}" / "serve.sh"
        script.parent.mkdir(exist_ok=True)
        command = [sys.executable, str(ROOT / "benches/slowdown_proxy.py"), address, factor]
        script.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$1"\n')
        script.chmod(0o755)
        return script.parent

    def fixture(self) -> None:
        """Records the timings of `same` and `gain`, on which the verdict is tested."""

        def flatten(pair: Json) -> list[float]:
            return [round(value, 3) for side in ("baseline", "candidate") for value in pair[side].values()]

        with FIXTURE.open("w") as file:
            for part in ("same", "gain"):
                for trial in self.collect_results(part):
                    stages = [[flatten(pair) for pair in trial[stage]] for stage in ("screening", "confirmation")]
                    print(json.dumps([part, *stages], separators=(",", ":")), file=file)

    def tune(self, workspace: Path, *flags: object, prefix: tuple[str, ...] = ()) -> Json:
        if not workspace.exists():
            self.run_command("init", f"{workspace}.git")
            self.run_command("join", f"{workspace}.git", workspace, "--machine-id", "bench")
        return self.run_command("tune", self.options.model, "--workspace", workspace, *flags, prefix=prefix)

    def get_tuned_settings(self, part: str, *flags: object) -> str:
        """The settings after `--rounds` rounds of a real `tune`."""
        flags += ("--rounds", self.options.rounds, "--workload", self.four)
        results = self.collect_results(part, 1, lambda _: self.tune(self.work / part, *flags))
        return ",".join(f"{name}={value}" for name, value in results[-1]["settings"].items()) or "default"

    def poor(self) -> None:
        """Tunes from poor settings."""
        print(self.get_tuned_settings("poor", "--settings", POOR_SETTINGS))

    def defaults(self) -> None:
        """Tunes from the defaults."""
        print(self.get_tuned_settings("defaults"))

    def sweep(self) -> None:
        """Times every combination of the grid, then the best two and the tuned settings in turn, several times."""
        axes = [[f"{name}={value}" for value in values.split("/")] for name, values in self.options.grid]
        grid = [",".join(point) for point in itertools.product(*axes)]
        random.Random(0).shuffle(grid)
        swept = self.collect_results("sweep", len(grid), lambda index: self.measure_throughput(grid[index]))
        # The best of many noisy timings is biased upward, so the finalists are measured again.
        best = [result["settings"] for result in sorted(swept, key=lambda result: -result["throughput_tok_s"])[:2]]
        finalists = [*best, self.get_tuned_settings("poor", "--settings", POOR_SETTINGS)]
        final = self.collect_results(
            "final", 5 * len(finalists), lambda index: self.measure_throughput(finalists[index % len(finalists)])
        )
        for index, settings in enumerate(finalists):
            rates = [result["throughput_tok_s"] for result in final[index :: len(finalists)]]
            print(f"{statistics.median(rates):.1f} ({min(rates):.1f}-{max(rates):.1f}) tokens/s with {settings}")

    def cap(self) -> None:
        """Tunes for a round in `--cgroup`, a memory cgroup that you have made and limited."""
        cgroup_prefix = ("sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', str(self.options.cgroup))
        with tempfile.TemporaryDirectory(dir=self.work) as directory:
            flags = ("--rounds", 1, "--settings", "threads=1", "--workload", self.short)
            print(json.dumps(self.tune(Path(directory, "workspace"), *flags, prefix=cgroup_prefix)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["same", "gain", "fixture", "poor", "defaults", "sweep", "cap"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--metainfer", type=Path, default=RELEASE_PROGRAM)
    parser.add_argument("--work", default=ROOT / "target/bench/tuning", help="directory for the results")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="begin no trial after this long")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--grid", nargs="+", type=lambda axis: axis.split("=", 1), default=[], metavar="NAME=A/B")
    parser.add_argument("--cgroup", type=Path)
    options = parser.parse_args()
    if (options.part == "cap" and not options.cgroup) or (options.part == "sweep" and not options.grid):
        parser.error("`cap` needs --cgroup, and `sweep` needs --grid")
    getattr(Bench(options), options.part)()


if __name__ == "__main__":
    main()
