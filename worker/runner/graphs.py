"""Runs one function at many batch sizes, by replaying the graph of the next size up."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

from torch import Tensor

from ..ops import Ops


def sizes_up_to(sizes: tuple[int, ...], max_rows: int) -> tuple[int, ...]:
    """The leading `sizes`, up to the first that holds `max_rows`."""
    return sizes[: bisect_left(sizes, max_rows) + 1]


class Graphs:
    """The graphs of `function(size)`, which works on the first `size` rows of tensors that never move."""

    def __init__(self, ops: Ops, function: Callable[[int], Tensor], sizes: tuple[int, ...]) -> None:
        """Capturing may call `function`, so those rows must hold padding by now."""
        self._function, self._sizes = function, sizes
        # Largest first, so that the others can reuse its memory.
        self._graphs = {size: ops.capture(partial(function, size)) for size in reversed(sizes)}

    def padded(self, rows: int) -> int:
        """The size to run so many rows at. Past the largest graph there is no padding."""
        place = bisect_left(self._sizes, rows)
        return self._sizes[place] if place < len(self._sizes) else rows

    def __call__(self, size: int) -> Tensor:
        graph = self._graphs.get(size)
        return graph() if graph else self._function(size)
