"""A matrix before and after a format reads it: where it lies in the checkpoint, and its weights on the host."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from ...ops.quantization import QuantizedWeight
from ..checkpoint import Checkpoint
from ..tensor_parallel import Split
from ..weight_file import FLOATS

_ALL = slice(None)


class StoredMatrix(NamedTuple):
    """One weight [outputs, inputs] of a checkpoint, and the part of it that this rank holds."""

    checkpoint: Checkpoint
    name: str  # of its tensor if it were not quantised; the names of its packed tensors and scales follow from this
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
        """The outputs that this rank holds, without the padding past the matrix's end."""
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
        """Copies this rank's part of a weight that is not packed, and so has one stored number for each weight."""
        return self.read(self.name, self.shape, dtypes, self.outputs.held, self.inputs.held)


class HostWeight(NamedTuple):
    """A matrix that has been read, and is not yet on the device."""

    weight: Tensor | QuantizedWeight
    input_order: Tensor | None = None  # in act-order, the index among all ranks' inputs that each column multiplies
