"""How a tensor-parallel model's tensors are divided among its ranks, and the collectives that combine their results."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from msgspec import Struct
from torch import Tensor
from torch.overrides import wrap_torch_function

from ...protocol.errors import SetupError
from ..ops import AttentionShape


class Split(NamedTuple):
    """One dimension of a tensor, and the part of it that this rank holds."""

    size: int
    held: slice

    @classmethod
    def whole(cls, size: int) -> "Split":
        return cls(size, slice(0, size))


class TPGroup(Struct, frozen=True):
    """This process's place among a worker's ranks. The default holds the whole model, and needs no process group."""

    rank: int = 0
    tp_size: int = 1
    reproducible: bool = False  # GPUs add up the ranks' results in the ranks' order, as CPUs always do

    def split(self, items: int, width: int = 1) -> Split:
        """Divides `items`, each `width` wide, among the ranks. With fewer items than ranks, several hold the same."""
        start = items * self.rank // self.tp_size
        stop = max(items * (self.rank + 1) // self.tp_size, start + 1)
        return Split(items * width, slice(start * width, stop * width))

    def attention_shape(self, heads: int, kv_heads: int, head_size: int) -> AttentionShape:
        """This rank's share of a layer's heads. Raises `SetupError` if they cannot be divided evenly."""
        if heads % self.tp_size or (kv_heads % self.tp_size and self.tp_size % kv_heads):
            raise SetupError(
                f"The model's {heads} attention heads and {kv_heads} KV heads cannot be divided evenly "
                f"among {self.tp_size} ranks. Choose another --tensor-parallel."
            )
        return AttentionShape(heads // self.tp_size, max(kv_heads // self.tp_size, 1), head_size)

    def all_reduce(self, x: Tensor) -> Tensor:
        """Adds up every rank's `x`, in place."""
        if self.tp_size > 1:
            (_add_in_rank_order if x.is_cpu or self.reproducible else dist.all_reduce)(x)
        return x

    def all_gather(self, x: Tensor, dim: int) -> Tensor:
        """Every rank's `x`, concatenated along `dim`."""
        return x if self.tp_size == 1 else _concatenate_ranks(x, dim)


@wrap_torch_function(lambda x, dim: (x,))  # so that a CPU's graph records it as one call
def _concatenate_ranks(x: Tensor, dim: int) -> Tensor:
    return torch.cat(_gather(x), dim)


@wrap_torch_function(lambda x: (x,))  # likewise
def _add_in_rank_order(x: Tensor) -> None:
    """An all-reduce that gives a row the same bits in any batch.

    Gloo's and NCCL's own add the ranks in an order that depends on a number's place in the tensor.
    """
    first, *others = _gather(x)
    x.copy_(sum(others, start=first))


def _gather(x: Tensor) -> list[Tensor]:
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x)
    return parts
