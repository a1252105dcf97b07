"""Streams one completion through the Rust API and through each binding, alternating, and prints a table of speeds."""

import argparse
import contextlib
import json
import random
import statistics
import subprocess
from pathlib import Path

HERE = Path(__file__).resolve().parent
QUESTION = "Why is the sky blue?"


def build_rust() -> str:
    command = ["cargo", "build", "--release", "--locked", "--bench", "streaming", "--message-format", "json"]
    messages = map(json.loads, subprocess.check_output(command, cwd=HERE).splitlines())
    return next(
        str(message["executable"]) for message in messages if message.get("target", {}).get("name") == "streaming"
    )


def stream_once(name: str, process: subprocess.Popen[str], tokens: int) -> float:
    assert process.stdin and process.stdout
    print(file=process.stdin, flush=True)
    match process.stdout.readline().split():
        case [count, seconds] if int(count) == tokens:
            return tokens / float(seconds)
        case reply:
            raise SystemExit(f"{name} did not stream {tokens} tokens: {reply}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="a Python that has the release wheel")
    parser.add_argument("package", type=Path, help="node_modules/metainfer, installed from the release tarball")
    parser.add_argument("--rust", help="main.rs, if it is built already")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=80)
    arguments = parser.parse_args()

    rust = arguments.rust or build_rust()
    commands = {
        "Rust": [rust],
        # Its distance from the first shows the noise.
        "Rust, a second process": [rust],
        "Python": [arguments.python, HERE / "stream.py", "blocking"],
        "Python, asyncio": [arguments.python, HERE / "stream.py", "asyncio"],
        "Node": ["node", HERE / "stream.js", arguments.package.resolve()],
    }
    workload = [arguments.model, arguments.precision, QUESTION, str(arguments.tokens)]
    speeds: dict[str, list[float]] = {name: [] for name in commands}
    with contextlib.ExitStack() as stack:
        processes = {}
        for name, command in commands.items():
            process = subprocess.Popen([*command, *workload], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            processes[name] = stack.enter_context(process)
            stream_once(name, process, arguments.tokens)
        rng = random.Random(0)
        for _ in range(arguments.rounds):
            for name in rng.sample(list(commands), len(commands)):
                speeds[name].append(stream_once(name, processes[name], arguments.tokens))

    print("| Through | Tokens/s | Of Rust's | Quartiles |\n|---|---|---|---|")
    for name, samples in speeds.items():
        percentages = [100 * speed / base for speed, base in zip(samples, speeds["Rust"], strict=True)]
        low, median, high = statistics.quantiles(percentages)
        print(f"| {name} | {statistics.median(samples):.1f} | {median:.1f}% | {low:.1f} to {high:.1f} |")


if __name__ == "__main__":
    main()
