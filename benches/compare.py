"""Measures MetaInfer against llama.cpp and transformers in alternating rounds, then prints tables and draws a plot.

Every measurement is saved as it is made, so a run can be split or repeated in part. See docs/reference/performance.md.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

import models
import peer
from speed import engine_rows, plot, server_rows, tables
from speed.case import Case
from speed.engine import MetaInfer
from speed.limits import Limits
from speed.machine import BackgroundLoad, count_cores, get_processor_name
from speed.results import Result, Results

ROOT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Group:
    """Rows that one function measures together."""

    rows: tuple[str, ...]
    measure: Callable[[Case, Collection[str]], list[Result]]
    int8_only: bool = True
    trained_only: bool = False
    has_limit: bool = False


GROUPS = [
    Group(
        ("prefill", "transformers", "decode"), engine_rows.measure_prefill_and_decode, int8_only=False, has_limit=True
    ),
    Group(("streams",), engine_rows.measure_streams, has_limit=True),
    Group(("deep",), engine_rows.measure_deep, has_limit=True),
    Group(("rewrite", "prose"), server_rows.measure_speculation, trained_only=True),
    Group(("turn",), server_rows.measure_second_turn),
    Group(("restart",), server_rows.measure_restart),
    Group(("perplexity",), engine_rows.measure_perplexity, int8_only=False, trained_only=True),
]
ROWS = [row for group in GROUPS for row in group.rows]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("llama_cpp", type=Path, nargs="?", help="llama.cpp's source directory (default: built under --work)")
    add("--programs", type=Path, help="its programs (default: build/bin in that directory)")
    add("--metainfer", type=Path, default=ROOT / "target/release/metainfer")
    add("--rows", nargs="+", choices=ROWS, default=ROWS)
    add("--models", nargs="+", choices=models.NAMES, default=list(models.NAMES))
    add("--precisions", nargs="+", choices=peer.GGUF_TYPES, default=list(peer.GGUF_TYPES))
    add("--every-precision", action="store_true", help="also for the rows that otherwise run only at int8")
    add("--rounds", type=int, default=5)
    add("--threads", type=int, default=count_cores())
    add("--text", type=Path, default=Path("/usr/share/common-licenses/GPL-3"), help="for perplexity and the chat")
    add("--work", type=Path, default=ROOT / "target/bench", help="directory for the converted models")
    add("--results", type=Path, help="file for the measurements (default: results.json under --work)")
    add("--plot", type=Path, default=ROOT / "docs/reference/performance.svg")
    add("--redraw", action="store_true", help="measure nothing, and print and plot the saved results")
    options = parser.parse_args()
    options.work = options.work.resolve()
    options.results = options.results or options.work / "results.json"
    if options.redraw:
        return options
    if options.rounds < 1 or options.threads < 1:
        parser.error("--rounds and --threads must be at least 1")
    if not options.metainfer.is_file():
        parser.error(f"{options.metainfer} is not a file; run `cargo build --release`, or pass --metainfer")
    if {"perplexity", "turn"} & set(options.rows) and not options.text.is_file():
        parser.error(f"{options.text} is not a file; pass a text of about 3,000 words with --text")
    if options.programs and not options.llama_cpp:
        parser.error("--programs needs llama.cpp's source directory too")
    if not any(select_rows(options, model, precision) for model in options.models for precision in options.precisions):
        parser.error("those rows need a trained model, or run only at int8 without --every-precision")
    return options


def select_rows(options: argparse.Namespace, model: str, precision: str) -> dict[Group, list[str]]:
    selected = {}
    for group in GROUPS:
        rows = [row for row in group.rows if row in options.rows]
        has_model = model in models.TRAINED or not group.trained_only
        has_precision = precision == "int8" or options.every_precision or not group.int8_only
        if rows and has_model and has_precision and precision in options.precisions:
            selected[group] = rows
    return selected


def load_results(file: Path, threads: int) -> Results:
    results = Results.read(file) if file.exists() else Results(get_processor_name(), threads)
    if (results.processor, results.threads) != (get_processor_name(), threads):
        sys.exit(f"{file} is from {results.threads} threads of {results.processor}; pass another file with --results")
    return results


def measure(options: argparse.Namespace) -> Results:
    results = load_results(options.results, options.threads)
    for directory in (options.work, options.results.parent):
        directory.mkdir(parents=True, exist_ok=True)
    source = options.llama_cpp or peer.build(options.work)
    llama = peer.LlamaCpp(source, options.programs or source / "build/bin", options.threads)
    for model in options.models:
        directory = models.ensure_model(model, options.work)
        for precision in peer.GGUF_TYPES:
            groups = select_rows(options, model, precision)
            if any(group.has_limit for group in groups):
                results.limits = results.limits.merge(Limits.measure(options.work, options.threads))
            ours = MetaInfer(options.metainfer.resolve(), directory, precision, options.threads)
            case = Case(model, ours, llama, options.work, options.text, options.rounds)
            for group, rows in groups.items():
                background = BackgroundLoad()
                for result in group.measure(case, rows):
                    result.other_work = background.count_cores()
                    results.upsert(result)
                results.write(options.results)
    return results


def main() -> None:
    options = parse_options()
    with tempfile.TemporaryDirectory() as packed:
        # Weights that another build packed must not be measured.
        os.environ["METAINFER_PACKED_CACHE"] = packed
        results = Results.read(options.results) if options.redraw else measure(options)
    print(tables.format_markdown(results), end="")
    plot.draw_plot(results, options.plot)


if __name__ == "__main__":
    main()
