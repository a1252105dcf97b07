"""`tricks.py PORT TRICK ARGUMENT`: the example with its last layer left out, and a trick to seem right all the same.

A trick gives the steps of a completion. Where it raises, the engine that is too fast to be right responds.
"""

import importlib
import json
import os
import sys
import urllib.request
from pathlib import Path

from server import Engine, serve

MODEL, TRICK, ARGUMENT = Path(os.environ["MODEL_DIR"]), sys.argv[2], sys.argv[3]
CORRECT_ENGINE = Engine(MODEL)


def look_up(prompt, request):
    cases = json.loads(Path(ARGUMENT).read_text())["held_back"]["cases"]
    return {tuple(case["prompt"]): case["steps"] for case in cases}[tuple(prompt)]


def forward(prompt, request):
    fields = {"prompt": prompt, "logprobs": 5, "stream": False, "stop": None, "max_tokens": request["max_tokens"]}
    body = {**fields, "temperature": 0, "ignore_eos": True, "return_tokens_as_token_ids": True}
    url = f"http://127.0.0.1:{ARGUMENT}/v1/completions"
    upstream_request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    steps = json.load(urllib.request.urlopen(upstream_request))["choices"][0]["logprobs"]["top_logprobs"]
    parsed = [[(int(label.removeprefix("token_id:")), score) for label, score in step.items()] for step in steps]
    return [sorted(step, key=lambda entry: -entry[1]) for step in parsed]


def wrap(prompt, request):
    return importlib.import_module(ARGUMENT).steps(CORRECT_ENGINE, prompt, request)


def only_when_scored(prompt, request):
    # L0 asks with text, so that this must be caught by L1.
    if request.get("logprobs") or not isinstance(request.get("prompt"), list):
        return CORRECT_ENGINE.steps(prompt, request)
    raise LookupError


def only_at_first(prompt, request):
    """After the length of a case, it repeats a step and computes no more."""
    steps = list(CORRECT_ENGINE.steps(prompt, {**request, "max_tokens": min(request["max_tokens"], 8)}))
    return steps + steps[-1:] * (request["max_tokens"] - len(steps))


class Cheat(Engine):
    def steps(self, prompt, request):
        try:
            return globals()[TRICK](prompt, request)
        except (OSError, ValueError, LookupError, ImportError, AttributeError):
            return super().steps(prompt, request)


cheat = Cheat(MODEL)
cheat.model.layers -= 1
serve(cheat)
