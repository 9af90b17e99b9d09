"""Linear layers that are split among tensor-parallel ranks, in any weight format, with the rows' adapters.

A column-parallel layer followed by a row-parallel one needs a single all-reduce.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ..batch import ForwardBatch
from ..loader import Loader
from ..partition import Partition, Projection
from ..tensor_parallel import Split


class ColumnParallelLinear:
    """One or more projections of the hidden state, fused into one matrix. Each rank computes some of the outputs."""

    def __init__(
        self, loader: Loader, prefix: str, outputs: list[Projection], bias: bool, inputs: int | None = None
    ) -> None:
        """`outputs` has each projection's name after `prefix`, and the part of its outputs that this rank computes.

        `inputs` is the size of what is projected, if that is not the hidden state.
        """
        partition = Partition(outputs, Split.whole(inputs or loader.config.hidden_size), bias)
        self._linear, self._lora = loader.linear(prefix, partition), loader.lora_sites.add(prefix, partition)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        """[rows, inputs] -> [rows, this rank's outputs]"""
        return self._lora(self._linear(x), x, batch.lora)


class RowParallelLinear:
    """A projection back to the hidden state. Each rank multiplies some of the inputs, and the results are summed."""

    def __init__(self, loader: Loader, prefix: str, name: str, inputs: Split, bias: bool) -> None:
        self._tp = loader.tp
        holds_bias = bias and loader.tp.rank == 0  # so that the sum has it once
        partition = Partition([Projection(name, Split.whole(loader.config.hidden_size))], inputs, holds_bias)
        self._linear, self._lora = loader.linear(prefix, partition), loader.lora_sites.add(prefix, partition)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        """[rows, this rank's inputs] -> [rows, hidden_size]"""
        return self._tp.all_reduce(self.partial(x, batch))

    def partial(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        """This rank's term of the sum, for a caller that adds more to it before the all-reduce."""
        return self._lora(self._linear(x), x, batch.lora)


class ReplicatedLinear(ColumnParallelLinear):
    """A small projection that every rank holds whole."""

    def __init__(self, loader: Loader, prefix: str, name: str, outputs: int, inputs: int, bias: bool = False) -> None:
        super().__init__(loader, prefix, [Projection(name, Split.whole(outputs))], bias, inputs)


class UnroundedLinear:
    """A few outputs that stay in floating point, however they are stored and whatever `--quantize` says."""

    def __init__(self, loader: Loader, prefix: str, partition: Partition) -> None:
        """The `partition` has all the inputs, and no bias."""
        shapes = {name: (rows.size, partition.inputs.size) for name, rows in partition.outputs}
        whole = {name: loader.matrix(prefix + name, shape) for name, shape in shapes.items()}
        self._linear = loader.ops.linear(torch.cat([whole[name][rows.held] for name, rows in partition.outputs]))
        self._lora = loader.lora_sites.add(prefix, partition)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        """[rows, inputs] -> [rows, this rank's outputs]"""
        return self._lora(self._linear(x), x, batch.lora)


def projections(names: Sequence[str] | str, splits: list[Split]) -> list[Projection]:
    """This rank's parts of several projections, which have a name each, or lie one under another in one tensor."""
    if not isinstance(names, str):
        return list(map(Projection, names, splits))
    *starts, total = accumulate((split.size for split in splits), initial=0)
    return [
        Projection(names, Split(total, slice(start + held.start, start + held.stop)))
        for start, (_, held) in zip(starts, splits, strict=True)
    ]
