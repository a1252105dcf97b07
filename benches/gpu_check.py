"""Checks the GPU's accuracy, measures its speed against a torch peer, and times each kernel.
See docs/development/testing.md.

It needs torch, transformers and a built `metainfer`, and neither cargo nor a network. It exits with 1 if a check or a
measurement fails. A missed target is no failure."""

import argparse
import contextlib
import os
import shutil
import signal
import socket
import sys
import tempfile
import textwrap
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from gpu.accuracy import WIDE_MODEL, check_accuracy, list_models
from gpu.context import Case, Context
from gpu.peer import measure_peer, print_peer, reuse_peer_results, start_peer
from gpu.profiles import KernelTime, collect_profile, print_profiles
from gpu.report import Report
from gpu.server import REQUEST_TIMEOUT_SECONDS
from gpu.shapes import BYTES_PER_WEIGHT, SHAPES
from gpu.speed import measure_case, measure_variant
from gpu.targets import format_table
from serving import ROOT

SECTIONS = ["answers", "peer", "speed", "profile"]
DEFAULT_CASES = ["7b:bf16,int8,int4", "hybrid:bf16", "moe:bf16"]
SHARED_MEMORY = Path("/dev/shm")
# The largest checkpoint and the packed caches, which take at most half of the free space.
WORK_DIRECTORY_BYTES = 44 << 30


def parse_cases(text: str) -> list[Case]:
    shape_name, _, precisions = text.partition(":")
    cases = [Case(shape_name, precision) for precision in precisions.split(",")]
    if shape_name not in SHAPES or any(case.precision not in BYTES_PER_WEIGHT for case in cases):
        expected = f"a shape ({', '.join(SHAPES)}), a colon and precisions ({', '.join(BYTES_PER_WEIGHT)})"
        raise argparse.ArgumentTypeError(f"expected {expected}, not {text!r}")
    return cases


def parse_variant(text: str) -> tuple[str, str]:
    name, separator, value = text.partition("=")
    if not name or not separator:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    return name, value


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_option, models = parser.add_argument, [*list_models(), WIDE_MODEL]
    add_option("--metainfer", type=Path, default=ROOT / "target/release/metainfer", metavar="PATH")
    add_option("--device", default="cuda")
    add_option("--tiny", action="store_true", help="shrink every shape, to try this script without a GPU")
    add_option("--only", action="append", choices=SECTIONS, help="a section to run; repeatable")
    add_option(
        "--case",
        action="extend",
        type=parse_cases,
        metavar="SHAPE:PRECISION[,PRECISION]",
        help=f"repeatable; by default {' '.join(DEFAULT_CASES)}",
    )
    add_option("--model", action="append", choices=models, metavar="NAME", help="a model for answers; repeatable")
    add_option(
        "--variant",
        action="append",
        type=parse_variant,
        default=[],
        metavar="NAME=VALUE",
        help="repeat the decode rows of the first shape and precision with this environment variable; repeatable",
    )
    add_option("--peer-results", type=Path, metavar="FILE", help="figures.json of a run on the same model of GPU")
    add_option("--output-directory", type=Path, metavar="DIR", help="for figures.json, servers.log and profiles.tsv")
    add_option("--repeats", type=int, default=3, help="samples for each median")
    add_option("--timeout", type=float, default=450, help="seconds after which the remaining work is skipped")
    add_option("--answers-timeout", type=float, default=100, help="the same for the tiny models")
    add_option("--verbose", action="store_true", help="print every failure and kernel in full")
    options = parser.parse_args()
    options.only = options.only or SECTIONS
    options.model = options.model or models
    options.case = list(dict.fromkeys(options.case or [case for text in DEFAULT_CASES for case in parse_cases(text)]))
    if options.repeats < 1:
        parser.error(f"--repeats must be at least 1, not {options.repeats}")
    if options.only != ["peer"] and not os.access(options.metainfer, os.X_OK):
        parser.error(f"--metainfer {options.metainfer} is not an executable file")
    return options


@contextlib.contextmanager
def run_section(report: Report, name: str) -> Iterator[None]:
    start = time.perf_counter()
    with report.catch_failure(name):
        yield
    report.record_figure("seconds", name, report.figures.get("seconds", {}).get(name, 0) + time.perf_counter() - start)


