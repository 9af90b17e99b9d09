"""The formats that a native model's matrices are held in: how each is read from a checkpoint, and what it takes."""

import math
from collections.abc import Callable
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops import Linear, Ops
from ..ops.quantization import GROUP, GROUP_BYTES
from ..settings import Quantize
from .checkpoint import Checkpoint, Selection
from .partition import Partition


class WeightFormat(Protocol):
    """Knows the names of a matrix's tensors in a checkpoint, and which of the device's kernels multiplies by it."""

    dtype: torch.dtype  # of the weights as they are held; it is part of the model's identity

    def load(self, checkpoint: Checkpoint, prefix: str, partition: Partition) -> Linear:
        """Reads this rank's part of a matrix onto the device. `prefix` goes before each name in the partition."""

    def read(self, checkpoint: Checkpoint, prefix: str, partition: Partition) -> Tensor:
        """Reads a matrix, without its bias, into the host's memory."""

    def nbytes(self, shape: tuple[int, ...]) -> int:
        """The memory that a weight of this shape takes once it is loaded."""


class PlainFormat:
    """Floating-point weights, in the device's `weight_dtype`."""

    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self.dtype = ops.weight_dtype

    def load(self, checkpoint: Checkpoint, prefix: str, partition: Partition) -> Linear:
        return self._ops.linear(*_read_floats(checkpoint, prefix, partition))

    def read(self, checkpoint: Checkpoint, prefix: str, partition: Partition) -> Tensor:
        return _read_floats(checkpoint, prefix, partition)[0]

    def nbytes(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) * self.dtype.itemsize


class Int8Format:
    """Floating-point weights that each rank rounds to int8 as it loads them, with a scale for each group of inputs."""

    dtype = torch.int8

    def __init__(self, ops: Ops) -> None:
        self._ops = ops

    def load(self, checkpoint: Checkpoint, prefix: str, partition: Partition) -> Linear:
        return self._ops.int8_linear(*_read_floats(checkpoint, prefix, partition))

    def read(self, checkpoint: Checkpoint, prefix: str, partition: Partition) -> Tensor:
        return _read_floats(checkpoint, prefix, partition)[0]

    def nbytes(self, shape: tuple[int, ...]) -> int:
        *outputs, inputs = shape or (1,)
        return math.prod(outputs) * -(-inputs // GROUP) * GROUP_BYTES


WEIGHT_FORMATS: dict[Quantize, Callable[[Ops], WeightFormat]] = {"none": PlainFormat, "int8": Int8Format}
"""By the value of `--quantize`."""


def _read_floats(checkpoint: Checkpoint, prefix: str, partition: Partition) -> tuple[Tensor, Tensor | None]:
    """The partition's weight and bias, from a checkpoint that stores them as `NAME.weight` and `NAME.bias`."""
    outputs, inputs = partition.outputs, partition.inputs
    weights = [
        Selection(f"{prefix}{name}.weight", (rows.size, inputs.size), rows.held, inputs.held) for name, rows in outputs
    ]
    weight = checkpoint.read_stacked(weights)
    if missing := sum(rows.held.stop - rows.held.start for _, rows in outputs) - len(weight):
        weight = F.pad(weight, (0, 0, 0, missing))
    if not partition.bias:
        return weight, None
    biases = [Selection(f"{prefix}{name}.bias", (rows.size,), rows.held) for name, rows in outputs]
    return weight, checkpoint.read_stacked(biases)
