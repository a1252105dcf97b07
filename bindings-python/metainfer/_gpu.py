"""GPU detection and tiers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ._channel import call
from ._jobs import awaitable, blocking, job
from .results import Gpus, Tier

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from .options import GpuReportOptions


def choose_tier(memory_mib: int) -> Tier:
    """The tier of a GPU with this much memory."""
    return call("gpu.choose_tier", Tier, memory_mib=memory_mib)


@blocking
def detect_gpus(*, memory_mib: int | Sequence[int] | None = None) -> Gpus:
    """This machine's GPUs and their tier, or those of hypothetical GPUs of `memory_mib`."""
    return job("gpu.detect", Gpus, memory_mib=memory_mib)


adetect_gpus = awaitable(detect_gpus)


@blocking
def gpu_report(**options: Unpack[GpuReportOptions]) -> dict[str, Any]:
    """The document of tune-inference.json. With `write`, the three files are written to that directory."""
    return job("gpu.report", dict[str, Any], **options)


agpu_report = awaitable(gpu_report)
