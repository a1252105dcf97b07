"""Compares the device's log-probabilities with the CPU's reference kernels and with transformers."""

import contextlib
import dataclasses
import json
import os
import random
import shutil
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import transformers
from serving import (
    TINY_MODELS,
    TOLERANCE,
    Reference,
    compute_errors,
    create_server_reference,
    create_transformers_reference,
)

from .context import Context
from .server import Server, start_server

# Tensor cores round activations to 16 bits, and the CPU's reference kernels do not.
MEAN_TOLERANCE = 0.05
TRANSFORMERS_MODELS = ["qwen2", "qwen3_5_moe_text"]
# These have tokenizers of their own, which int4 needs for its calibration text.
QUANTIZED_MODELS = ["qwen2", "qwen3_5_text", "qwen3_moe"]
WIDE_MODEL = "7b-2-layers"
WIDE_PROMPT_LENGTH = 3000
WIDE_DECODE_TOKEN_COUNT = 32


@dataclasses.dataclass(frozen=True)
class Comparison:
    model_name: str
    precision: str
    # Without one, a CPU server is the reference.
    reference: Reference | None = None

    def __str__(self) -> str:
        return f"{self.model_name}:{self.precision}{':transformers' if self.reference else ''}"


def list_models() -> list[str]:
    """The fixtures that the command can load, which excludes those whose recipes only the tests have."""
    test_recipes = {path.stem for path in TINY_MODELS.parent.glob("recipes/*.toml")}
    return sorted({path.parent.name for path in TINY_MODELS.glob("*/config.json")} - test_recipes)


def prepare_fixture(context: Context, model_name: str) -> Path:
    """Copies a fixture, and adds the tokenizer that a server requires if it has none."""
    directory = context.work_directory / "fixtures" / model_name
    shutil.copytree(TINY_MODELS / model_name, directory)
    if not (directory / "tokenizer.json").exists():
        vocabulary_size = json.loads((directory / "config.json").read_text())["vocab_size"]
        vocabulary = {f"w{index}": index for index in range(vocabulary_size)}
        model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"}
        tokenizer = {"version": "1.0", "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}
        (directory / "tokenizer.json").write_text(json.dumps(tokenizer))
    return directory


def create_environment(context: Context) -> dict[str, str]:
    # Tilings that are timed on a busy GPU must not reach the cache of the speed section.
    return {"METAINFER_PACKED_CACHE": str(context.work_directory / "accuracy-cache/metainfer/packed")}


def check_greedy_selection(server: Server) -> None:
    """Without `logprobs` the device selects the token, which no comparison of log-probabilities covers."""
    prompt = random.choices(range(min(server.vocabulary_size, 256)), k=17)
    actual, expected = (
        server.post_completion(prompt=prompt, max_tokens=10, logprobs=count)[0]["choices"][0]["text"]
        for count in (None, 1)
    )
    if actual != expected:
        raise RuntimeError(f"greedy text is {actual!r} without logprobs and {expected!r} with them")


def compare_fixture(context: Context, comparison: Comparison, directory: Path) -> None:
    label = f"answers {comparison}"
    flags = f"--precision {comparison.precision} --max-seq 320 --max-batch 8 --threads 1 --ignore-pins --device"
    # A search would compile every candidate tiling for each of dozens of models.
    environment = create_environment(context) | {
        "METAINFER_GPU_TILING": os.environ.get("METAINFER_GPU_TILING", "default")
    }
    with context.report.catch_failure(label), contextlib.ExitStack() as stack:
        reference = comparison.reference
        if reference is None:
            cpu = start_server(context, f"{label} reference", directory, f"{flags} cpu --kernels reference", {})
            reference = create_server_reference(stack.enter_context(cpu).url)
        # Inside the reference's scope, so that a failure carries only the log of the server under test.
        stack.enter_context(context.report.catch_failure(label))
        server = stack.enter_context(start_server(context, label, directory, f"{flags} {context.device}", environment))
        token_errors = compute_errors(server.url, reference, min(server.vocabulary_size, 256))
        check_greedy_selection(server)
        if comparison.precision == "f32":
            record_error(context, str(comparison), "maximum", max(token_errors), TOLERANCE)
        else:
            record_error(context, str(comparison), "mean", statistics.mean(token_errors), MEAN_TOLERANCE)


def record_error(context: Context, name: str, statistic: str, error: float, tolerance: float) -> None:
    context.report.record_figure("answers", name, error)
    if not error <= tolerance:
        context.report.record_failure(f"answers {name}", f"{statistic} error {error:.4f} exceeds {tolerance}")


def compare_wide_model(context: Context) -> None:
    """The fixtures are too narrow and their prompts too short for the tilings and splits of a real model."""
    directory, name = context.ensure_checkpoint(WIDE_MODEL), f"{WIDE_MODEL}:bf16"
    flags = f"--device {context.device} --precision bf16 --max-seq 4096 --max-batch 1"
    with start_server(context, f"answers {name}", directory, flags, create_environment(context)) as server:
        response, _ = server.post_completion(
            prompt=random.choices(range(server.vocabulary_size), k=WIDE_PROMPT_LENGTH),
            max_tokens=WIDE_DECODE_TOKEN_COUNT,
            echo=True,
            logprobs=1,
            return_tokens_as_token_ids=True,
        )
    scores = response["choices"][0]["logprobs"]
    tokens = torch.tensor([int(token.partition(":")[2]) for token in scores["tokens"]], device=context.torch_device)
    # The reference computes in f32, so that the error is the server's alone.
    model = transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.bfloat16)
    with torch.no_grad():
        logits = model.to(context.torch_device).float()(tokens[None, :-1], use_cache=False).logits[0]
        expected = logits.log_softmax(-1).gather(1, tokens[1:, None])[:, 0].cpu()
    token_errors = (torch.tensor(scores["token_logprobs"][1:]) - expected).abs()
    prefill_error = float(token_errors[:WIDE_PROMPT_LENGTH].mean())
    decode_error = float(token_errors[WIDE_PROMPT_LENGTH:].mean())
    context.report.print_line(
        f"answers: {name} against transformers, {WIDE_PROMPT_LENGTH}-token prompt: mean error {prefill_error:.4f} in"
        f" prefill and {decode_error:.4f} in decode (limit {MEAN_TOLERANCE}), maximum {float(token_errors.max()):.3f}"
    )
    record_error(context, f"{name} prefill", "mean", prefill_error, MEAN_TOLERANCE)
    record_error(context, f"{name} decode", "mean", decode_error, MEAN_TOLERANCE)


