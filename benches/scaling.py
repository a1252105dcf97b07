"""Measures MetaInfer when idle, under CPU contention, and at ten times the baseline load. Linux only.

Each figure is a ratio to the baseline in the same round. See docs/reference/performance.md.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import models
from launcher import RELEASE_PROGRAM, ROOT
from speed.engine import NO_SPECULATION, MetaInfer
from speed.limits import Shape
from speed.machine import MAX_BACKGROUND_CORES, BackgroundLoad, count_cores, get_processor_name
from speed.servers import Server, start_server
from speed.tables import format_ratios, format_table

PROMPT_LEN, OUTPUT_LEN = 512, 64
# As many clients as one batch holds, each with a prompt and a completion of this length.
CLIENTS, CLIENT_TOKENS = 16, 16
IDLE_SECONDS = 5


def complete(server: Server, prompt: int, generate: int, model: str = "") -> None:
    """A random prompt, so that no prefix is reused."""
    tokens = random.choices(range(100, 10_000), k=prompt)
    response = server.time_request("completions", model=model, prompt=tokens, max_tokens=generate, ignore_eos=True).body
    if response["usage"]["completion_tokens"] != generate or model not in ("", response["model"]):
        sys.exit(f"expected {generate} tokens from {model or 'the server'}, got {response}")


def time_concurrent(server: Server, names: list[str], prompt: int, generate: int) -> float:
    """Seconds until one request to each named model has completed."""
    with ThreadPoolExecutor(len(names)) as pool:
        start = time.perf_counter()
        list(pool.map(lambda name: complete(server, prompt, generate, name), names))
        return time.perf_counter() - start


def read_cpu_seconds(server: Server) -> float:
    fields = Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def read_peak_mib(server: Server) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[0]) / 1024


def measure_idle(engine: MetaInfer, _: int) -> str:
    with engine.serve() as server:
        time_concurrent(server, [""] * CLIENTS, CLIENT_TOKENS, CLIENT_TOKENS)
        time.sleep(0.1)
        before = read_cpu_seconds(server)
        time.sleep(IDLE_SECONDS)
        used = read_cpu_seconds(server) - before
    return f"After serving, an idle server used {used:.2f} s of CPU in {IDLE_SECONDS} s.\n"


@contextlib.contextmanager
def run_busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def measure_contention(engine: MetaInfer, rounds: int) -> str:
    threads = engine.threads
    # Thread count, background load, and the engine's share of the cores under fair scheduling.
    cases: dict[str, tuple[int, Callable[[], contextlib.AbstractContextManager[None]], float]] = {
        "Twice as many threads as cores": (2 * threads, contextlib.nullcontext, 1),
        "Four times as many": (4 * threads, contextlib.nullcontext, 1),
        "Beside a busy process": (threads, run_busy_process, threads / (threads + 1)),
    }
    phases = ("prefill_tok_s", "decode_tok_s")
    ratios: dict[tuple[str, str], list[float]] = {(name, phase): [] for name in cases for phase in phases}
    for _ in range(rounds):
        baseline = engine.bench(PROMPT_LEN, OUTPUT_LEN)
        for name, (count, background, _share) in cases.items():
            with background():
                report = dataclasses.replace(engine, threads=count).bench(PROMPT_LEN, OUTPUT_LEN)
            for phase in phases:
                ratios[name, phase].append(report[phase] / baseline[phase])
    rows = [
        [name, *(format_ratios(ratios[name, phase]) for phase in phases), f"{share:.2f}"]
        for name, (*_, share) in cases.items()
    ]
    rows.append(
        ["Two engines in one process, together", *map(format_ratios, measure_two_engines(engine, rounds)), "1.00"]
    )
    return format_table(["Relative speed", "Prefill", "Decode", "Fair share"], rows)


def measure_two_engines(engine: MetaInfer, rounds: int) -> list[list[float]]:
    """For prefill and for decoding, the speed of both at once over that of one alone. Each uses every core."""
    names = ["first", "second"]
    with tempfile.TemporaryDirectory() as directory:
        config = Path(directory, "metainfer.toml")
        config.write_text("".join(f"[models.{name}]\npath = {json.dumps(str(engine.directory))}\n" for name in names))
        with start_server(engine.program, "serve", "--config", config, *engine.settings, *NO_SPECULATION) as server:
            time_concurrent(server, names, PROMPT_LEN, 4)
            return [
                [
                    2 * time_concurrent(server, names[:1], *work) / time_concurrent(server, names, *work)
                    for _ in range(rounds)
                ]
                for work in ((PROMPT_LEN, 1), (1, OUTPUT_LEN))
            ]


def measure_growth(engine: MetaInfer, rounds: int) -> str:
    shape, weights = Shape.from_directory(engine.directory), engine.bench(1, 1)["weights_mib"]
    # The baseline and the larger load, as (clients, prompt tokens, output tokens), and the ratio of their MACs.
    cases = {
        f"A prompt of {10 * PROMPT_LEN:,} tokens, against {PROMPT_LEN}": (
            [(1, length, 1) for length in (PROMPT_LEN, 10 * PROMPT_LEN)],
            10 * shape.count_prefill_macs(10 * PROMPT_LEN) / shape.count_prefill_macs(PROMPT_LEN),
        ),
        f"{10 * CLIENTS} clients, against {CLIENTS}": (
            [(clients, CLIENT_TOKENS, CLIENT_TOKENS) for clients in (CLIENTS, 10 * CLIENTS)],
            10,
        ),
    }
    rows = []
    for name, (loads, work) in cases.items():
        times, peaks = [], []
        for _ in range(rounds):
            # A new server for each round, since the peak never falls.
            with engine.serve(*NO_SPECULATION, "--no-prefix-reuse") as server:
                samples = [
                    (time_concurrent(server, [""] * clients, prompt, generate), read_peak_mib(server))
                    for clients, prompt, generate in (loads[0], *loads)
                ]
            _warm_up, (base_seconds, base_peak), (seconds, peak) = samples
            times.append(seconds / base_seconds)
            peaks.append((base_peak, peak))
        before, after = map(median, zip(*peaks, strict=True))
        growth = [(peak - weights) / (base_peak - weights) for base_peak, peak in peaks]
        rows.append([name, f"{work:.1f}", format_ratios(times), format_ratios(growth), f"{before:.0f} to {after:.0f}"])
    return format_table(
        ["Growth", "Multiplications", "Time", "Peak memory beyond the weights", "Whole peak, MiB"], rows
    )


PARTS = {"idle": measure_idle, "crowded": measure_contention, "tenfold": measure_growth}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--metainfer", type=Path, default=RELEASE_PROGRAM)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--model", choices=models.NAMES, default="smollm2")
    parser.add_argument("--precision", choices=["f32", "bf16", "int8", "int4"], default="int8")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--work", type=Path, default=ROOT / "target/bench", help="directory for generated models")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if sys.platform != "linux":
        parser.error("this reads /proc, so it needs Linux")

    directory = models.ensure_model(options.model, options.work.resolve())
    engine = MetaInfer(options.metainfer.resolve(), directory, options.precision, count_cores())
    label = f"{models.NAMES[options.model]} at {engine.precision}, `{engine.bench(1, 1)['kernels']}` kernels"
    print(f"{label}, on {engine.threads} cores of {get_processor_name()}. Rounds: {options.rounds}.\n")
    for part in options.parts:
        background = BackgroundLoad()
        print(PARTS[part](engine, options.rounds), flush=True)
        if background.count_cores() > MAX_BACKGROUND_CORES:
            print(f"Other programs were running, so measure `{part}` again.\n")


if __name__ == "__main__":
    main()
