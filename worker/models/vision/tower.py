"""What all vision towers share: a transformer over patches, which runs in pieces so that it holds up no step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple, TypeAlias

import torch
from PIL.Image import Image
from torch import Tensor

from ...ops import AttentionShape, Ops
from ...ops.arrays import Floats
from ...ops.cpu import CpuOps
from .attention import PagedPatchAttention, PatchAttention, TorchPatchAttention
from .layers import Block, Dense

ImageProcessor: TypeAlias = Any
"""One of transformers' image processors that work in Pillow and NumPy."""

Pieces: TypeAlias = Generator[int, None, Tensor]
"""Work that stops after each piece, yields that piece's FLOPs, and at its end returns a tensor."""


class Patches(NamedTuple):
    """The pixels behind one run of image tokens: a tile, or a whole image."""

    pixels: Floats  # [patches, numbers in a patch]
    columns: int  # of patches
    token_columns: int | None = None  # as in `PromptImage.columns`


class Tower(ABC):
    """A family's vision tower and its projector. A family's class sets these fields, and runs the blocks."""

    patches_per_token: int
    max_run_tokens: int  # the longest run that the image processor can give
    _projector_flops: int  # for one token

    def __init__(self, ops: Ops, embedding: Dense, blocks: list[Block], width: int, heads: int) -> None:
        self._ops, self._embedding, self._blocks, self._width = ops, embedding, blocks, width
        self._shape = AttentionShape(heads, heads, width // heads)

    @abstractmethod
    def preprocess(self, image: Image) -> list[Patches]:
        """The patches of each of an image's runs. This uses no device, so any thread may call it."""

    @abstractmethod
    def encode(self, patches: Patches) -> Pieces:
        """-> [1 + deepstack_layers, tokens, hidden_size]"""

    def flops(self, tokens: int) -> int:
        """The FLOPs of encoding a run of so many tokens, which is the sum of what its pieces yield."""
        patches = tokens * self.patches_per_token
        blocks = sum(block.qkv.flops + self._mixing_flops(block, patches) for block in self._blocks)
        return patches * (self._embedding.flops + blocks) + tokens * self._projector_flops

    def working_bytes(self, tokens: int) -> int:
        """What runs of so many tokens hold between pieces: their hidden states, queries, keys and values."""
        rotary_bytes = self._shape.head_size * torch.float32.itemsize
        return tokens * self.patches_per_token * (4 * self._width * self._ops.dtype.itemsize + rotary_bytes)

    def _embed(self, patches: Patches, positions: Callable[[slice], Tensor]) -> Pieces:
        """-> [patches, width]. `positions` gives the position embeddings of some rows."""
        x = torch.empty(len(patches.pixels), self._width, dtype=self._ops.dtype, device=self._ops.device)
        for rows in self._slices(len(x)):
            x[rows] = self._embedding(self._ops.upload(patches.pixels[rows]).to(x.dtype)) + positions(rows)
            yield (rows.stop - rows.start) * self._embedding.flops
        return x

    def _attention(self, cos_sin: Tensor) -> PatchAttention:
        kind = PagedPatchAttention if isinstance(self._ops, CpuOps) else TorchPatchAttention
        return kind(self._ops, self._shape, cos_sin)

    def _run_block(self, block: Block, x: Tensor, attention: PatchAttention) -> Iterator[int]:
        """Changes `x` in place, in pieces."""
        slices, queries = self._slices(len(x)), []
        for rows in slices:
            queries.append(attention.store(block.qkv(block.norm(part := x[rows])), rows))
            yield len(part) * block.qkv.flops
        for rows, own in zip(slices, queries, strict=True):
            part = x[rows].add_(block.output(attention.attend(own, rows)))
            part.add_(block.mlp(part))
            yield len(part) * self._mixing_flops(block, len(x))

    def _mixing_flops(self, block: Block, patches: int) -> int:
        """A block's FLOPs for one patch after `qkv`: attention, its output layer and the MLP."""
        return 4 * patches * self._width + block.output.flops + block.mlp.flops

    def _slices(self, rows: int) -> list[slice]:
        """The rows of each piece. They depend on nothing but the kind of device, so neither do the result's bits."""
        size = self._ops.default_step_tokens
        return [slice(first, min(first + size, rows)) for first in range(0, rows, size)]
