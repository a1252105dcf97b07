"""Soaks one server with mixed clients, disconnects, switches and bad requests, during races and tuning. Linux only.

    cargo build --release && python3 benches/soak.py

It exits with 1 on a wrong response, or if the server or the tuner leaks. See docs/development/validation.md.
"""

import argparse
import contextlib
import http.client
import json
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from soak_traffic import MAX_BODY_MIB, TIMEOUT_SECONDS, Case, Client, Completion, SoakError, create_cases

ROOT = Path(__file__).resolve().parent.parent
FIXTURES = ROOT / "tests/fixtures"
# `trained` and `hybrid` are requested by name and never unloaded, so that engine leaks accumulate.
# The others take turns as the active model.
TINY_MODELS = {"llama": "llama", "experts": "qwen3_moe", "hybrid": "qwen3_5_text"}
CLIENTS, REQUESTS_PER_CLIENT = 8, 6
# Longer than the server's idle thread timeout.
IDLE_SECONDS = 12


class Sample(NamedTuple):
    """A process's resource usage. Memory excludes mapped files."""

    memory_mib: float
    threads: float
    open_files: float

    @classmethod
    def from_pid(cls, pid: int) -> "Sample":
        status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        kib = sum(int(status[name].split()[0]) for name in ("RssAnon", "RssShmem", "VmSwap"))
        return cls(round(kib / 1024, 1), int(status["Threads"]), len(os.listdir(f"/proc/{pid}/fd")))


def evaluate_growth(samples: list[Sample]) -> dict[str, dict[str, Any]]:
    """Compares the last sixth of the samples with the second. The first is a warm-up."""
    sixth, verdicts = len(samples) // 6, {}
    for name, series in zip(Sample._fields, zip(*samples, strict=True), strict=True):
        window = series[sixth : 2 * sixth]
        early, late = statistics.median(window), statistics.median(series[-sixth:])
        bound = early + max(2, early * 0.02) if name == "memory_mib" else max(window)
        verdicts[name] = {"early": early, "late": late, "grew": late > bound}
    return verdicts


def read_cpu_seconds(*running: int) -> float:
    """The CPU time of this script, its reaped children, and the processes in `running`."""
    fields = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in running)
    return sum(os.times()[:4]) + sum(int(ticks) for stat in fields for ticks in stat[11:15]) / os.sysconf("SC_CLK_TCK")


class Environment:
    """A directory with a knowledge repository, in which commands run."""

    def __init__(self, program: Path, directory: Path) -> None:
        self.program, self.directory = program, directory
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("METAINFER_")}
        self.environment |= {
            "METAINFER_HOME": str(directory / "home"),
            "METAINFER_PACKED_CACHE": str(directory / "packed"),
        }
        self.run("init", "knowledge.git")
        for machine in ("server", "racer", "tuner"):
            self.run("join", "knowledge.git", machine, "--machine-id", machine)

    @contextlib.contextmanager
    def start(self, log: str, *arguments: str | Path) -> Iterator[subprocess.Popen[bytes]]:
        command = [self.program, arguments[0], "--json", *arguments[1:]]
        with (self.directory / f"{log}.log").open("a") as log_file:
            pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": log_file}
            with subprocess.Popen(command, cwd=self.directory, env=self.environment, **pipes) as process:
                try:
                    yield process
                finally:
                    process.kill()

    def run(self, *arguments: str | Path) -> Any:
        with self.start(str(arguments[0]), *arguments) as process:
            output = process.communicate(timeout=TIMEOUT_SECONDS)[0]
        if process.returncode != 0:
            raise SoakError(f"`{arguments[0]}` exited with {process.returncode}: {output.decode().strip()}")
        return json.loads(output)

    def write_config(self, trained: str, races: int) -> None:
        paths = {name: str(FIXTURES / "models" / model) for name, model in TINY_MODELS.items()}
        paths |= {f"learned-{race}": f"learned-{race}" for race in range(races)} | {"missing": "./missing"}
        # The caches are small, so that prefixes are evicted and requests preempted.
        tables = {name: {"path": path, "precision": "f32", "cache_mib": 2} for name, path in paths.items()}
        tables["trained"] = {"path": trained, "precision": "int8", "cache_mib": 16}
        lines = ['listen = "127.0.0.1:0"', f"max_body_mib = {MAX_BODY_MIB}"]
        for name, table in tables.items():
            settings = table | {"device": "cpu", "threads": 1, "max_batch": 6, "max_seq": 512, "tuned": False}
            lines += [f"[models.{name}]", *(f"{key} = {json.dumps(value)}" for key, value in settings.items())]
        (self.directory / "metainfer.toml").write_text("\n".join(lines))

    @contextlib.contextmanager
    def serve(self, *flags: str) -> Iterator[tuple[subprocess.Popen[bytes], int]]:
        """Yields the server and its port."""
        with self.start("serve", "serve", "--config", "metainfer.toml", "--workspace", "server", *flags) as server:
            ready = json.loads((server.stdout and server.stdout.readline()) or '{"error": "the process exited"}')
            if "url" not in ready:
                raise SoakError(f"the server did not start: {ready['error']}")
            yield server, int(ready["url"].rpartition(":")[2])

    def run_race(self, number: int) -> str:
        """Two learners race for the tiny Llama under a new `model_type`. Returns its name in the config."""
        name = f"learned-{number}"
        shutil.copytree(FIXTURES / "models/llama", self.directory / name)
        for source, copy in (("models/llama/config.json", "config.json"), ("recordings/llama.json", "reference.json")):
            text = (FIXTURES / source).read_text(encoding="utf-8").replace('"llama"', f'"soak{number}"')
            (self.directory / name / copy).write_text(text, encoding="utf-8")
        flags = ["--reference", f"{name}/reference.json", "--learners", "2", "--threads", "1", "--workspace", "racer"]
        learners = self.run("learn", name, *flags)["learners"]
        if sorted(learner.get("outcome", "error") for learner in learners) not in (["lost", "won"], ["covered", "won"]):
            raise SoakError(f"race {number} ended with {learners}")
        return name


