"""A matrix that is read as its rows are asked for, so that a device which copies it in pieces never has it twice."""

from collections.abc import Callable

from torch import Tensor


class LazyMatrix:
    """Gives rows as a tensor does. Ask for them in order, in runs of one length, or for all at once with `[:]`."""

    def __init__(self, shape: tuple[int, int], read: Callable[[range], Tensor], rows_per_read: int) -> None:
        self.shape, self._read, self._rows_per_read = shape, read, rows_per_read
        self._held = range(0)
        self._rows: Tensor | None = None

    def __getitem__(self, rows: slice) -> Tensor:
        wanted = range(self.shape[0])[rows]
        if self._rows is None or wanted.start < self._held.start or wanted.stop > self._held.stop:
            count = max(self._rows_per_read - self._rows_per_read % max(len(wanted), 1), len(wanted))
            self._held, self._rows = range(self.shape[0])[wanted.start :][:count], None  # frees the old rows first
            self._rows = self._read(self._held)
        return self._rows[wanted.start - self._held.start :][: len(wanted)]