def print_summary(context: Context, comparisons: list[Comparison]) -> None:
    report = context.report
    figures = report.figures.get("answers", {})
    passed = [item for item in comparisons if str(item) in figures and f"answers {item}" not in report.failed_labels]
    parts = [f"answers: {len(passed)} of {len(comparisons)} comparisons of tiny models passed"]
    for precision in dict.fromkeys(item.precision for item in passed):
        worst = max((item for item in passed if item.precision == precision), key=lambda item: figures[str(item)])
        parts.append(f"{precision} {figures[str(worst)]:.2g} ({worst.model_name})")
    report.print_line(f"{parts[0]}. Largest passing errors: {', '.join(parts[1:]) or 'none'}")


def check_accuracy(context: Context, model_names: list[str], timeout_seconds: float) -> None:
    """Starts no comparison after `timeout_seconds`, so that slow compilation leaves time for the other sections."""
    deadline = time.monotonic() + timeout_seconds
    # Qwen models come first, so that the timeout cuts the less used architectures.
    fixture_names = sorted(set(model_names) - {WIDE_MODEL}, key=lambda name: (not name.startswith("qwen"), name))
    directories = {name: prepare_fixture(context, name) for name in fixture_names}
    comparisons = [
        Comparison(name, precision)
        for name in fixture_names
        for precision in ["f32", "bf16"] + (["f16", "int8", "int4"] if name in QUANTIZED_MODELS else [])
    ]

    def run_comparison(comparison: Comparison) -> None:
        if time.monotonic() > deadline:
            context.report.record_failure(f"answers {comparison}", "not run, because --answers-timeout has expired")
        else:
            compare_fixture(context, comparison, directories[comparison.model_name])

    pool = ThreadPoolExecutor(max(1, min(len(os.sched_getaffinity(0)), 16) - 2))
    try:
        futures = [pool.submit(run_comparison, comparison) for comparison in comparisons]
        # Loading in transformers changes global state in torch, so only this thread does it.
        if WIDE_MODEL in model_names:
            with context.report.catch_failure(f"answers {WIDE_MODEL}:bf16"):
                compare_wide_model(context)
            context.remove_checkpoint(WIDE_MODEL)
        for name in sorted(set(TRANSFORMERS_MODELS) & set(fixture_names)):
            with context.report.catch_failure(f"answers {name}:f32:transformers"):
                comparisons.append(Comparison(name, "f32", create_transformers_reference(directories[name])))
                compare_fixture(context, comparisons[-1], directories[name])
        for future in futures:
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)
    print_summary(context, comparisons)