class Tuner:
    """One `metainfer tune`, suspended between rounds so that its search lasts through the soak."""

    def __init__(self, process: subprocess.Popen[bytes], log: Path) -> None:
        self.process, self.log = process, log

    def count_rounds(self) -> int:
        log = self.log.read_text(encoding="utf-8", errors="replace")
        return log.count(" ADVANCE: ") + log.count(" ROLLBACK: ")

    def run_round(self) -> None:
        """Once the search is exhausted, the tuner stays resumed and polls the remote."""
        before, deadline = self.count_rounds(), time.monotonic() + TIMEOUT_SECONDS
        self.process.send_signal(signal.SIGCONT)
        while self.process.poll() is None and time.monotonic() < deadline:
            if self.log.read_bytes().endswith(b"polling the knowledge repository for changes\n"):
                return
            if self.count_rounds() > before:
                return self.process.send_signal(signal.SIGSTOP)
            time.sleep(0.01)
        raise SoakError("the tuner exited or timed out")


class Traffic:
    """The clients, the expected completions, and the request counters."""

    def __init__(self, port: int, expected: dict[str, list[tuple[Case, Completion]]]) -> None:
        self.port, self.expected = port, expected
        self.counts: Counter[str] = Counter()
        self.failures: list[str] = []
        self.lock = threading.Lock()

    @contextlib.contextmanager
    def track(self, *names: str) -> Iterator[None]:
        try:
            yield
        except (SoakError, OSError, http.client.HTTPException, ValueError, LookupError) as error:
            self.failures.append(f"{', '.join(names)}: {error!r}")
            print(f"WRONG {self.failures[-1]:.1000}", file=sys.stderr)
        with self.lock:
            self.counts.update(names)

    def check(self, client: Client, model: str | None, rng: random.Random) -> None:
        """All tiny models share their cases, so it need not know which is active."""
        pairs, stream = self.expected[model or "llama"], rng.random() < 0.5
        index = rng.randrange(len(pairs))
        case = pairs[index][0]
        with self.track("completions", case.kind, case.route, "streamed" if stream else "whole", model or "active"):
            name, completion = client.complete(case, model, stream)
            expected = self.expected["llama" if name.startswith("learned-") else name][index][1]
            if completion != expected or model not in (None, name):
                raise SoakError(f"{name} returned {completion}, expected {expected}")

    def run_client(self, seed: int, is_trained: bool) -> None:
        rng = random.Random(seed)
        with contextlib.closing(Client(self.port)) as client:
            for turn in range(REQUESTS_PER_CLIENT):
                model = "trained" if is_trained and turn == 0 else rng.choice([None, "hybrid"])
                [action] = rng.choices(["complete", "disconnect", "bad request", "switch"], [74, 12, 12, 2])
                if action == "complete":
                    self.check(client, model, rng)
                elif action == "disconnect":
                    with self.track("disconnects"):
                        client.disconnect(model, rng)
                elif action == "bad request":
                    with self.track("bad requests"):
                        client.send_bad_request(model, rng)
                else:
                    name, status = rng.choice([("llama", 200), ("experts", 200)] * 2 + [("missing", 500)])
                    with self.track("switches"):
                        client.switch(name, status)

    def run_burst(self, number: int) -> None:
        """The trained model costs far more, so it joins only some bursts."""
        with ThreadPoolExecutor(CLIENTS) as pool:
            seeds = range(number * CLIENTS, (number + 1) * CLIENTS)
            list(pool.map(lambda seed: self.run_client(seed, number % 10 == 0), seeds))

    def end_period(self, learned: str, rng: random.Random) -> None:
        """Serves the model that was just learned, then restores the set of loaded models."""
        with contextlib.closing(Client(self.port)) as client:
            for model in (learned, "experts", "llama"):
                with self.track("switches"):
                    client.switch(model)
                self.check(client, None, rng)

    def check_idle(self) -> None:
        with contextlib.closing(Client(self.port)) as client, self.track("rests"):
            for name in ("requests_running", "requests_waiting", "engine_batch", "engine_queue", "engine_pages_used"):
                if value := client.read_metric(name):
                    raise SoakError(f"{name} is {value} with no clients connected, expected 0")
            for model in ("trained", "hybrid"):
                if (client.read_metric("loads_total", model), client.read_metric("model_ready", model)) != (1, 1):
                    raise SoakError(f"{model} was unloaded, although memory was available")


