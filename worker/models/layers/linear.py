"""Linear layers that are split among tensor-parallel ranks, in any weight format.

A column-parallel layer followed by a row-parallel one needs a single all-reduce.
"""

from torch import Tensor

from ..batch import ForwardBatch
from ..loader import Loader
from ..partition import Partition, Projection
from ..tensor_parallel import Split


class ColumnParallelLinear:
    """One or more projections of the hidden state, fused into one matrix. Each rank computes some of the outputs."""

    def __init__(self, loader: Loader, prefix: str, outputs: list[Projection], bias: bool) -> None:
        """`outputs` has each projection's name after `prefix`, and the part of its outputs that this rank computes."""
        self._linear = loader.linear(prefix, Partition(outputs, Split.whole(loader.config.hidden_size), bias))

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        """[rows, hidden_size] -> [rows, this rank's outputs]"""
        return self._linear(x)


class RowParallelLinear:
    """A projection back to the hidden state. Each rank multiplies some of the inputs, and the results are summed."""

    def __init__(self, loader: Loader, prefix: str, name: str, inputs: Split, bias: bool) -> None:
        self._tp = loader.tp
        holds_bias = bias and loader.tp.rank == 0  # so that the sum has it once
        outputs = [Projection(name, Split.whole(loader.config.hidden_size))]
        self._linear = loader.linear(prefix, Partition(outputs, inputs, holds_bias))

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        """[rows, this rank's inputs] -> [rows, hidden_size]"""
        return self._tp.all_reduce(self._linear(x))
