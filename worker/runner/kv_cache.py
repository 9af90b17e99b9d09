"""One rank's KV tensors and recurrent states, for all the cache groups of a model."""

from collections.abc import Iterator
from typing import cast

import numpy as np
from msgspec import structs
from torch import Tensor

from ..engine.step import Limits
from ..kv_cache.allocation import BlockIds
from ..kv_cache.block_pool import BlockId
from ..kv_cache.spec import KVCacheGroup, KVCacheSpec, LayerSpec, PagedSpec, StateGroup, group_layers, group_states
from ..models.decoder import Decoder
from ..models.layers.attention import Attention
from .group_caches import AttentionCache, LatentCache, Octets, StateCache

_GroupCache = AttentionCache | LatentCache | StateCache


def cache_groups(model: Decoder) -> list[KVCacheGroup]:
    """The groups that have block tables.

    Layers are grouped by the heads of all ranks too, so that the groups are the same at any parallel size.
    """
    own = [mixer.kv_cache_spec for mixer in model.mixers]
    return [KVCacheGroup(cast(PagedSpec, own[each.layers[0]]), each.layers) for each in group_layers(_whole(model))]


def state_group(model: Decoder) -> StateGroup | None:
    return group_states([mixer.kv_cache_spec for mixer in model.mixers])


def with_groups(limits: Limits, model: Decoder) -> Limits:
    """The limits, with what the scheduler must know of this model's cache groups.

    If it has recurrent layers and the limits name no slots, there is one for each sequence and one more.
    """
    windows = tuple(group.spec.window for group in cache_groups(model))
    state_slots = (limits.state_slots or limits.sequences + 1) if state_group(model) else 0
    return structs.replace(limits, windows=windows, wire_bytes=wire_bytes(model), state_slots=state_slots)


def wire_bytes(model: Decoder) -> tuple[int, ...]:
    """The size on the wire of a block of each group, and last that of a state if the model has one."""
    sizes = [group.block_bytes for group in group_layers(_whole(model))]
    if states := state_group(model):
        layer_bytes = sum(each.rows * each.total_columns * each.element_bytes for each in states.spec.tensors)
        sizes.append(len(states.layers) * layer_bytes)
    return tuple(sizes)


class KVCache:
    """Owns the KV and the states of every layer on this rank. What a block holds is the business of `KVCacheManager`.

    In a copy, the state slots count as the blocks of one more group, which comes last.
    """

    def __init__(self, model: Decoder, group_blocks: list[int], state_slots: int = 0) -> None:
        """`group_blocks` has the number of blocks for each of `cache_groups`."""
        self._ops, self._wire_bytes = model.ops, wire_bytes(model)
        self.groups = groups = cache_groups(model)
        assert len(groups) == len(group_blocks), "The limits lack this model's cache groups. See `with_groups`."
        paged = [_paged_cache(model, *each) for each in zip(groups, group_blocks, strict=True)]
        own = {layer: (g, at) for g, group in enumerate(groups) for at, layer in enumerate(group.layers)}
        # The entry of a layer that reads another's KV, or that has a state, only fills its place.
        places = [own.get(layer, (0, 0)) for layer in range(len(model.mixers))]
        self.layer_groups = [group for group, _ in places]  # each layer's group
        self.layers = [paged[group].layers[at] for group, at in places]  # each layer's tensors
        self.states: dict[int, tuple[Tensor, ...]] = {}  # by layer, for the recurrent ones
        self.block_bytes = sum(self._wire_bytes[: len(groups)])  # on the wire, of a block of each of `groups`
        self._groups: list[_GroupCache] = [*paged]
        if states := state_group(model):
            self._groups.append(cache := StateCache(model.ops, model.tp, states, state_slots))
            self.states = cache.layers

    def read_blocks(self, block_ids: BlockIds, out: memoryview) -> None:
        """Copies this rank's part of the blocks to its places in `out`."""
        with self._ops.copy_stream():
            for cache, blocks, octets in self._by_group(block_ids, out):
                cache.read(blocks, octets)

    def write_blocks(self, block_ids: BlockIds, contents: memoryview) -> None:
        """Stores this rank's part of what any worker's `read_blocks` gave."""
        with self._ops.copy_stream():
            for cache, blocks, octets in self._by_group(block_ids, contents):
                cache.write(blocks, octets)

    def _by_group(self, block_ids: BlockIds, wire: memoryview) -> Iterator[tuple[_GroupCache, list[BlockId], Octets]]:
        octets, end = np.frombuffer(wire, np.uint8), 0
        for cache, size, blocks in zip(self._groups, self._wire_bytes, block_ids, strict=True):
            if blocks:
                start, end = end, end + len(blocks) * size
                yield cache, blocks, octets[start:end].reshape(len(blocks), size)


def _whole(model: Decoder) -> list[LayerSpec | None]:
    """Each layer's spec, with the KV heads of all ranks in place of this rank's."""
    return [
        structs.replace(spec, kv_heads=cast(Attention, mixer).total_kv_heads)
        if isinstance(spec := mixer.kv_cache_spec, KVCacheSpec)
        else spec
        for mixer in model.mixers
    ]


def _paged_cache(model: Decoder, group: KVCacheGroup, num_blocks: int) -> AttentionCache | LatentCache:
    if isinstance(group.spec, KVCacheSpec):
        total_kv_heads = cast(Attention, model.mixers[group.layers[0]]).total_kv_heads
        return AttentionCache(model.ops, model.tp, group.spec, len(group.layers), num_blocks, total_kv_heads)
    return LatentCache(model.ops, model.tp, group.spec, len(group.layers), num_blocks)
