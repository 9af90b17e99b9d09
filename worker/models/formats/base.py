"""What a checkpoint format is asked for, and what it gives back."""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

import torch
from msgspec import Struct
from torch import Tensor

from ...ops.quantization import QuantizedWeight
from ..checkpoint import Checkpoint
from ..tensor_parallel import Split
from ..weight_file import FLOATS

_ALL = slice(None)


class StoredMatrix(NamedTuple):
    """One weight [outputs, inputs] of a checkpoint, and the part of it that this rank holds."""

    checkpoint: Checkpoint
    name: str  # that its tensor has when it is not quantised
    outputs: Split
    inputs: Split
    expert: Split | None = None  # if its tensors have a first axis of experts: that axis, and this expert in it
    is_transposed: bool = False  # an expert's tensors have their inputs first, and are read as if they had not

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def shape(self) -> tuple[int, int]:
        return self.outputs.size, self.inputs.size

    @property
    def rows(self) -> range:
        """The held outputs, without any that lie past the end."""
        return range(self.outputs.size)[self.outputs.held]

    @property
    def columns(self) -> range:
        return range(self.inputs.size)[self.inputs.held]

    @property
    def has_all_inputs(self) -> bool:
        return len(self.columns) == self.inputs.size

    def stored_shape(self, name: str) -> tuple[int, ...]:
        """The shape of one of its tensors, without the axis of experts."""
        shape = self.checkpoint.stored(name).shape[self.expert is not None :]
        return shape[::-1] if self.is_transposed else shape

    def read(
        self,
        name: str,
        shape: tuple[int, ...],
        dtypes: Collection[torch.dtype] = FLOATS,
        rows: slice = _ALL,
        columns: slice = _ALL,
    ) -> Tensor:
        """Copies part of one of its tensors. Raises `SetupError` unless that has this shape and one of these types."""
        if self.expert is None:
            return self.checkpoint.read(name, shape, rows, columns, dtypes)
        stored_shape = shape[::-1] if self.is_transposed else shape
        whole = self.checkpoint.read(name, (self.expert.size, *stored_shape), self.expert.held, dtypes=dtypes)[0]
        if self.is_transposed:
            whole = whole.t().contiguous()
        return whole[(rows, columns)[: len(shape)]]

    def read_weight(self, dtypes: Collection[torch.dtype] = FLOATS) -> Tensor:
        """The held part, from a tensor that has one number for each weight."""
        return self.read(self.name, self.shape, dtypes, self.outputs.held, self.inputs.held)


class HostWeight(NamedTuple):
    """A matrix that has been read, and is not yet on the device."""

    weight: Tensor | QuantizedWeight
    input_order: Tensor | None = None  # which of all ranks' inputs each column multiplies, if not in order


class CheckpointFormat(Struct, frozen=True, kw_only=True):
    """A `quantization_config`. A subclass has the fields that it reads, and knows its tensors' names and layout."""

    quant_method: str

    @property
    def reorders_inputs(self) -> bool:
        """Whether the inputs that share a scale are scattered, which is called act-order.

        `read` is then asked only for all the inputs.
        """
        return False

    def unsupported(self) -> str | None:
        """What keeps such a checkpoint from being served, as a phrase for a message, or None if nothing does."""
        return None

    def excludes(self, module: str) -> bool:
        """Whether the config names this module as one that is not quantised."""
        raise NotImplementedError

    def is_quantized(self, matrix: StoredMatrix) -> bool:
        """Whether the matrix has this format's tensors. Configs seldom list every module that is left as it was."""
        raise NotImplementedError

    def read(self, matrix: StoredMatrix) -> HostWeight:
        """Reads the held part of a quantised matrix. It must work on a checkpoint's `outline` too."""
        raise NotImplementedError


def is_listed(module: str, names: Iterable[str] | None) -> bool:
    """Whether one of the names is the module's own, or the last parts of it."""
    return any(f".{module}".endswith(f".{name}") for name in names or ())


def check_patterns(patterns: Iterable[str]) -> None:
    """Raises `ValueError`, which msgspec reports with the field, for a regular expression that is malformed."""
    for pattern in patterns:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"{pattern!r} is not a regular expression: {error}") from error
