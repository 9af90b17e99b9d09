"""Notices a prefix that draws more requests than the workers that hold it should serve."""

from collections import Counter, deque

from ..protocol.blocks import BlockHash

WINDOW = 8
"""How many requests are remembered for each worker. A burst of no more than this is not yet a trend."""


class Demand:
    """The longest cached prefix of each of one model's latest requests."""

    def __init__(self) -> None:
        self._latest: deque[BlockHash | None] = deque()
        self._uses: Counter[BlockHash | None] = Counter()

    def note(self, prefix: BlockHash | None, workers: int) -> None:
        """A prefix goes by its last block. None stands for a request that had nothing cached."""
        self._latest.append(prefix)
        self._uses[prefix] += 1
        while len(self._latest) > WINDOW * workers:
            oldest = self._latest.popleft()
            if left := self._uses.pop(oldest) - 1:
                self._uses[oldest] = left

    def exceeds(self, prefix: BlockHash, holders: int) -> bool:
        """Whether its share of the requests is greater than its holders' share of the workers."""
        return self._uses[prefix] > WINDOW * holders
