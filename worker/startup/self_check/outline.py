"""Builds a model without reading its matrices, and a small engine over it, on `Ops` that supply the numbers."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, cat
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ....protocol.blocks import BLOCK_SIZE
from ....protocol.model import ModelCard
from ...engine.engine import Engine
from ...engine.step import Limits
from ...models.decoder import Decoder
from ...models.tensor_parallel import TPGroup
from ...ops import Ops
from ...runner.adapter_pool import AdapterPool
from ...runner.kv_cache import with_groups
from ...runner.model_runner import ModelRunner
from ...runner.native_backend import NativeBackend
from ..model_source import ModelSource
from .lora_step import random_adapter

_LIMITS = Limits(blocks=16, model_len=64, sequences=4, step_tokens=16)


def build_outline(source: ModelSource, ops: Ops, tp_size: int, rank: int = 0) -> Decoder:
    """One rank's share of the model. `ops` is given each matrix on the `meta` device."""
    with _PromoteToMeta():
        return source._replace(checkpoint=source.checkpoint.outline()).build(ops, _LoneRank(rank, tp_size))


def small_engine(model: Decoder, has_adapters: bool = False) -> Engine:
    """An engine with room for a few short requests. If it `has_adapters`, any name stands for a random one."""
    limits = with_groups(_LIMITS, model)
    pool = AdapterPool(model, 2, 2, partial(random_adapter, model.lora_sites.shapes)) if has_adapters else None
    runner = ModelRunner(NativeBackend(model, limits, adapters=pool), limits)
    card = ModelCard(
        "self-check", BLOCK_SIZE, model.config.vocab_size, limits.model_len, lora=pool.support if pool else None
    )
    return Engine(card, limits, runner, runner.block_bytes, pool.load if pool else None)


class _LoneRank(TPGroup, frozen=True):
    """A rank that has no peers, and takes their results to be the same as its own."""

    def all_reduce(self, x: Tensor) -> Tensor:
        return x

    def all_gather(self, x: Tensor, dim: int) -> Tensor:
        return cat([x] * self.tp_size, dim)


class _PromoteToMeta(TorchFunctionMode):
    """Lets a matrix on the `meta` device be combined with a vector that has been read. The result is on `meta` too."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(isinstance(each, Tensor) and each.is_meta for each in tree_leaves((args, kwargs))):
            args, kwargs = tree_map_only(Tensor, lambda each: each.to("meta"), (args, kwargs))
        return func(*args, **kwargs or {})
