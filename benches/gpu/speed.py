"""Times one server at a time through HTTP."""

import statistics
import time

from .context import Case, Context
from .server import Server, start_case_server
from .shapes import (
    BYTES_PER_WEIGHT,
    DECODE_TOKEN_COUNT,
    LONG_PROMPT_LENGTH,
    PROMPT_LENGTH,
    STREAM_COUNT,
    STREAM_PROMPT_LENGTH,
    get_shape,
)

# Qwen2.5's own settings, without its top_k, which would make top-p cheap.
SAMPLING = {"temperature": 0.7, "top_p": 0.8, "top_k": 0, "repetition_penalty": 1.05}
RESTARTED_CASES = [Case("7b", "bf16"), Case("7b", "int4")]
PACKED_CACHE_TIMEOUT_SECONDS = 30
FORMATS = {
    "first_start": "first start {:.1f} s",
    "second_start": "second start {:.1f} s",
    "decode": "decode {:,.1f}",
    "decode_streams": "32 streams {:,.0f}",
    "decode_top_p": "top-p {:,.1f}",
    "prefill": "prefill 2k {:,.0f}",
    "prefill_long": "prefill 16k {:,.0f}",
}


def measure_start(server: Server) -> float:
    server.time_completion(16, 1)
    return time.perf_counter() - server.start_time


def measure_prefill(server: Server, prompt_length: int) -> list[float]:
    server.time_completion(prompt_length, 1)
    return [prompt_length / server.time_completion(prompt_length, 1) for _ in range(server.context.repeat_count)]


def measure_decode(server: Server, prompt_length: int, stream_count: int = 1, **fields: object) -> list[float]:
    """Subtracts a short generation from a long one, which cancels the prefill and the HTTP overhead."""

    def time_generation(token_count: int) -> float:
        return server.time_completion(prompt_length, token_count, stream_count, **fields)

    # Long enough for every stream to be decoding before the first ends, even if the prefill takes several steps.
    short_count = 8
    repeats = range(server.context.repeat_count)
    time_generation(short_count)
    baseline = statistics.median(time_generation(short_count) for _ in repeats)
    durations = [time_generation(short_count + DECODE_TOKEN_COUNT) - baseline for _ in repeats]
    return [stream_count * DECODE_TOKEN_COUNT / seconds for seconds in durations]


def wait_for_packed_cache(context: Context) -> None:
    """The server writes it in the background, which would disturb timing, and abandons it soon after SIGTERM."""
    deadline = time.monotonic() + context.limit_timeout(PACKED_CACHE_TIMEOUT_SECONDS)
    directory = context.work_directory / "cache/metainfer/packed"
    while any(directory.glob("*.metainfer-partial")) and time.monotonic() < deadline:
        time.sleep(0.05)


def record_samples(context: Context, label: str, name: str, samples: list[float]) -> None:
    context.report.record_figure(label, name, statistics.median(samples))
    context.report.record_figure(label, f"{name}_samples", samples)


def measure_decode_rows(server: Server, case: Case, label: str) -> None:
    context = server.context
    record_samples(context, label, "decode", measure_decode(server, PROMPT_LENGTH))
    record_samples(context, label, "decode_streams", measure_decode(server, STREAM_PROMPT_LENGTH, STREAM_COUNT))
    # The cost of sampling does not depend on the precision.
    if case == Case("7b", "bf16"):
        record_samples(context, label, "decode_top_p", measure_decode(server, PROMPT_LENGTH, 1, **SAMPLING))


def print_figures(context: Context, label: str) -> None:
    figures = context.report.figures.get(label, {})
    if parts := [text.format(figures[name]) for name, text in FORMATS.items() if name in figures]:
        context.report.print_line(f"{label}: {', '.join(parts)}")


def measure_case(context: Context, case: Case) -> None:
    report, label = context.report, str(case)
    with report.catch_failure(f"speed {label}"):
        weight_count = get_shape(case.shape_name, context.is_tiny).count_step_weights()
        report.record_figure(label, "step_bytes", weight_count * BYTES_PER_WEIGHT[case.precision])
        with start_case_server(context, case, f"speed {label}", {}) as server:
            report.record_figure(label, "first_start", measure_start(server))
            wait_for_packed_cache(context)
            measure_decode_rows(server, case, label)
            record_samples(context, label, "prefill", measure_prefill(server, PROMPT_LENGTH))
            if case == Case("7b", "bf16"):
                record_samples(context, label, "prefill_long", measure_prefill(server, LONG_PROMPT_LENGTH))
    if case in RESTARTED_CASES and "first_start" in report.figures.get(label, {}):
        restart_label = f"second start {label}"
        with report.catch_failure(restart_label), start_case_server(context, case, restart_label, {}) as server:
            report.record_figure(label, "second_start", measure_start(server))
    print_figures(context, label)


def measure_variant(context: Context, case: Case, name: str, value: str) -> None:
    label = f"{case} {name}={value}"
    with context.report.catch_failure(label), start_case_server(context, case, label, {name: value}) as server:
        measure_decode_rows(server, case, label)
    print_figures(context, label)
