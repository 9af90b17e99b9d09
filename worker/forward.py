"""Lays a step's chunks out as rows on the device, and runs the decoder over them."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from .models.decoder import Decoder
from .ops import BLOCK_SIZE, Batch
from .step import Chunk, Join, Limits


class Forward:
    """Holds the KV and each slot's block table. Rows that pad a batch use a spare slot and a spare block."""

    def __init__(self, decoder: Decoder, limits: Limits) -> None:
        self._decoder = decoder
        self._ops = ops = decoder.ops
        self.kv = ops.paged_attention(decoder.attention_shape, limits.blocks + 1)
        self._rotations = decoder.config.rotations(limits.model_len).to(ops.device)
        self._padding = (0, True, 0, limits.sequences, limits.blocks)
        zeros = partial(torch.zeros, dtype=torch.int32, device=ops.device)
        self._tables = zeros(limits.sequences + 1, -(-limits.model_len // BLOCK_SIZE))
        self.latest_tokens = zeros(limits.sequences + 1)
        """What each slot drew last. A step reads it there, so it can start before the host has seen the token."""

        sizes = [size for size in ops.graph_sizes if size < limits.sequences]
        sizes += ops.graph_sizes[len(sizes) : len(sizes) + 1]
        self._inputs = {size: self._upload_rows([self._padding] * size).clone() for size in sizes}
        # Largest first, so that the others can reuse its memory.
        self._graphs = {
            size: ops.capture(partial(self._run, rows, torch.arange(size + 1, device=ops.device).int(), size))
            for size, rows in reversed(self._inputs.items())
        }

    def join(self, join: Join) -> None:
        self._tables[join.slot, : len(join.blocks)] = self._ops.upload(np.array(join.blocks, np.int32))

    def __call__(self, chunks: list[Chunk]) -> Tensor:
        """The hidden states of the chunks' tokens, perhaps followed by padding. Chunks of one token come first."""
        rows: list[tuple[int, ...]] = []
        tiles: list[int] = []
        for chunk in chunks:
            tiles += range(len(rows), len(rows) + chunk.end - chunk.start, self.kv.tile_tokens)
            known, first_block = chunk.tokens is not None, chunk.start // BLOCK_SIZE
            for position, token in enumerate(chunk.tokens or [0], chunk.start):
                rows.append((token, known, position, chunk.slot, chunk.blocks[position // BLOCK_SIZE - first_block]))

        if len(rows) == len(chunks) and (size := next((size for size in self._inputs if size >= len(rows)), None)):
            self._inputs[size].copy_(self._upload_rows(rows + [self._padding] * (size - len(rows))))
            return self._graphs[size]()
        singles = sum(chunk.end - chunk.start == 1 for chunk in chunks)
        return self._run(self._upload_rows(rows), self._ops.upload(np.array([*tiles, len(rows)], np.int32)), singles)

    def _upload_rows(self, rows: list[tuple[int, ...]]) -> Tensor:
        """[5, rows]: the token, whether it is known, its position, its slot and its block."""
        return self._ops.upload(np.array(rows, np.int32).T.copy())

    def _run(self, rows: Tensor, tiles: Tensor, singles: int) -> Tensor:
        tokens, known, positions, slots, blocks = rows.unbind()
        self._tables[slots, positions // BLOCK_SIZE] = blocks
        tokens = torch.where(known.bool(), tokens, self.latest_tokens[slots])
        batch = Batch(positions, slots, blocks, tiles, singles, self._tables)
        return self._decoder(tokens, batch, self._rotations, self.kv)
