"""The settings and temporary files that all sections share."""

import dataclasses
import shutil
import time
from pathlib import Path

from .checkpoints import write_checkpoint
from .report import Report
from .shapes import get_shape


@dataclasses.dataclass(frozen=True)
class Case:
    shape_name: str
    precision: str

    def __str__(self) -> str:
        return f"{self.shape_name}:{self.precision}"


@dataclasses.dataclass(frozen=True)
class Context:
    program: Path
    device: str
    torch_device: str
    is_tiny: bool
    repeat_count: int
    work_directory: Path
    # In the clock of time.monotonic.
    deadline: float
    report: Report

    def limit_timeout(self, seconds: float) -> float:
        """`seconds`, or the time until the deadline if that is less. Raises TimeoutError after the deadline."""
        remaining_seconds = self.deadline - time.monotonic()
        if remaining_seconds <= 0:
            raise TimeoutError("not run, because --timeout has expired")
        return min(seconds, remaining_seconds)

    def ensure_checkpoint(self, shape_name: str) -> Path:
        directory = self.work_directory / shape_name
        if not (directory / "model.safetensors.index.json").exists():
            self.limit_timeout(0)
            start = time.perf_counter()
            write_checkpoint(get_shape(shape_name, self.is_tiny), directory, self.torch_device)
            self.report.record_figure("seconds", f"write {shape_name}", time.perf_counter() - start)
        return directory

    def remove_checkpoint(self, shape_name: str) -> None:
        shutil.rmtree(self.work_directory / shape_name, ignore_errors=True)
