"""Reads a native model's matrices, in whichever format each is stored, and hands them to the device's kernels."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...protocol.errors import SetupError
from ..ops import Linear, Ops
from ..ops.lazy_matrix import LazyMatrix
from ..ops.quantization import QuantizedWeight
from .checkpoint import Checkpoint, Selection
from .formats.base import CheckpointFormat
from .formats.matrix import HostWeight, StoredMatrix
from .formats.rounding import Rounding
from .formats.scales import held_inputs
from .formats.stacking import pad_outputs, stack
from .partition import Partition
from .tensor_parallel import Split, TPGroup
from .weight_file import StoredTensor

SLAB_BYTES = 64 << 20
"""A larger matrix of floats is read this much at a time. An embedding can outweigh all of a model's packed layers."""

_SINGLE_RANK = TPGroup()


class WeightReader(NamedTuple):
    """Reads a checkpoint's matrices. `checkpoint_format` is set if it is quantised, and `rounding` by `--quantize`."""

    checkpoint: Checkpoint
    ops: Ops
    checkpoint_format: CheckpointFormat | None = None
    rounding: Rounding | None = None

    @property
    def held_types(self) -> list[torch.dtype]:
        """The types in which floating-point matrices are held. They are part of the model's identity."""
        if self.rounding is None:
            return [self.ops.weight_dtype]
        return [self.rounding.dtype] + [self.ops.weight_dtype] * (not self.rounding.rounds_vocabulary)

    @property
    def nbytes(self) -> int:
        """The memory that all the weights take once they are loaded."""
        return sum(map(self._held_bytes, self.checkpoint.tensors))

    def linear(self, prefix: str, partition: Partition, tp: TPGroup = _SINGLE_RANK) -> Linear:
        """Reads this rank's part of a matrix onto the device. `prefix` goes before each name in the partition."""
        checkpoint, inputs = self.checkpoint, partition.inputs
        matrices = [
            StoredMatrix(checkpoint, f"{prefix}{name}.weight", rows, inputs) for name, rows in partition.outputs
        ]
        biases = [Selection(f"{each.module}.bias", (each.outputs.size,), each.outputs.held) for each in matrices]
        rows = sum(each.outputs.held.stop - each.outputs.held.start for each in matrices)
        if len(matrices) == 1 and self._is_large(matrices[0]):
            return self._large_linear(matrices[0], rows, checkpoint.read_stacked(biases) if partition.bias else None)
        parts = self.read(matrices)
        if missing := rows - sum(part.weight.shape[0] for part in parts):
            parts[-1] = parts[-1]._replace(weight=pad_outputs(parts[-1].weight, missing))
        sizes = [part.weight.shape[0] for part in parts]
        bias_parts = torch.split(checkpoint.read_stacked(biases), sizes) if partition.bias else [None] * len(parts)
        sharing = _SINGLE_RANK if matrices[0].has_all_inputs else tp
        if (
            any(part.input_order is not None for part in parts)
            and len(matrices[0].columns) * sharing.tp_size != inputs.size
        ):
            raise SetupError(
                f"{matrices[0].module} is quantised in act-order, so its {inputs.size} inputs have to be divided "
                "evenly. Choose another --tensor-parallel."
            )
        linears = [self._on_device(part, bias, sharing) for part, bias in zip(parts, bias_parts, strict=True)]
        return linears[0] if len(linears) == 1 else _StackedLinears(linears)

    def read(self, matrices: Sequence[StoredMatrix]) -> list[HostWeight]:
        """Reads matrices one under another, into as few as their formats allow."""
        first = matrices[0]
        if first.expert is not None or any(map(self.is_quantized, matrices)):
            return stack([self._read_one(matrix) for matrix in matrices])
        selections = [Selection(each.name, each.shape, each.outputs.held, each.inputs.held) for each in matrices]
        return [HostWeight(self.rounded(first.name, self.checkpoint.read_stacked(selections)))]  # with no second copy

    def read_floats(self, matrix: StoredMatrix) -> Tensor:
        """A matrix in floating point, however it is stored. `--quantize` leaves it alone."""
        if not self.is_quantized(matrix):
            return matrix.read_weight()
        weight, order = self._read_one(matrix)
        assert isinstance(weight, QuantizedWeight)
        floats = weight.dequantize(torch.arange(weight.shape[0], device=weight.values.device))
        return floats if order is None else floats[:, order.argsort()]

    def is_quantized(self, matrix: StoredMatrix) -> bool:
        return self.checkpoint_format is not None and self.checkpoint_format.is_quantized(matrix)

    def rounded(self, name: str, weight: Tensor) -> Tensor | QuantizedWeight:
        """The floating-point matrix of this name, as `--quantize` wants it."""
        return self.rounding(weight, self.ops.device) if self.rounding and self.rounding.applies_to(name) else weight

    def _is_large(self, matrix: StoredMatrix) -> bool:
        """Whether to read a matrix in slabs. One of the wrong shape is not, so that it is refused before allocating."""
        if self.is_quantized(matrix):
            return False
        stored = self.checkpoint.stored(matrix.name)
        return stored.nbytes > SLAB_BYTES and stored.shape == matrix.shape

    def _large_linear(self, matrix: StoredMatrix, rows: int, bias: Tensor | None) -> Linear:
        def read(wanted: range) -> Tensor:
            first = matrix.outputs.held.start + wanted.start
            slab = matrix._replace(
                outputs=matrix.outputs._replace(held=slice(first, first + len(wanted)))
            ).read_weight()
            return slab if len(slab) == len(wanted) else F.pad(slab, (0, 0, 0, len(wanted) - len(slab)))

        row_bytes = len(matrix.columns) * self.checkpoint.stored(matrix.name).dtype.itemsize
        lazy = LazyMatrix((rows, len(matrix.columns)), read, SLAB_BYTES // row_bytes)
        if self.rounding and self.rounding.applies_to(matrix.name):
            return self.ops.quantized_linear(self.rounding(lazy, self.ops.device), bias)
        return self.ops.linear(lazy, bias)

    def _read_one(self, matrix: StoredMatrix) -> HostWeight:
        if not self.is_quantized(matrix):
            return HostWeight(self.rounded(matrix.name, matrix.read_weight()))
        assert self.checkpoint_format
        if self.checkpoint_format.excludes(matrix.module):
            raise SetupError(
                f"{matrix.module} is quantised in {self.checkpoint.folder}, but config.json says that it is not."
            )
        if matrix.has_all_inputs or not self.checkpoint_format.reorders_inputs:
            return self.checkpoint_format.read(matrix)
        # A run of the stored columns has some inputs of every group, so ranks divide the sorted columns instead.
        weight, order = self.checkpoint_format.read(matrix._replace(inputs=Split.whole(matrix.inputs.size)))
        assert isinstance(weight, QuantizedWeight)
        return HostWeight(held_inputs(matrix, weight), None if order is None else order[matrix.inputs.held])

    def _on_device(self, part: HostWeight, bias: Tensor | None, sharing: TPGroup) -> Linear:
        weight, order = part
        linear = (
            self.ops.linear(weight, bias) if isinstance(weight, Tensor) else self.ops.quantized_linear(weight, bias)
        )
        return linear if order is None else _ReorderedLinear(linear, order.to(self.ops.device), sharing)

    def _held_bytes(self, tensor: StoredTensor) -> int:
        if not tensor.is_float or tensor.is_scale:
            return tensor.nbytes
        if self.rounding and len(tensor.shape) > 1 and self.rounding.applies_to(tensor.name):
            return self.rounding.nbytes(math.prod(tensor.shape[:-1]), tensor.shape[-1])
        return math.prod(tensor.shape) * self.ops.weight_dtype.itemsize


class _StackedLinears(NamedTuple):
    """A `Linear` of projections that differ in format, and so are multiplied one after another."""

    parts: list[Linear]

    def __call__(self, x: Tensor) -> Tensor:
        return torch.cat([part(x) for part in self.parts], dim=1)

    def embedding(self, indices: Tensor) -> Tensor:
        raise NotImplementedError("An embedding is one stored matrix.")


class _ReorderedLinear(NamedTuple):
    """A `Linear` whose columns have been sorted, so that its inputs must be too.

    Ranks that divide the inputs must first gather them, so act-order costs two more collectives in each layer.
    """

    linear: Linear
    order: Tensor  # the input that each column multiplies
    sharing: TPGroup  # the ranks that each have a run of the inputs

    def __call__(self, x: Tensor) -> Tensor:
        return self.linear(self.sharing.all_gather(x, dim=1).index_select(1, self.order))

    def embedding(self, indices: Tensor) -> Tensor:
        return self.linear.embedding(indices).index_select(1, self.order.argsort())
