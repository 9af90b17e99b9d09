"""The object through which a family's `build` and its layers read their weights."""

from typing import NamedTuple

from torch import Tensor

from ..ops import Linear, Ops
from ..ops.experts import Activation, Experts
from .checkpoint import Checkpoint
from .config import ModelConfig
from .expert_layouts import Layouts, StoredExperts, expert_reader
from .formats.matrix import StoredMatrix
from .lora_sites import LoraSites
from .partition import Partition
from .tensor_parallel import Split, TPGroup
from .weight_reader import WeightReader


class Loader(NamedTuple):
    """Reads one rank's share of a checkpoint onto its device. Layers take their sizes from `config`."""

    config: ModelConfig
    checkpoint: Checkpoint
    weights: WeightReader
    ops: Ops
    tp: TPGroup
    lora_sites: LoraSites

    def linear(self, prefix: str, partition: Partition) -> Linear:
        return self.weights.linear(prefix, partition, self.tp)

    def experts(self, prefix: str, layouts: Layouts, experts: Split, width: int, activation: Activation) -> Experts:
        """Reads the experts that this rank holds, one at a time. `prefix` names their block, such as a layer's mlp."""
        stored = StoredExperts(self.weights, prefix, experts.size, width, self.config.hidden_size)
        held = range(experts.size)[experts.held]
        self.checkpoint.leave_unread(f"{prefix}experts.{other}" for other in range(experts.size) if other not in held)
        return self.ops.experts(held, expert_reader(stored, layouts), activation)

    def matrix(self, name: str, shape: tuple[int, int]) -> Tensor:
        """A linear layer's whole weight, on the host and in floating point. `--quantize` leaves it alone."""
        outputs, inputs = map(Split.whole, shape)
        return self.weights.read_floats(StoredMatrix(self.checkpoint, f"{name}.weight", outputs, inputs))

    def unpacked(self, name: str, outputs: Split, inputs: int) -> Tensor:
        """Some rows of a weight, on the host: in the weights' type or, if it is stored quantised, in float32."""
        matrix = StoredMatrix(self.checkpoint, f"{name}.weight", outputs, Split.whole(inputs))
        weight = self.weights.read_floats(matrix)
        return weight if self.weights.is_quantized(matrix) else weight.to(self.ops.weight_dtype)

    def vector(self, name: str, size: int) -> Tensor:
        """A tensor [size] that every rank holds whole, in the activations' type."""
        return self.checkpoint.read(name, (size,)).to(self.ops.device, self.ops.dtype)
