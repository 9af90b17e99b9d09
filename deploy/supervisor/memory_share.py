"""A CPU rank's share of its machine's memory, which is the same whether it starts first or replaces another."""

import contextlib
from typing import NamedTuple

import psutil

from ...worker.machine import available_bytes, held_bytes

RANK_TITLE = "ray::Rank"  # how Ray's title for the process of a `Rank` begins


class MemoryShare(NamedTuple):
    total_bytes: int
    withheld_bytes: int  # the part that is not free, because other ranks hold it


def memory_share(colocated_workers: int) -> MemoryShare:
    """Divides what would be free if none of this node's ranks were running.

    What is free now would not do: the ranks that are running have already taken their shares out of it.
    """
    own, free, others = held_bytes(psutil.Process()), available_bytes(), 0
    for process in psutil.Process(psutil.Process().ppid()).children():
        with contextlib.suppress(psutil.Error):  # it has just ended
            if process != psutil.Process() and "".join(process.cmdline()).startswith(RANK_TITLE):
                others += held_bytes(process)
    total = (free + own + others) // colocated_workers
    return MemoryShare(total, max(total - own - free, 0))
