"""Identifies the CPU, and measures the load from other processes."""

import os
import platform
import re
import time
from pathlib import Path

# A higher background load invalidates a measurement: threads that synchronize lose far more than that fraction.
MAX_BACKGROUND_CORES = 0.1


def get_processor_name() -> str:
    info = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"^(.+?)\s*: (.+)$", info.read_text(), re.MULTILINE)) if info.exists() else {}
    if "model name" not in fields or "cpu family" not in fields:
        return platform.processor() or platform.machine()
    # Virtual machines often give one name to several generations.
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"


def count_cores() -> int:
    """Counts physical cores on Linux, since both engines run one thread on each."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    siblings = (
        Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") for cpu in os.sched_getaffinity(0)
    )
    return len({file.read_text() if file.exists() else file for file in siblings})


class BackgroundLoad:
    """CPU time since construction, excluding this process and its reaped children. Linux only."""

    def __init__(self) -> None:
        self.start, self.used = time.monotonic(), self.read_cpu_seconds()

    @staticmethod
    def read_cpu_seconds() -> float:
        counters = Path("/proc/stat")
        if not counters.exists():
            return 0
        user, nice, system = map(int, counters.read_text().split()[1:4])
        return (user + nice + system) / os.sysconf("SC_CLK_TCK") - sum(os.times()[:4])

    def count_cores(self) -> float:
        return max(0, self.read_cpu_seconds() - self.used) / (time.monotonic() - self.start)
