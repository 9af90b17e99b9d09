"""The sizes of a model's blocks as they travel or lie in a tier, which differ between its cache groups."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate, groupby

from ...protocol.blocks import BlockKey, group_of


class WireSizes:
    """Relates a list of keys to the bytes of their blocks, which lie one after another."""

    def __init__(self, *by_group: int) -> None:
        self.by_group = by_group

    def of(self, key: BlockKey) -> int:
        return self.by_group[group_of(key)]

    def total(self, keys: Iterable[BlockKey]) -> int:
        return sum(map(self.of, keys))

    def leading(self, keys: list[BlockKey], nbytes: int) -> list[BlockKey]:
        """The leading keys whose blocks fit in `nbytes`."""
        return keys[: bisect_right(list(accumulate(map(self.of, keys))), nbytes)]

    def split(self, keys: list[BlockKey], contents: memoryview) -> Iterator[tuple[BlockKey, memoryview]]:
        """Each key with its block."""
        end = 0
        for key in keys:
            yield key, contents[end : (end := end + self.of(key))]

    def chunks(self, keys: list[BlockKey], max_bytes: int) -> Iterator[list[BlockKey]]:
        """Cuts the keys into runs of one group. Each has at most `max_bytes`, or else one block."""
        for run in runs(keys):
            count = max(max_bytes // self.of(run[0]), 1)
            yield from (run[start : start + count] for start in range(0, len(run), count))


def runs(keys: Iterable[BlockKey]) -> list[list[BlockKey]]:
    """Cuts the keys wherever their group changes."""
    return [list(run) for _, run in groupby(keys, group_of)]
