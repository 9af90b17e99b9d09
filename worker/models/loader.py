"""What a family's `build` and the layers are given, to read their tensors with."""

from typing import NamedTuple

from torch import Tensor

from ..ops import Linear, Ops
from ..ops.experts import Activation, Experts
from .checkpoint import Checkpoint
from .config import ModelConfig
from .expert_layouts import Layouts, StoredExperts
from .partition import Partition
from .tensor_parallel import Split, TPGroup
from .weight_formats import WeightFormat


class Loader(NamedTuple):
    """Reads one rank's share of a checkpoint onto its device. Layers take their sizes from `config`."""

    config: ModelConfig
    checkpoint: Checkpoint
    weight_format: WeightFormat
    ops: Ops
    tp: TPGroup

    def linear(self, prefix: str, partition: Partition) -> Linear:
        return self.weight_format.load(self.checkpoint, prefix, partition)

    def experts(self, prefix: str, layouts: Layouts, experts: Split, width: int, activation: Activation) -> Experts:
        """Reads the experts that this rank holds, one at a time. `prefix` names their block, such as a layer's mlp."""
        stored = StoredExperts(
            self.checkpoint, self.weight_format, prefix, experts.size, width, self.config.hidden_size
        )
        layout = next((each for each in layouts if each.is_in(stored)), layouts[0])
        held = range(experts.size)[experts.held]
        return self.ops.experts(held, lambda expert: layout.read(stored, expert), activation)

    def matrix(self, name: str, shape: tuple[int, int]) -> Tensor:
        """A linear layer's whole weight, on the host and in floating point."""
        return self.checkpoint.read(f"{name}.weight", shape)

    def vector(self, name: str, size: int) -> Tensor:
        """A tensor [size] that every rank holds whole, in the activations' type."""
        return self.checkpoint.read(name, (size,)).to(self.ops.device, self.ops.dtype)
