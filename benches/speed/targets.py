"""Each timed row's target, and the evaluation of a result against it."""

import statistics
from dataclasses import dataclass
from enum import Enum

from models import NAMES
from peer import GGUF_TYPES

from speed.results import Result, Results

# A row that misses its target still passes at this fraction of the hardware limit.
NEAR_LIMIT = 0.85


@dataclass(frozen=True)
class Target:
    workload: str
    baseline: str
    ratio: float
    unit: str = "tokens/s"


TARGETS = {
    "prefill": Target("Prefill", "llama.cpp", 1.5),
    "transformers": Target("Prefill", "transformers", 1),
    "decode": Target("Decode", "llama.cpp", 1.5),
    "streams": Target("Decode, 8 streams after 32", "llama.cpp", 1.5),
    "deep": Target("Decode after 2,048", "llama.cpp", 1.5),
    "rewrite": Target("Rewriting a file", "no speculation", 2),
    "prose": Target("Fresh prose", "no speculation", 0.97),
    "turn": Target("Second turn", "the first turn", 10, "ms"),
    "restart": Target("Restart", "llama.cpp", 1, "ms"),
}


class Verdict(Enum):
    MET = "yes"
    NEAR_LIMIT = "near the limit"
    MISSED = "no"


@dataclass(frozen=True)
class Evaluation:
    result: Result
    target: Target
    # The speedup in each round.
    ratios: list[float]
    limit_fraction: float | None

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)

    @property
    def verdict(self) -> Verdict:
        if self.result.details.get("same_text") is False:
            return Verdict.MISSED
        if self.ratio >= self.target.ratio:
            return Verdict.MET
        return Verdict.NEAR_LIMIT if (self.limit_fraction or 0) >= NEAR_LIMIT else Verdict.MISSED


def find_results(results: Results, *rows: str) -> list[Result]:
    found = (results.find(row, model, precision) for row in rows for model in NAMES for precision in GGUF_TYPES)
    return [result for result in found if result]


def evaluate_results(results: Results) -> list[Evaluation]:
    found = []
    for result in find_results(results, *TARGETS):
        target = TARGETS[result.row]
        pairs = zip(result.ours, result.theirs, strict=True)
        ratios = [theirs / ours if target.unit == "ms" else ours / theirs for ours, theirs in pairs]
        limit = results.limits.get_max_token_rate(result.cost, result.precision) if result.cost else None
        found.append(Evaluation(result, target, ratios, statistics.median(result.ours) / limit if limit else None))
    return found
