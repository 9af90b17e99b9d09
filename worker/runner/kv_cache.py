"""One rank's KV tensors, and the layout in which their blocks travel between workers."""

from collections.abc import Iterator

import numpy as np
import numpy.typing as npt
import torch
from msgspec import structs

from ..engine.step import Limits
from ..kv_cache.block_pool import BlockId
from ..kv_cache.manager import BlockIds
from ..kv_cache.spec import KVCacheGroup, group_layers
from ..models.decoder import Decoder


def cache_groups(model: Decoder) -> list[KVCacheGroup]:
    """Layers are grouped by the heads of all ranks too, so that the groups are the same at any parallel size."""
    whole = [
        mixer.kv_cache_spec and structs.replace(mixer.kv_cache_spec, kv_heads=mixer.total_kv_heads)
        for mixer in model.mixers
    ]
    return [
        KVCacheGroup(spec, group.layers)
        for group in group_layers(whole)
        if (spec := model.mixers[group.layers[0]].kv_cache_spec)
    ]


def with_groups(limits: Limits, model: Decoder) -> Limits:
    """The limits, with what the scheduler must know of this model's cache groups."""
    groups = cache_groups(model)
    wire_bytes = tuple(_wire_bytes(model, group) for group in groups)
    return structs.replace(limits, windows=tuple(group.spec.window for group in groups), wire_bytes=wire_bytes)


class KVCache:
    """Owns the KV of every layer on this rank. Which block holds what is the business of `KVCacheManager`.

    On the wire a group's block is [2, layers, kv_heads, block_size, head_size], keys first. It has the heads of all
    ranks, so workers of different parallel sizes can exchange it.
    """

    def __init__(self, model: Decoder, group_blocks: list[int]) -> None:
        """`group_blocks` has the number of blocks for each cache group."""
        self._ops = model.ops
        self.groups = groups = cache_groups(model)
        assert len(groups) == len(group_blocks), "The limits lack this model's cache groups. See `with_groups`."
        self._groups = [_GroupCache(model, *each) for each in zip(groups, group_blocks, strict=True)]
        own = {layer: (g, at) for g, group in enumerate(groups) for at, layer in enumerate(group.layers)}
        # A layer with no KV of its own looks up the layer that it reads, so its entry only fills its place.
        places = [own.get(layer, (0, 0)) for layer in range(len(model.mixers))]
        self.layer_groups = [group for group, _ in places]  # each layer's group
        self.layers = [self._groups[group].tensors.layers[at] for group, at in places]  # each layer's tensors
        self.block_bytes = sum(group.wire_bytes for group in self._groups)  # on the wire, of a block of every group

    def read_blocks(self, block_ids: BlockIds, out: memoryview) -> None:
        """Copies this rank's heads of the blocks to their places in `out`."""
        with self._ops.copy_stream():
            for group, blocks, octets in self._by_group(block_ids, out):
                group.read(blocks, octets)

    def write_blocks(self, block_ids: BlockIds, contents: memoryview) -> None:
        """Stores this rank's heads of what any worker's `read_blocks` gave."""
        with self._ops.copy_stream():
            for group, blocks, octets in self._by_group(block_ids, contents):
                group.write(blocks, octets)

    def _by_group(
        self, block_ids: BlockIds, wire: memoryview
    ) -> Iterator[tuple["_GroupCache", list[BlockId], npt.NDArray[np.uint8]]]:
        octets, end = np.frombuffer(wire, np.uint8), 0
        for group, blocks in zip(self._groups, block_ids, strict=True):
            if blocks:
                start, end = end, end + len(blocks) * group.wire_bytes
                yield group, blocks, octets[start:end].reshape(len(blocks), group.wire_bytes)


def _wire_bytes(model: Decoder, group: KVCacheGroup) -> int:
    return group.block_bytes // group.spec.kv_heads * model.mixers[group.layers[0]].total_kv_heads


class _GroupCache:
    """The tensors of one cache group's layers."""

    def __init__(self, model: Decoder, group: KVCacheGroup, num_blocks: int) -> None:
        self._ops, self._tp, spec = model.ops, model.tp, group.spec
        self._kv_heads = model.mixers[group.layers[0]].total_kv_heads
        self._wire_shape = 2, len(group.layers), self._kv_heads, spec.block_size, spec.head_size
        self.wire_bytes = _wire_bytes(model, group)  # of one block
        self.tensors = self._ops.empty_kv(len(group.layers), num_blocks, spec.kv_heads, spec.head_size)
        self._keys, self._values = self.tensors.keys.transpose(0, 1), self.tensors.values.transpose(0, 1)  # by block

    def read(self, blocks: list[BlockId], octets: npt.NDArray[np.uint8]) -> None:
        """Copies this rank's heads of these blocks to the host. octets: [blocks, wire_bytes]"""
        own = torch.stack([each[block] for block in blocks for each in (self._keys, self._values)])
        heads = self._own_heads(octets)
        heads[:] = self._ops.download(own)().view(torch.uint8).numpy().reshape(heads.shape)

    def write(self, blocks: list[BlockId], octets: npt.NDArray[np.uint8]) -> None:
        """Stores this rank's heads of these blocks. octets: [blocks, wire_bytes]"""
        own = self._ops.upload(np.require(self._own_heads(octets), requirements=["C", "W"])).view(self._keys.dtype)
        for block, (keys, values) in zip(blocks, own, strict=True):
            self._keys[block], self._values[block] = keys, values

    def _own_heads(self, octets: npt.NDArray[np.uint8]) -> npt.NDArray[np.uint8]:
        """A view: [blocks, 2, layers, this rank's heads, block_size, a head's bytes]"""
        return octets.reshape(len(octets), *self._wire_shape[:-1], -1)[:, :, :, self._tp.split(self._kv_heads).held]
