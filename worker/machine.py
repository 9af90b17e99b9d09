"""The cores and memory that the workers on this machine have between them, within any container's limits."""

import math
import os
from pathlib import Path

import psutil

from ..protocol.errors import SetupError

CGROUP = Path("/sys/fs/cgroup")


class MemoryShortage(SetupError):
    """A model or its KV cache does not fit, and needs at least `missing_bytes` more."""

    def __init__(self, message: str, missing_bytes: int = 0) -> None:
        super().__init__(message)
        self.missing_bytes = missing_bytes


def usable_cores() -> int:
    """The cores that this process may run on, within any container's quota, which more threads would waste."""
    cores = len(os.sched_getaffinity(0)) if psutil.LINUX else os.cpu_count() or 1
    quota = _limit("cpu.max")
    return min(cores, math.ceil(quota[0] / quota[1])) if quota else cores


def available_bytes() -> int:
    """The memory that can still be taken, within any container's limit."""
    available = psutil.virtual_memory().available
    if not (limit := _limit("memory.max")):
        return available
    # The rest of what a container is charged for is cached files, which the kernel can evict.
    usage = dict(line.split() for line in (CGROUP / "memory.stat").read_text().splitlines())
    return min(available, limit[0] - int(usage["anon"]))


def held_bytes(process: psutil.Process) -> int:
    """The memory that a process's end would make available. Mapped files are left out: they count as available now."""
    memory = process.memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


def _limit(name: str) -> list[int]:
    """The numbers in one of the cgroup's files, or none if the file is missing or sets no limit."""
    words = path.read_text().split() if (path := CGROUP / name).exists() else []
    return [] if "max" in words else list(map(int, words))


def format_bytes(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
