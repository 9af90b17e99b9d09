"""Allocators for the CPU kernels' weights and activations, whose memory is faster to use than `malloc`'s."""

import math
import weakref
from collections import defaultdict
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

LINE_BYTES = 64
"""The size of a cache line."""

_SLAB_BYTES = 256 << 20


def aligned(array: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """The array without its elements before the first boundary of a cache line."""
    return array[-array.ctypes.data % LINE_BYTES // array.itemsize :]


class Arena:
    """Lays weights end to end in large slabs, for which NumPy asks for huge pages. Untouched pages take no memory."""

    def __init__(self) -> None:
        self._rest = np.empty(0, np.uint8)

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = torch.Size(shape).numel() * dtype.itemsize
        if size > len(self._rest):
            self._rest = aligned(np.empty(max(size, _SLAB_BYTES) + LINE_BYTES, np.uint8))
        taken, self._rest = self._rest[:size], aligned(self._rest[size:])
        return torch.from_numpy(taken).view(dtype).view(shape)


class Scratch:
    """The buffers for graphs' intermediate tensors, and for the experts', which are too large for `malloc` to keep.

    A buffer is reused once its tensor is dropped, and is never freed, so the addresses that a graph recorded stay
    valid.
    """

    def __init__(self) -> None:
        self._unused: dict[int, list[npt.NDArray[np.uint8]]] = defaultdict(list)  # by size, a power of two
        self._buffers: dict[int, npt.NDArray[np.uint8]] = {}  # by address

    def like(self, tensor: Tensor) -> Tensor:
        """An uninitialised tensor of the same shape and type, in one of the buffers."""
        return torch.from_numpy(self.empty(tensor.shape, tensor.numpy().dtype))

    def empty(self, shape: tuple[int, ...], dtype: npt.DTypeLike) -> npt.NDArray[Any]:
        """An uninitialised array in one of the buffers, which is taken for as long as this very object lives."""
        used = math.prod(shape) * np.dtype(dtype).itemsize
        size = 1 << (used - 1).bit_length()
        unused = self._unused[size]
        buffer = unused.pop() if unused else aligned(np.empty(size + LINE_BYTES, np.uint8))
        self._buffers[buffer.ctypes.data] = buffer
        view = buffer[:used].view(dtype).reshape(shape)
        weakref.finalize(view, unused.append, buffer).atexit = False
        return view

    def alias(self, value: object) -> object:
        """A view of a scratch tensor that does not keep its buffer from being reused.

        Other values are returned as is.
        """
        if not isinstance(value, Tensor) or (buffer := self._buffers.get(value.untyped_storage().data_ptr())) is None:
            return value
        storage = torch.from_numpy(buffer).untyped_storage()
        return value.new_empty(0).set_(storage, value.storage_offset(), value.shape, value.stride())
