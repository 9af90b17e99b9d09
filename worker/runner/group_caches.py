"""The tensors of each kind of cache group on one rank, and the layout in which their blocks travel between workers.

A block on the wire has the parts of all ranks, so workers of different parallel sizes can exchange it. Each class
copies this rank's part to or from `octets`, which is [blocks, a block's bytes on the wire].
"""

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from ..kv_cache.block_pool import BlockId
from ..kv_cache.spec import KVCacheSpec, LatentSpec, StateGroup
from ..models.tensor_parallel import TPGroup
from ..ops import LayerKV, Ops

Octets: TypeAlias = npt.NDArray[np.uint8]


class AttentionCache:
    """Keys and values. On the wire a block is [2, layers, kv_heads, block_size, head_size], keys first."""

    def __init__(
        self, ops: Ops, tp: TPGroup, spec: KVCacheSpec, layers: int, num_blocks: int, total_kv_heads: int
    ) -> None:
        self._ops, self._held = ops, tp.split(total_kv_heads).held
        self._wire_shape = 2, layers, total_kv_heads, spec.block_size, -1
        self.tensors = keys, values, self.layers = ops.empty_kv(layers, num_blocks, spec.kv_heads, spec.head_size)
        self._keys, self._values = keys.transpose(0, 1), values.transpose(0, 1)  # by block

    def read(self, blocks: list[BlockId], octets: Octets) -> None:
        own = torch.stack([each[block] for block in blocks for each in (self._keys, self._values)])
        _download(self._ops, own, self._own_heads(octets))

    def write(self, blocks: list[BlockId], octets: Octets) -> None:
        own = _upload(self._ops, self._own_heads(octets), self._keys.dtype)
        for block, (keys, values) in zip(blocks, own, strict=True):
            self._keys[block], self._values[block] = keys, values

    def _own_heads(self, octets: Octets) -> Octets:
        """A view: [blocks, 2, layers, this rank's heads, block_size, a head's bytes]"""
        return octets.reshape(len(octets), *self._wire_shape)[:, :, :, self._held]


class LatentCache:
    """One vector a token. On the wire a block is [layers, block_size, width], which the first rank supplies alone.

    A layer's keys and values are one tensor, [blocks, block_size, width].
    """

    def __init__(self, ops: Ops, tp: TPGroup, spec: LatentSpec, layers: int, num_blocks: int) -> None:
        self._ops, self._supplies = ops, tp.rank == 0
        dtype = torch.uint8 if spec.element_bytes == 1 else ops.kv_dtype  # FP8 is held as bytes, as keys and values are
        latents = torch.empty(layers, num_blocks, spec.block_size, spec.width, dtype=dtype, device=ops.device)
        self.layers = [LayerKV(each, each) for each in latents]
        self._by_block = latents.transpose(0, 1)

    def read(self, blocks: list[BlockId], octets: Octets) -> None:
        if self._supplies:
            _download(self._ops, torch.stack([self._by_block[block] for block in blocks]), octets)

    def write(self, blocks: list[BlockId], octets: Octets) -> None:
        for block, latents in zip(blocks, _upload(self._ops, octets, self._by_block.dtype), strict=True):
            self._by_block[block] = latents.view(self._by_block.shape[1:])


class StateCache:
    """Recurrent states. On the wire a slot is its tensors one after another, each [layers, rows, all ranks' columns].

    A layer's tensor is [slots, rows, this rank's columns].
    """

    def __init__(self, ops: Ops, tp: TPGroup, group: StateGroup, num_slots: int) -> None:
        self._ops, self._tp, self._specs = ops, tp, group.spec.tensors
        self._tensors = [
            torch.empty(
                [len(group.layers), num_slots, spec.rows, spec.own_columns],
                dtype=getattr(torch, spec.dtype),
                device=ops.device,
            )
            for spec in self._specs
        ]
        self.layers = {layer: tuple(each[at] for each in self._tensors) for at, layer in enumerate(group.layers)}

    def read(self, blocks: list[BlockId], octets: Octets) -> None:
        for own, wire in self._pieces(blocks, octets):
            _download(self._ops, own.contiguous(), wire)

    def write(self, blocks: list[BlockId], octets: Octets) -> None:
        for own, wire in self._pieces(blocks, octets):
            own.copy_(_upload(self._ops, wire, own.dtype))

    def _pieces(self, slots: list[BlockId], octets: Octets) -> Iterator[tuple[Tensor, Octets]]:
        """Each section of each layer, as views of the device's memory and of the wire's: [rows, this rank's columns]

        A state is large, so it is copied in these pieces and needs little memory on the way.
        """
        for slot, rest in zip(slots, octets, strict=True):
            for spec, tensor in zip(self._specs, self._tensors, strict=True):
                size = len(tensor) * spec.rows * spec.total_columns * spec.element_bytes
                own, wire, rest = tensor[:, slot], rest[:size].reshape(len(tensor), spec.rows, -1), rest[size:]
                for section in spec.sections:
                    columns = section.own_heads * section.width
                    split = self._tp.split(section.total_heads, section.width * spec.element_bytes)
                    yield from zip(own[..., :columns], wire[..., split.held], strict=True)
                    own, wire = own[..., columns:], wire[..., split.size :]


def _download(ops: Ops, tensor: Tensor, out: Octets) -> None:
    out[:] = ops.download(tensor)().view(torch.uint8).numpy().reshape(out.shape)


def _upload(ops: Ops, octets: Octets, dtype: torch.dtype) -> Tensor:
    return ops.upload(np.require(octets, requirements=["C", "W"])).view(dtype)
