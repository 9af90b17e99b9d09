"""What a family's `build` and the layers are given, to read their tensors with."""

from typing import NamedTuple

from torch import Tensor

from ..ops import Linear, Ops
from .checkpoint import Checkpoint
from .config import ModelConfig
from .tensor_parallel import TPGroup
from .weight_formats import Partition, WeightFormat


class Loader(NamedTuple):
    """Reads one rank's share of a checkpoint onto its device. Layers take their sizes from `config`."""

    config: ModelConfig
    checkpoint: Checkpoint
    weight_format: WeightFormat
    ops: Ops
    tp: TPGroup

    def linear(self, prefix: str, partition: Partition) -> Linear:
        return self.weight_format.load(self.checkpoint, prefix, partition)

    def vector(self, name: str, size: int) -> Tensor:
        """A tensor [size] that every rank holds whole, in the activations' type."""
        return self.checkpoint.read(name, (size,)).to(self.ops.device, self.ops.dtype)
