"""Measures the host's time per decode step through the whole server, on the CUDA simulator with kernels as no-ops.

The model has Qwen2.5-7B's layer count and vocabulary. Its widths are small, which a graph launch does not depend on.
Speculation is off, since a no-op step returns the same token every time.
"""

import argparse
import contextlib
import json
import math
import os
import random
import statistics
import struct
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from launcher import OPENER, RELEASE_PROGRAM, ROOT, create_request, launch_server

FIXTURE = ROOT / "tests/fixtures/models/qwen2"
LAYER_COUNT = 28
VOCABULARY_SIZE = 152_064
WIDTH = 128
PROMPT_LENGTH = 1750
# The difference between a long and a short completion excludes the prompt and the request's fixed costs.
SHORT_LENGTH, LONG_LENGTH = 10, 510
TARGET_MICROSECONDS = {1: 150, 32: 500}
SAMPLINGS: dict[str, dict[str, float]] = {
    "greedy": {"temperature": 0},
    "top-p, penalty": {"temperature": 0.7, "top_p": 0.8, "repetition_penalty": 1.05},
}


def write_checkpoint(directory: Path) -> None:
    """The weights are zeros, in a sparse file."""
    config = json.loads((FIXTURE / "config.json").read_text()) | {
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "num_hidden_layers": LAYER_COUNT,
        "layer_types": ["full_attention"] * LAYER_COUNT,
        "vocab_size": VOCABULARY_SIZE,
        "max_position_embeddings": 32_768,
        "tie_word_embeddings": True,
    }
    (directory / "config.json").write_text(json.dumps(config))

    tokenizer = json.loads((FIXTURE / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    vocabulary |= {f"t{index}": index for index in range(len(vocabulary), VOCABULARY_SIZE)}
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))

    matrices = [f"self_attn.{name}_proj.weight" for name in "qkvo"]
    matrices += [f"mlp.{name}_proj.weight" for name in ("gate", "up", "down")]
    vectors = [f"self_attn.{name}_proj.bias" for name in "qkv"]
    vectors += ["input_layernorm.weight", "post_attention_layernorm.weight"]
    shapes = {"model.embed_tokens.weight": [VOCABULARY_SIZE, WIDTH], "model.norm.weight": [WIDTH]}
    for layer in range(LAYER_COUNT):
        shapes |= {f"model.layers.{layer}.{name}": [WIDTH, WIDTH] for name in matrices}
        shapes |= {f"model.layers.{layer}.{name}": [WIDTH] for name in vectors}
    entries, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    with (directory / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(8 + len(header) + end)


def start_server(program: Path, model: Path, execution_file: Path) -> contextlib.AbstractContextManager[str]:
    """Yields the server's URL. Kernels run until `execution_file` is removed."""
    flags = ["--device", "cuda", "--precision", "bf16", "--speculate", "0", "--max-seq", "4096"]
    flags += ["--max-batch", str(max(TARGET_MICROSECONDS)), "--packed-cache", str(ROOT / "target/tmp/host-time")]
    environment = os.environ | {"CUDA_SIMULATOR_EXECUTE_WHILE": str(execution_file)}
    return launch_server(ROOT / "scripts/simulate-cuda", program, "serve", model, *flags, env=environment)


def time_completion(url: str, prompts: list[list[int]], length: int, fields: dict[str, Any]) -> float:
    """Returns the seconds that it takes to generate `length` tokens after each prompt."""
    body = {"prompt": prompts, "max_tokens": length, "ignore_eos": True} | fields
    request = create_request(f"{url}/v1/completions", body)
    start = time.perf_counter()
    with OPENER.open(request) as response:
        text = response.read()
    seconds = time.perf_counter() - start
    # Only ids within the vocabulary have text.
    choices = json.loads(text)["choices"]
    if len(choices) != len(prompts) or any(len(choice["text"]) < length for choice in choices):
        sys.exit(f"expected {len(prompts)} completions of {length} valid tokens: {text[:500]!r}")
    return seconds


def measure_step(url: str, prompts: list[list[int]], fields: dict[str, Any]) -> float:
    """Returns the microseconds per decode step."""
    short, long = (time_completion(url, prompts, length, fields) for length in (SHORT_LENGTH, LONG_LENGTH))
    return (long - short) / (LONG_LENGTH - SHORT_LENGTH) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=RELEASE_PROGRAM)
    parser.add_argument("--repeats", type=int, default=9)
    arguments = parser.parse_args()
    # Nearly every token is distinct, which is the worst case for a repetition penalty.
    generator, max_batch = random.Random(1), max(TARGET_MICROSECONDS)
    prompts = [generator.choices(range(VOCABULARY_SIZE), k=PROMPT_LENGTH) for _ in range(max_batch)]
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryDirectory() as model:
        write_checkpoint(Path(model))
        execution_file = Path(directory, "execute")
        execution_file.touch()
        with start_server(arguments.program, Path(model), execution_file) as url:
            # A no-op step reads back the tokens of the last executed one, so every row needs a valid token.
            time_completion(url, [prompt[:1] for prompt in prompts], 1, SAMPLINGS["greedy"])
            execution_file.unlink()
            print(f"Microseconds per step; load average {os.getloadavg()[0]:.1f}")
            print(f"{'batch':>5}  {'sampling':<16}{'median':>8}{'min':>8}{'max':>8}{'target':>8}")
            for batch_size, target in TARGET_MICROSECONDS.items():
                for name, fields in SAMPLINGS.items():
                    time_completion(url, prompts[:batch_size], LONG_LENGTH, fields)
                    times = [measure_step(url, prompts[:batch_size], fields) for _ in range(arguments.repeats)]
                    cells = (statistics.median(times), min(times), max(times), target)
                    print(f"{batch_size:>5}  {name:<16}" + "".join(f"{cell:>8.0f}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
