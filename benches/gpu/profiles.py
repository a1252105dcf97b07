"""Collects and prints the time per kernel, which the engine writes to METAINFER_GPU_PROFILE when it is dropped."""

from typing import NamedTuple

from .context import Case, Context
from .report import OUTPUT_CHARACTER_LIMIT, Report
from .server import start_case_server
from .shapes import PROMPT_LENGTH, STREAM_COUNT, STREAM_PROMPT_LENGTH

STEP_SIZES = (1, STREAM_COUNT, PROMPT_LENGTH)
# For the lines that follow the profiles.
RESERVED_CHARACTER_COUNT = 800


class KernelTime(NamedTuple):
    step_size: int
    label: str
    step_count: int
    launch_count: int
    total_microseconds: float


def parse_profile(text: str) -> list[KernelTime]:
    rows = (line.split("\t") for line in text.splitlines() if line)
    return [KernelTime(int(row[0]), row[1], int(row[2]), int(row[3]), float(row[4])) for row in rows]


def collect_profile(context: Context, case: Case) -> list[KernelTime]:
    path = context.work_directory / f"{case.shape_name}-{case.precision}.tsv"
    environment = {"METAINFER_GPU_PROFILE": str(path)}
    with start_case_server(context, case, f"profile {case}", environment, f"--prefill-chunk {PROMPT_LENGTH}") as server:
        # Several steps of each size dilute the first one, which loads kernels.
        for token_count in (1, 1, 1, 1, 1, 64):
            server.time_completion(PROMPT_LENGTH, token_count)
        server.time_completion(STREAM_PROMPT_LENGTH, 48, STREAM_COUNT)
    if not path.exists():
        if context.device == "cpu":
            return []
        raise RuntimeError("the server exited without writing METAINFER_GPU_PROFILE")
    text = path.read_text()
    context.report.append_text("profiles.tsv", "".join(f"{case}\t{line}\n" for line in text.splitlines()))
    kernels = parse_profile(text)
    context.report.record_figure("profiles", str(case), [kernel._asdict() for kernel in kernels])
    return kernels


def format_step(title: str, kernels: list[KernelTime], character_limit: float) -> str:
    """Lists the slowest kernels first, and sums those that exceed `character_limit`."""
    total = sum(kernel.total_microseconds for kernel in kernels)
    if not total:
        return f"- {title}: no such step"
    line = f"- {title}, {total / max(kernel.step_count for kernel in kernels) / 1000:.2f} ms:"
    remaining = total
    for kernel in sorted(kernels, key=lambda kernel: -kernel.total_microseconds):
        microseconds = kernel.total_microseconds / max(kernel.launch_count, 1)
        entry = f" {kernel.label} {microseconds:.{int(microseconds < 100)}f} {kernel.total_microseconds / total:.0%},"
        if len(line) + len(entry) + len(" others 100%") > character_limit:
            return f"{line} others {remaining / total:.0%}"
        line += entry
        remaining -= kernel.total_microseconds
    return line.rstrip(",")


def print_profiles(report: Report, profiles: dict[Case, list[KernelTime]]) -> None:
    steps = [(case, step_size) for case, kernels in profiles.items() if kernels for step_size in STEP_SIZES]
    if steps:
        report.print_line("\nTime per step without graphs, then each kernel's microseconds per launch and share:\n")
    for index, (case, step_size) in enumerate(steps):
        available_count = OUTPUT_CHARACTER_LIMIT - RESERVED_CHARACTER_COUNT - report.character_count
        limit = float("inf") if report.is_verbose else available_count / (len(steps) - index) - 1
        kernels = [kernel for kernel in profiles[case] if kernel.step_size == step_size]
        report.print_line(format_step(f"{case}, {step_size} row{'s' * (step_size > 1)}", kernels, limit))
