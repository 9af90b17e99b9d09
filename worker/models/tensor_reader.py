"""Copies parts of stored tensors into memory on several threads, and ahead of their use where it is told to."""

import math
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from ...protocol.heap import release_freed_memory
from .weight_file import StoredTensor

THREADS = 8
"""They mostly wait for storage, which gives its full rate only with several reads in flight."""

PIECE_BYTES = 8 << 20
"""What one thread reads at a time."""

AHEAD_BYTES = 1 << 30
"""The most memory for parts that have not been asked for yet."""


class Part(NamedTuple):
    """Consecutive rows of a tensor, and consecutive columns of those. A vector has one column, and a scalar one row."""

    tensor: StoredTensor
    rows: range
    columns: range

    @classmethod
    def of(cls, tensor: StoredTensor, rows: slice, columns: slice) -> "Part":
        held = [range(size)[part] for size, part in zip(tensor.shape, (rows, columns), strict=False)]
        return cls(tensor, *[*held, range(1), range(1)][:2])

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.rows), len(self.columns))[: len(self.tensor.shape)] + self.tensor.shape[2:]


Stack: TypeAlias = tuple[Part, ...]
"""Parts of one type and width, which are read one under another into one tensor."""


class _Copy(NamedTuple):
    """A stack's memory, which is filled once all its pieces are done."""

    result: Tensor
    pieces: list[Future[None]]


class TensorReader:
    """The threads that read one checkpoint. They end when the reader is dropped."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(THREADS, "weights")
        self._ahead: dict[Stack, _Copy] = {}
        self._ahead_bytes = 0  # counted as it changes, since a layer of experts has thousands of parts
        self._used_bytes = 0  # of parts that were read ahead, since freed memory was last released

    def read(self, stack: Stack, upcoming: Stack | None = None) -> Tensor:
        """Returns a copy of `stack`, and leaves `upcoming` being read for a later call, if there is room for it."""
        if copy := self._ahead.pop(stack, None):
            self._ahead_bytes -= _nbytes(stack)
            self._note_used(_nbytes(stack))
        else:
            copy = self._start(stack)
        if upcoming and upcoming not in self._ahead and self._ahead_bytes + _nbytes(upcoming) <= AHEAD_BYTES:
            self._ahead[upcoming] = self._start(upcoming)
            self._ahead_bytes += _nbytes(upcoming)
        for piece in copy.pieces:
            piece.result()
        return copy.result

    def _note_used(self, size: int) -> None:
        """Small parts come from the heap, where more than a layer's worth would stay after their use."""
        self._used_bytes += size
        if self._used_bytes >= PIECE_BYTES:
            self._used_bytes = 0
            release_freed_memory()

    def _start(self, stack: Stack) -> _Copy:
        first, dtype, rows = stack[0], stack[0].tensor.dtype, sum(len(part.rows) for part in stack)
        shape = (rows, *first.shape[1:]) if first.shape else ()
        if not (size := _nbytes(stack)):
            return _Copy(torch.empty(shape, dtype=dtype), [])
        # NumPy asks for huge pages, and torch does not. Faulting in small ones takes longer than the reading.
        memory = np.empty((rows, size // rows), np.uint8)
        targets = np.split(memory, np.cumsum([len(part.rows) for part in stack[:-1]], dtype=int))
        pieces = [piece for part, target in zip(stack, targets, strict=True) for piece in self._fill(target, part)]
        return _Copy(torch.from_numpy(memory).view(dtype).view(shape), pieces)

    def _fill(self, target: npt.NDArray[np.uint8], part: Part) -> list[Future[None]]:
        tensor, rows, columns = part
        row_bytes = math.prod(tensor.shape[1:]) * tensor.dtype.itemsize
        offset = tensor.offset + rows.start * row_bytes + columns.start * (target.shape[1] // len(columns))
        step = max(PIECE_BYTES // row_bytes, 1)
        return [
            self._threads.submit(tensor.file.copy_rows, target[row : row + step], offset + row * row_bytes, row_bytes)
            for row in range(0, len(rows), step)
        ]


class OutlineReader(TensorReader):
    """Reads only vectors and scalars. Any other tensor comes on the `meta` device."""

    def read(self, stack: Stack, upcoming: Stack | None = None) -> Tensor:
        if len((first := stack[0]).shape) < 2:
            return super().read(stack)
        rows = sum(len(part.rows) for part in stack)
        return torch.empty(rows, *first.shape[1:], dtype=first.tensor.dtype, device="meta")


def _nbytes(stack: Stack) -> int:
    return sum(math.prod(part.shape) * part.tensor.dtype.itemsize for part in stack)
