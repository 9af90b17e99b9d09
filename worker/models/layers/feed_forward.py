"""The part of a layer that works on each token by itself."""

from torch import Tensor

from ...ops.experts import Activation
from ..batch import ForwardBatch
from ..loader import Loader
from .linear import ColumnParallelLinear, RowParallelLinear, projections


class DenseFeedForward:
    """down(activation(gate(x)) * up(x)). Each rank has some of the intermediate width."""

    def __init__(
        self,
        loader: Loader,
        prefix: str,
        *,
        names: tuple[str, str] | str = ("gate_proj", "up_proj"),  # or that of one tensor with both
        bias: bool = False,
        width: int | None = None,  # in place of the config's intermediate_size
        activation: Activation = "silu",
    ) -> None:
        self._ops, self._tp, self._activation = loader.ops, loader.tp, activation
        held = loader.tp.split(width or loader.config.intermediate_size)
        self._gate_and_up = ColumnParallelLinear(loader, prefix, projections(names, [held, held]), bias)
        self._down = RowParallelLinear(loader, prefix, "down_proj", held, bias)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        """[rows, hidden_size] -> [rows, hidden_size]"""
        return self._tp.all_reduce(self.partial(x, batch))

    def partial(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        """This rank's term of the result, before the all-reduce."""
        return self._down.partial(self._ops.act_and_mul(self._gate_and_up(x, batch), self._activation), batch)
