"""One rank's KV tensors, and the layout in which their blocks travel between workers."""

import math
from collections.abc import Iterator

import numpy as np
import numpy.typing as npt
import torch

from ..kv_cache.block_pool import BlockId
from ..kv_cache.manager import BlockIds
from ..kv_cache.spec import KVCacheGroup, group_layers
from ..models.decoder import Decoder


class KVCache:
    """Owns the KV of every layer on this rank. Which block holds what is the business of `KVCacheManager`.

    On the wire a block is each group's part in turn, and a part is [2, layers, kv_heads, block_size, head_size], keys
    first. It has the heads of all ranks, so workers of different parallel sizes can exchange it.
    """

    def __init__(self, model: Decoder, num_blocks: int) -> None:
        """Each cache group gets `num_blocks` blocks."""
        self._ops = model.ops
        groups = group_layers(mixer.kv_cache_spec for mixer in model.mixers)
        self._groups = [_GroupCache(model, group, num_blocks) for group in groups]
        places = sorted((layer, g, at) for g, group in enumerate(groups) for at, layer in enumerate(group.layers))
        self.layer_groups = [group for _, group, _ in places]  # each layer's group
        self.layers = [self._groups[group].tensors.layers[at] for _, group, at in places]  # each layer's tensors
        self.block_bytes = sum(group.wire_bytes for group in self._groups)  # on the wire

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
        octets, start = np.frombuffer(wire, np.uint8).reshape(-1, self.block_bytes), 0
        for group, blocks in zip(self._groups, block_ids, strict=True):
            yield group, blocks, octets[:, start : start + group.wire_bytes]
            start += group.wire_bytes


class _GroupCache:
    """The tensors of one cache group's layers."""

    def __init__(self, model: Decoder, group: KVCacheGroup, num_blocks: int) -> None:
        self._ops, self._tp, spec = model.ops, model.tp, group.spec
        self._kv_heads, *others = {model.mixers[layer].total_kv_heads for layer in group.layers}
        assert not others, "A group's layers have one shape on the wire, and these differ in their KV heads."
        self._wire_shape = 2, len(group.layers), self._kv_heads, spec.block_size, spec.head_size
        self.wire_bytes = math.prod(self._wire_shape) * spec.element_bytes  # of one block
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
