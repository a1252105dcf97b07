"""Compares a server's log-probabilities with a reference's."""

import json
import random
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers

ROOT = Path(__file__).resolve().parent.parent
TINY_MODELS = ROOT / "tests/fixtures/models"
# The maximum log-probability error of a tiny model at f32.
TOLERANCE = 0.0005

# The log-probability of each token after the first, given those before it.
Reference = Callable[[list[int]], list[float]]


def complete(url: str, prompt: list[int], **fields: Any) -> Any:
    settings = {"temperature": 0, "logprobs": 1, "ignore_eos": True, "return_tokens_as_token_ids": True}
    body = json.dumps({"prompt": prompt} | settings | fields).encode()
    request = urllib.request.Request(f"{url}/v1/completions", body, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request) as response:
        return json.load(response)["choices"][0]["logprobs"]


def create_transformers_reference(directory: Path) -> Reference:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        directory, dtype=torch.float32, attn_implementation="eager"
    )

    def score(tokens: list[int]) -> list[float]:
        with torch.no_grad():
            rows = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
        return [float(row[token]) for row, token in zip(rows, tokens[1:], strict=False)]

    return score


def create_server_reference(url: str) -> Reference:
    return lambda tokens: complete(url, tokens, echo=True, max_tokens=0)["token_logprobs"][1:]


def compute_errors(url: str, reference: Reference, vocabulary_size: int = 256) -> list[float]:
    """The absolute log-probability error of each token of concurrent random prompts and their greedy completions."""
    prompts = [random.choices(range(vocabulary_size), k=length) for length in (1, 7, 17, 90, 300)]
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda prompt: complete(url, prompt, echo=True, max_tokens=10), prompts))
    errors = []
    for result in results:
        expected = reference([int(name.partition(":")[2]) for name in result["tokens"]])
        errors += [abs(actual - target) for actual, target in zip(result["token_logprobs"][1:], expected, strict=True)]
    return errors