def record_expected(env: Environment) -> dict[str, list[tuple[Case, Completion]]]:
    """Runs each case alone, on a separate server without speculation or prefix reuse."""
    cases = {name: create_cases(6) for name in TINY_MODELS} | {"trained": create_cases(2)}
    with env.serve("--speculate", "0", "--no-prefix-reuse") as (_, port), contextlib.closing(Client(port)) as client:
        return {name: [(case, client.complete(case, name, False)[1]) for case in cases[name]] for name in cases}


def soak(env: Environment, arguments: argparse.Namespace) -> dict[str, Any]:
    env.write_config(arguments.model, arguments.periods)
    expected, period = record_expected(env), arguments.minutes * 60 / arguments.periods
    tune = ["tune", str(FIXTURES / "models/llama"), "--workspace", "tuner", "--threads", "1", "--device", "cpu"]
    with env.serve(*arguments.flags) as (server, port), env.start("tune", *tune) as tuning:
        traffic, tuner = Traffic(port, expected), Tuner(tuning, env.directory / "tune.log")
        processes = {"server": server, "tuner": tuning}
        samples: dict[str, list[Sample]] = {name: [] for name in processes}
        start, start_cpu_seconds, burst_count = time.monotonic(), read_cpu_seconds(), 0

        def get_cpu_load() -> float:
            return (read_cpu_seconds(server.pid, tuning.pid) - start_cpu_seconds) / (time.monotonic() - start)

        for number in range(arguments.periods):
            with ThreadPoolExecutor() as pool:
                race, round_ = pool.submit(env.run_race, number), pool.submit(tuner.run_round)
                idle_start = start + (number + 1) * period - IDLE_SECONDS
                # The clients do not pause while the race or the tuner is running.
                while (is_busy := not (race.done() and round_.done())) or time.monotonic() < idle_start:
                    if is_busy or get_cpu_load() < arguments.cores:
                        traffic.run_burst(burst_count)
                        burst_count += 1
                    time.sleep(0.5 if is_busy else 0.1)
                round_.result()
                traffic.end_period(race.result(), random.Random(number))
            time.sleep(IDLE_SECONDS)
            for name, process in processes.items():
                if process.poll() is not None:
                    raise SoakError(f"the {name} exited with status {process.returncode}")
                samples[name].append(Sample.from_pid(process.pid))
            traffic.check_idle()
            usage = "; ".join(f"{name} {tuple(series[-1])}" for name, series in samples.items())
            print(
                f"{number + 1}: {traffic.counts['completions']} completions, {tuner.count_rounds()} rounds; {usage}",
                file=sys.stderr,
            )

        with contextlib.closing(Client(port)) as client, traffic.track("draft_tokens"):
            drafts = {name: client.read_metric(f"engine_{name}_tokens_total") for name in ("guessed", "accepted")}
            if not 0 < drafts["accepted"] < drafts["guessed"]:
                raise SoakError(f"expected both accepted and rejected draft tokens: {drafts}")
        return {
            "minutes": round((time.monotonic() - start) / 60, 1),
            "cores": round(get_cpu_load(), 2),
            "done": dict(traffic.counts) | drafts | {"races": arguments.periods, "tuning rounds": tuner.count_rounds()},
            "wrong": len(traffic.failures),
            "growth": {name: evaluate_growth(series) for name, series in samples.items()},
        }


def main() -> int:
    parser = argparse.ArgumentParser(description="Soaks one server, during races and tuning.")
    parser.add_argument("--program", type=Path, default=ROOT / "target/release/metainfer")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="an id or an absolute path")
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--periods", type=int, default=30, help="each has a race, a round of tuning and a sample")
    parser.add_argument("--cores", type=float, default=1 / 3, help="the clients pause to keep the average to this")
    parser.add_argument("flags", nargs="*", help="after --, for the soaked server; `--precision int4` must fail")
    arguments = parser.parse_args()
    if arguments.periods < 6:
        parser.error("growth is judged on at least 6 periods")
    if not arguments.program.is_file():
        parser.error(f"{arguments.program} is missing; run `cargo build --release`")

    directory = Path(tempfile.mkdtemp(prefix="metainfer-soak-"))
    print(f"logs are in {directory}, and stay after a failure", file=sys.stderr)
    try:
        report = soak(Environment(arguments.program.resolve(), directory), arguments)
    except SoakError as error:
        sys.exit(f"error: {error}")
    print(json.dumps(report, indent=2))
    if report["wrong"] or any(row["grew"] for process in report["growth"].values() for row in process.values()):
        return 1
    shutil.rmtree(directory)
    return 0


if __name__ == "__main__":
    sys.exit(main())
