"""The peers' process. It compiles at once, writes a line, and starts timing when it reads a line.

It then writes a JSON line for each figure or error."""

import argparse
import functools
import json
import os
import statistics
import sys
import time
import traceback
from collections.abc import Callable

import torch

from .shapes import DECODE_TOKEN_COUNT, PROMPT_LENGTH, STREAM_COUNT, STREAM_PROMPT_LENGTH, get_shape
from .torch_decoder import TorchDecoder

Measurement = Callable[[], float]


def measure_seconds(work: Callable[[], object], device: str, call_count: int) -> float:
    """The median time of one call, after a round that warms up. Calls are queued, which hides launch latency."""
    durations = []
    for _ in range(6):
        start = time.perf_counter()
        for _ in range(call_count):
            work()
        if device != "cpu":
            torch.cuda.synchronize()
        durations.append((time.perf_counter() - start) / call_count)
    return statistics.median(durations[1:])


def prepare_bandwidth(device: str, is_tiny: bool) -> Measurement:
    """Takes the fastest of three kernels, since a slow one would overstate every share of bandwidth."""
    matrix = torch.randn(256 if is_tiny else 1 << 17, 8192, device=device, dtype=torch.bfloat16)
    words = matrix.view(torch.float32)
    readers = [words.sum, lambda: words.sum(1), lambda: torch.nn.functional.linear(matrix[:1], matrix)]
    return lambda: float(matrix.nbytes / min(measure_seconds(reader, device, 20) for reader in readers))


def prepare_transformers_prefill(device: str, is_tiny: bool) -> Measurement:
    model = get_shape("hybrid", is_tiny).create_model(device)
    tokens = torch.randint(model.config.vocab_size, (1, PROMPT_LENGTH), device=device)
    run_prefill = functools.partial(model, tokens, logits_to_keep=1)
    run_prefill()
    return lambda: PROMPT_LENGTH / measure_seconds(run_prefill, device, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parser.add_argument("shape_names", nargs="*")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    device = options.device
    # Libraries may print, and the parent parses this pipe.
    output = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    torch.set_grad_enabled(False)
    if device.startswith("cuda:"):
        torch.cuda.set_device(device)
    get_decoder = functools.cache(lambda: TorchDecoder(get_shape("7b", options.tiny), device))

    def prepare_decoder(batch_size: int, token_count: int, context_length: int) -> Measurement:
        run_step = get_decoder().prepare_step(batch_size, token_count, context_length)
        return lambda: batch_size * token_count / measure_seconds(run_step, device, 20 if token_count == 1 else 2)

    preparations: dict[str, Callable[[], Measurement]] = {"bandwidth": lambda: prepare_bandwidth(device, options.tiny)}
    if "hybrid" in options.shape_names:
        preparations["hybrid_prefill"] = lambda: prepare_transformers_prefill(device, options.tiny)
    if "7b" in options.shape_names:
        # The contexts are the means of those that the server decodes at.
        preparations |= {
            "decode": lambda: prepare_decoder(1, 1, PROMPT_LENGTH + DECODE_TOKEN_COUNT // 2),
            "prefill": lambda: prepare_decoder(1, PROMPT_LENGTH, PROMPT_LENGTH),
            "decode_streams": lambda: prepare_decoder(STREAM_COUNT, 1, STREAM_PROMPT_LENGTH + DECODE_TOKEN_COUNT // 2),
        }

    def report_error(name: str, error: Exception) -> None:
        traceback.print_exc()
        print(json.dumps({"name": name, "error": f"{type(error).__name__}: {error}"}), file=output)

    measurements = {}
    for name, prepare in preparations.items():
        try:
            measurements[name] = prepare()
        except Exception as error:
            report_error(name, error)
    print(json.dumps({"ready": True}), file=output)
    if not sys.stdin.readline():
        return
    for name, measure in measurements.items():
        try:
            print(json.dumps({"name": name, "value": measure()}), file=output)
        except Exception as error:
            report_error(name, error)
    print(json.dumps({"done": True}), file=output)


if __name__ == "__main__":
    main()
