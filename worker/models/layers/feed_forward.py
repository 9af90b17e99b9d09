"""The part of a layer that works on each token by itself."""

from torch import Tensor

from ..batch import ForwardBatch
from ..loader import Loader
from ..partition import Projection
from .linear import ColumnParallelLinear, RowParallelLinear


class DenseFeedForward:
    """SwiGLU: down(silu(gate(x)) * up(x)). Each rank has some of the intermediate width."""

    def __init__(self, loader: Loader, prefix: str, *, bias: bool = False) -> None:
        self._ops, width = loader.ops, loader.tp.split(loader.config.intermediate_size)
        gate_and_up = [Projection("gate_proj", width), Projection("up_proj", width)]
        self._gate_and_up = ColumnParallelLinear(loader, prefix, gate_and_up, bias)
        self._down = RowParallelLinear(loader, prefix, "down_proj", width, bias)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        """[rows, hidden_size] -> [rows, hidden_size]"""
        return self._down(self._ops.silu_and_mul(self._gate_and_up(x, batch)), batch)
