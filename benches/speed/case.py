"""A benchmark case (one model and precision on both engines), and the search for the peer's fastest setting."""

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from peer import LlamaCpp

from speed.engine import MetaInfer
from speed.results import Result

# A setting that reaches this fraction of the best speed in the first round is retried, to allow for noise.
RETRY_RATIO = 0.9


@dataclass
class Case:
    model: str
    ours: MetaInfer
    peer: LlamaCpp
    work: Path
    text: Path
    round_count: int

    @cached_property
    def gguf(self) -> Path:
        return self.peer.convert(self.ours.directory, self.work / self.model, self.ours.precision)

    @cached_property
    def engine_info(self) -> Any:
        """The kernels and the size of the weights."""
        return self.ours.bench(1, 1)

    def create_result(self, row: str) -> Result:
        return Result(row, self.model, self.ours.precision, self.engine_info["kernels"])

    def iterate_rounds(self, *rows: str) -> Iterator[int]:
        for index in range(self.round_count):
            label = f"{self.model}, {self.ours.precision}, {' and '.join(rows)}"
            print(f"{label}: round {index + 1} of {self.round_count}", file=sys.stderr)
            yield index


class SettingSearch:
    """Runs a peer in each of its settings, and then only in those that were fastest at one of `metrics`."""

    def __init__(self, speeds: Callable[[str], dict[str, float]], settings: Iterable[str], metrics: Iterable[str]):
        self.speeds, self.settings = speeds, list(settings)
        self.records = {metric: dict.fromkeys(self.settings, 0.0) for metric in metrics}
        self.margin = RETRY_RATIO

    def run(self) -> dict[str, float]:
        """Runs one round, and returns the best speed for each metric."""
        speeds = {setting: self.speeds(setting) for setting in self.settings}
        kept = set()
        for metric, record in self.records.items():
            record.update({setting: max(record[setting], speeds[setting][metric]) for setting in speeds})
            kept |= {setting for setting in speeds if record[setting] >= self.margin * max(record.values())}
        self.settings, self.margin = sorted(kept), 1
        return {metric: max(speed[metric] for speed in speeds.values()) for metric in self.records}

    def get_best_setting(self, metric: str) -> str:
        return max(self.records[metric], key=self.records[metric].__getitem__)