def run_sections(context: Context, options: argparse.Namespace, profiles: dict[Case, list[KernelTime]]) -> None:
    report = context.report
    shape_names = list(dict.fromkeys(case.shape_name for case in options.case))
    needs_peer = "peer" in options.only
    if options.peer_results:
        needs_peer = True
        with report.catch_failure("--peer-results"):
            needs_peer = not reuse_peer_results(report, options.peer_results, report.figures["machine"]["device"])

    with start_peer(context, shape_names) if needs_peer else contextlib.nullcontext() as peer_process:
        if "answers" in options.only:
            with run_section(report, "answers"):
                check_accuracy(context, options.model, options.answers_timeout)
                torch.cuda.empty_cache()
        if peer_process:
            if {"speed", "profile"} & set(options.only):
                with report.catch_failure(f"checkpoint {shape_names[0]}"):
                    context.ensure_checkpoint(shape_names[0])
            with run_section(report, "peer"):
                measure_peer(context, peer_process)
    print_peer(report)

    # One checkpoint exists at a time, which bounds the space that is needed.
    for shape_name in shape_names:
        cases = [case for case in options.case if case.shape_name == shape_name]
        for case in cases if "speed" in options.only else []:
            with run_section(report, "speed"):
                measure_case(context, case)
                for name, value in options.variant if case == options.case[0] else []:
                    measure_variant(context, case, name, value)
        for case in cases if "profile" in options.only else []:
            with run_section(report, "profile"), report.catch_failure(f"profile {case}"):
                profiles[case] = collect_profile(context, case)
        context.remove_checkpoint(shape_name)


def main() -> None:
    options = parse_options()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # For the requests in serving.py, which set no timeout.
    socket.setdefaulttimeout(REQUEST_TIMEOUT_SECONDS)
    # Unwinding stops the servers, removes the checkpoints and prints what has been measured.
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    start = time.monotonic()
    report = Report(options.output_directory, options.verbose)
    torch_device = options.device if options.device.startswith("cuda") and torch.cuda.is_available() else "cpu"
    device_name = "the CPU" if torch_device == "cpu" else torch.cuda.get_device_name(torch_device)
    report.record_figure("machine", "device", device_name)
    report.record_figure("machine", "tiny_shapes", options.tiny)
    variables = {name: value for name, value in os.environ.items() if name.startswith("METAINFER_GPU_")}
    for name, value in {"torch": torch.__version__, "transformers": transformers.__version__, **variables}.items():
        report.record_figure("settings", name, value)
    shapes = "tiny shapes" if options.tiny else "real shapes"
    report.print_line(f"On {device_name}, random weights in {shapes}. Rates are tokens/s, median of {options.repeats}.")

    has_space = SHARED_MEMORY.is_dir() and shutil.disk_usage(SHARED_MEMORY).free > WORK_DIRECTORY_BYTES
    profiles: dict[Case, list[KernelTime]] = {}
    with tempfile.TemporaryDirectory(prefix="gpu-check-", dir=SHARED_MEMORY if has_space else None) as directory:
        context = Context(
            program=options.metainfer.resolve(),
            device=options.device,
            torch_device=torch_device,
            is_tiny=options.tiny,
            repeat_count=options.repeats,
            work_directory=Path(directory),
            deadline=start + options.timeout,
            report=report,
        )
        try:
            run_sections(context, options, profiles)
        except KeyboardInterrupt:
            report.record_failure("run", "interrupted by a signal")

    if "speed" in options.only:
        report.print_line(f"\n{format_table(report.figures)}")
    print_profiles(report, profiles)
    report.record_figure("seconds", "total", time.monotonic() - start)
    durations = ", ".join(f"{name} {seconds:.0f}" for name, seconds in report.figures["seconds"].items())
    report.print_line(f"\nSeconds: {durations}")
    if report.failed_labels:
        labels = ", ".join(label.removeprefix("answers ") for label in report.failed_labels)
        report.print_line(
            f"{len(report.failed_labels)} FAILED: {labels if options.verbose else textwrap.shorten(labels, 550)}"
        )
        sys.exit(1)


if __name__ == "__main__":
    main()
