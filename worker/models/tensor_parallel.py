"""One rank's share of a tensor-parallel model, and the collectives that join the shares."""

import torch
import torch.distributed as dist
from msgspec import Struct
from torch import Tensor
from torch.overrides import wrap_torch_function

from ...protocol.errors import SetupError
from ..ops import AttentionShape


class TPGroup(Struct, frozen=True):
    """The default is the whole model, and needs no process group."""

    rank: int = 0
    ranks: int = 1

    def part(self, items: int, width: int = 1) -> slice:
        """This rank's run of `items`, each `width` wide. With fewer items than ranks, neighbours share one."""
        start = items * self.rank // self.ranks
        return slice(start * width, max(items * (self.rank + 1) // self.ranks, start + 1) * width)

    def attention_shape(self, layers: int, heads: int, kv_heads: int, head_size: int) -> AttentionShape:
        if heads % self.ranks or (kv_heads % self.ranks and self.ranks % kv_heads):
            raise SetupError(
                f"The model's {heads} attention heads and {kv_heads} KV heads cannot be divided evenly "
                f"among {self.ranks} ranks. Choose another --tensor-parallel."
            )
        return AttentionShape(layers, heads // self.ranks, max(kv_heads // self.ranks, 1), head_size)

    def sum(self, x: Tensor) -> Tensor:
        """Adds up every rank's `x`, in place."""
        if self.ranks > 1:
            (_add_in_rank_order if x.is_cpu else dist.all_reduce)(x)
        return x

    def join(self, x: Tensor, dim: int) -> Tensor:
        """Every rank's `x`, side by side."""
        if self.ranks == 1:
            return x
        parts = [torch.empty_like(x) for _ in range(self.ranks)]
        dist.all_gather(parts, x)
        return torch.cat(parts, dim)


@wrap_torch_function(lambda x: (x,))  # so that a tape records it as one call
def _add_in_rank_order(x: Tensor) -> None:
    """Gloo's own sum takes the ranks in an order that depends on a number's place in the batch, and so do its bits."""
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x)
    x.copy_(sum(parts[1:], start=parts[0]))
