"""Detects a hot prefix: one that gets a greater share of the requests than its holders' share of the workers."""

from collections import Counter, deque

from ..protocol.blocks import BlockHash

WINDOW = 8
"""How many recent requests are remembered for each worker. A burst of no more than this never makes a prefix hot."""


class Demand:
    """Counts how often each prefix was the longest cached one, over one model's latest requests."""

    def __init__(self) -> None:
        self._latest: deque[BlockHash | None] = deque()
        self._uses: Counter[BlockHash | None] = Counter()

    def record(self, prefix: BlockHash | None, workers: int) -> None:
        """Records one request's longest cached prefix, as the hash of its last block, or None if nothing was cached."""
        self._latest.append(prefix)
        self._uses[prefix] += 1
        while len(self._latest) > WINDOW * workers:
            oldest = self._latest.popleft()
            if left := self._uses.pop(oldest) - 1:
                self._uses[oldest] = left

    def exceeds(self, prefix: BlockHash, holders: int) -> bool:
        """Whether the prefix's share of recent requests is greater than its holders' share of the workers."""
        return self._uses[prefix] > WINDOW * holders
