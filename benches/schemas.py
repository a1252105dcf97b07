"""Measures the cost of constrained decoding with a JSON schema: time to first token, and time per output token.

    python3 benches/schemas.py --binary target/release/metainfer

Each completion is generated under its schema, and then the same number of tokens without one, in alternating rounds.
"""

import argparse
import json
import statistics
import time
from pathlib import Path
from typing import Any

from launcher import OPENER, create_request, launch_server

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "job": {"enum": ["cook", "pilot", "teacher"]},
        "hobbies": {"type": "array", "items": {"type": "string", "maxLength": 30}, "minItems": 2, "maxItems": 4},
    },
    "required": ["name", "age", "job", "hobbies"],
    "additionalProperties": False,
}
PROMPT = "Invent a person. Answer in JSON with name, age, job and hobbies."
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON}}}


def time_chat(url: str, fields: dict[str, Any]) -> tuple[float, float, int, str]:
    """Milliseconds to the first token and for each later one, the count of tokens, and the text."""
    # Log probabilities make every token an event.
    body = {"messages": [{"role": "user", "content": PROMPT}], "stream": True, "logprobs": True, **fields}
    request = create_request(f"{url}/v1/chat/completions", body)
    times, text, start = [], "", time.perf_counter()
    with OPENER.open(request) as response:
        for line in response:
            if line.startswith(b"data: {") and (choice := json.loads(line[6:])["choices"][0])["logprobs"]:
                times.append(1000 * (time.perf_counter() - start))
                text += choice["delta"].get("content", "")
    return times[0], (times[-1] - times[0]) / (len(times) - 1), len(times), text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--binary", type=Path, default=Path("target/release/metainfer"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    with launch_server(options.binary, "serve", options.model, "--precision", "int8") as url:
        time_chat(url, {"max_tokens": 2})
        print(f"first token of the first schema: {time_chat(url, {'max_tokens': 2, **FORMAT})[0]:.0f} ms")
        constrained, unconstrained = [], []
        for seed in range(options.rounds):
            sampling = {"seed": seed, "temperature": 0.7}
            constrained.append(time_chat(url, {**sampling, **FORMAT, "max_tokens": 300}))
            unconstrained.append(time_chat(url, {**sampling, "max_tokens": constrained[-1][2], "ignore_eos": True}))
            print(json.dumps(json.loads(constrained[-1][3])))
        for name, runs in [("with the schema", constrained), ("without", unconstrained)]:
            first, later = statistics.median(run[0] for run in runs), statistics.median(run[1] for run in runs)
            print(f"{name}: first token {first:.1f} ms, each later one {later:.2f} ms")


if __name__ == "__main__":
    main()
