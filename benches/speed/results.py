"""The raw measurements, and the file that keeps them between runs."""

import json
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from speed.limits import Cost, Limits

VERSION = 1


@dataclass
class Result:
    """One row for one model at one precision, with a sample per engine and round."""

    row: str
    model: str
    precision: str
    kernels: str = ""
    ours: list[float] = field(default_factory=list)
    theirs: list[float] = field(default_factory=list)
    cost: Cost | None = None
    # Background load during the measurement, in cores.
    other_work: float = 0
    # Additional columns of the row's table.
    details: dict[str, Any] = field(default_factory=dict)

    def add(self, ours: float, theirs: float) -> None:
        self.ours.append(ours)
        self.theirs.append(theirs)

    @property
    def key(self) -> tuple[str, str, str]:
        return self.row, self.model, self.precision


@dataclass
class Results:
    """Everything measured on one machine. The limits are the maxima over all runs."""

    processor: str
    threads: int
    limits: Limits = field(default_factory=Limits)
    rows: list[Result] = field(default_factory=list)

    @staticmethod
    def read(file: Path) -> "Results":
        try:
            saved = json.loads(file.read_text())
            if saved["version"] != VERSION:
                sys.exit(f"{file} has version {saved['version']}, and only version {VERSION} can be read")
            rows = [Result(**row | {"cost": row["cost"] and Cost(**row["cost"])}) for row in saved["rows"]]
            return Results(saved["processor"], saved["threads"], Limits(**saved["limits"]), rows)
        except (OSError, ValueError, KeyError, TypeError) as error:
            sys.exit(f"cannot read results from {file}: {type(error).__name__}: {error}")

    def write(self, file: Path) -> None:
        partial = file.with_name(f"{file.name}.partial")
        partial.write_text(json.dumps({"version": VERSION} | asdict(self), indent=1) + "\n")
        partial.replace(file)

    def upsert(self, result: Result) -> None:
        self.rows = [row for row in self.rows if row.key != result.key] + [result]

    def find(self, row: str, model: str, precision: str) -> Result | None:
        return next((result for result in self.rows if result.key == (row, model, precision)), None)
