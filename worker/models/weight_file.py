"""One safetensors file, held open so that any thread can copy rows of its tensors into memory of its own.

The library either keeps the whole file mapped, or reads a whole tensor for any slice of it. It gives no offsets, so
the header is read here.
"""

import math
import mmap
import os
import weakref
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
import numpy.typing as npt
import torch

from ...protocol.errors import SetupError
from ...protocol.identity import changed_while_loading

DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I8": torch.int8,
    "U8": torch.uint8,
    "I32": torch.int32,
    "I64": torch.int64,
}
"""By their names in a file's header."""

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
"""The types of whatever is not quantised."""

DOWNLOAD_AGAIN = "Download the weights and config.json again, from one revision."
"""The remedy for a missing or damaged file, and for tensors that do not match the config."""

_LENGTH_BYTES = 8  # a file opens with its header's length
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit

_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Description(msgspec.Struct):
    dtype: str
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]


class StoredTensor(NamedTuple):
    file: "WeightFile"
    name: str  # in that file
    shape: tuple[int, ...]
    type_name: str
    offset: int  # from the start of the file
    nbytes: int

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def is_float(self) -> bool:
        return DTYPES.get(self.type_name) in FLOATS

    @property
    def is_scale(self) -> bool:
        return "scale" in self.name.rpartition(".")[2]

    @property
    def dtype(self) -> torch.dtype:
        """Raises `SetupError` for a type that no model here can use."""
        self.check_type(DTYPES.values())
        return DTYPES[self.type_name]

    def check_type(self, dtypes: Collection[torch.dtype]) -> None:
        if DTYPES.get(self.type_name) not in dtypes:
            expected = " or ".join(name for name, dtype in DTYPES.items() if dtype in dtypes)
            raise SetupError(f"{self.name} in {self.path} is stored as {self.type_name}, and has to be {expected}.")


class WeightFile:
    """An open file of weights. It is closed when nothing refers to it, or to any of its tensors."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
        except FileNotFoundError as error:
            raise unreadable(path, error.strerror) from error
        except OSError as error:
            raise SetupError(f"Cannot read {path}: {error.strerror}.") from error
        weakref.finalize(self, os.close, self._descriptor)

    def tensors(self) -> list[StoredTensor]:
        """Reads the header. Raises `SetupError` unless its tensors fill the rest of the file exactly."""
        try:
            return self._tensors()
        except (OSError, ValueError) as error:
            raise unreadable(self.path, error) from error

    def copy_rows(self, target: npt.NDArray[np.uint8], offset: int, row_bytes: int) -> None:
        """Fills `target`, [rows, bytes], with runs of the file that start at `offset` and then every `row_bytes`."""
        try:
            if target.shape[1] == row_bytes:
                self._read(target.reshape(-1), offset)
            else:
                self._gather(target, offset, row_bytes)
        except OSError as error:
            raise SetupError(f"Cannot read {self.path}: {error.strerror}.") from error

    def _read(self, target: npt.NDArray[np.uint8], offset: int) -> None:
        while len(target):
            if not (count := os.preadv(self._descriptor, [target.data], offset)):
                raise changed_while_loading(self.path)
            target, offset = target[count:], offset + count

    def _gather(self, target: npt.NDArray[np.uint8], offset: int, row_bytes: int) -> None:
        """Copies through a brief mapping, which touches only the runs' pages and needs no system call for each."""
        end = offset + (len(target) - 1) * row_bytes + target.shape[1]
        if os.fstat(self._descriptor).st_size < end:
            raise changed_while_loading(self.path)
        start = offset - offset % mmap.ALLOCATIONGRANULARITY
        with mmap.mmap(self._descriptor, end - start, prot=mmap.PROT_READ, offset=start) as mapped:
            target[:] = np.ndarray(target.shape, np.uint8, mapped, offset - start, (row_bytes, 1))

    def _tensors(self) -> list[StoredTensor]:
        file_bytes = os.fstat(self._descriptor).st_size
        header_bytes = int.from_bytes(os.pread(self._descriptor, _LENGTH_BYTES, 0), "little")
        if header_bytes > min(file_bytes - _LENGTH_BYTES, _MAX_HEADER_BYTES):
            raise ValueError("it has no safetensors header")
        header = msgspec.json.decode(os.pread(self._descriptor, header_bytes, _LENGTH_BYTES), type=dict[str, object])
        header.pop("__metadata__", None)
        described = msgspec.convert(header, dict[str, _Description])
        data_start, end, tensors = _LENGTH_BYTES + header_bytes, 0, []
        for name, each in sorted(described.items(), key=lambda item: item[1].data_offsets):
            start, stop = each.data_offsets
            size = math.prod(each.shape) * DTYPES[each.dtype].itemsize if each.dtype in DTYPES else stop - start
            if start != end or not 0 <= size == stop - start:
                raise ValueError(f"the offsets of {name} do not fit its shape and its neighbours")
            tensors.append(StoredTensor(self, name, each.shape, each.dtype, data_start + start, size))
            end = stop
        if data_start + end != file_bytes:
            raise ValueError(f"it has {file_bytes} bytes, and its header implies {data_start + end}")
        return tensors


def unreadable(path: Path, cause: object) -> SetupError:
    return SetupError(f"{path} cannot be read; it may be an unfinished download: {cause}. {DOWNLOAD_AGAIN}")
