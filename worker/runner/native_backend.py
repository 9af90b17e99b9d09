"""Lays a step's chunks out as rows on the device, and runs the decoder over them."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...protocol.blocks import BLOCK_SIZE
from ..engine.step import Chunk, Limits, SchedulerOutput
from ..kv_cache.manager import BlockIds
from ..models.decoder import Decoder
from ..ops import AttentionMetadata


class NativeBackend:
    """Holds the KV and each slot's block table. Rows that pad a batch use a spare slot and a spare block."""

    def __init__(self, decoder: Decoder, limits: Limits) -> None:
        self._decoder = decoder
        self.ops = ops = decoder.ops
        self.vocab_size = decoder.config.vocab_size
        self.lookahead = ops.lookahead
        # A block on the wire, whatever the sharding: keys and values, by layer and head.
        self._block_shape = 2, decoder.config.layers, decoder.config.kv_heads, BLOCK_SIZE, decoder.config.head_size
        self.block_bytes = torch.Size(self._block_shape).numel() * ops.dtype.itemsize
        self.kv = ops.paged_attention(decoder.attention_shape, limits.blocks + 1)
        self._rotations = decoder.config.rotations(limits.model_len).to(ops.device)
        self._padding = (0, True, 0, limits.sequences, limits.blocks)  # a row, as in `_upload_rows`
        zeros = partial(torch.zeros, dtype=torch.int32, device=ops.device)
        self._tables = zeros(limits.sequences + 1, -(-limits.model_len // BLOCK_SIZE))
        self._tables[limits.sequences].fill_(limits.blocks)
        self.latest_tokens = zeros(limits.sequences + 1)

        # The sizes up to the first that holds the largest decoding step.
        sizes = [size for size in ops.graph_sizes if size < max(limits.sequences, 1 + limits.drafts)]
        sizes += ops.graph_sizes[len(sizes) : len(sizes) + 1]
        self._inputs = {size: self._upload_rows([self._padding] * size).clone() for size in sizes}
        # Largest first, so that the others can reuse its memory.
        self._graphs = {
            size: ops.capture(partial(self._run, rows, torch.arange(size + 1, device=ops.device).int(), size))
            for size, rows in reversed(self._inputs.items())
        }

    def update_states(self, step: SchedulerOutput) -> None:
        for new in step.new_requests:
            self._tables[new.req_index, : len(new.block_ids[0])] = self.ops.upload(np.array(new.block_ids[0], np.int32))

    def rows(self, chunk: Chunk) -> int:
        return chunk.end - chunk.start

    def __call__(self, chunks: list[Chunk]) -> Tensor:
        """The hidden states of the chunks' tokens, perhaps followed by padding. Chunks of one token come first."""
        rows: list[tuple[int, ...]] = []
        tiles: list[int] = []
        opened: list[tuple[int, int, int]] = []  # entries for the tables; most steps of a lone sequence have none
        for chunk in chunks:
            tiles += range(len(rows), len(rows) + chunk.end - chunk.start, self.kv.tile_tokens)
            known, first_block = chunk.tokens is not None, chunk.start // BLOCK_SIZE
            for position, token in enumerate(chunk.tokens or [0], chunk.start):
                block = chunk.block_ids[0][position // BLOCK_SIZE - first_block]
                rows.append((token, known, position, chunk.req_index, block))
                if position % BLOCK_SIZE == 0:
                    opened.append((chunk.req_index, position // BLOCK_SIZE, block))
        if opened:
            slots, places, blocks = self.ops.upload(np.array(opened, np.int32)).unbind(1)
            self._tables[slots, places] = blocks

        # In a graph every row is a tile. That suits guesses too, since a layer stores all its KV before it attends.
        size = next((size for size in self._inputs if size >= len(rows)), None)
        if size and all(chunk.is_decode for chunk in chunks):
            self._inputs[size].copy_(self._upload_rows(rows + [self._padding] * (size - len(rows))))
            return self._graphs[size]()
        singles = sum(chunk.end - chunk.start == 1 for chunk in chunks)
        return self._run(self._upload_rows(rows), self.ops.upload(np.array([*tiles, len(rows)], np.int32)), singles)

    def logits(self, rows: Tensor) -> Tensor:
        return self._decoder.logits(rows)

    def read_blocks(self, block_ids: BlockIds) -> Callable[[], memoryview]:
        (blocks,) = block_ids
        indices, kv, shard = self.ops.upload(np.array(blocks)), self.kv, self._decoder.shard
        own = torch.stack([each.transpose(0, 1).index_select(0, indices) for each in (kv.keys, kv.values)], dim=1)
        copies = max(shard.ranks // self._decoder.config.kv_heads, 1)  # of each head, where ranks outnumber them
        wait = self.ops.download(shard.join(own.contiguous(), dim=3)[:, :, :, ::copies].contiguous())
        return lambda: wait().view(torch.uint8).flatten().numpy().data

    def write_blocks(self, block_ids: BlockIds, contents: memoryview) -> None:
        (blocks,) = block_ids
        indices, kv = self.ops.upload(np.array(blocks)), self.kv
        heads = self._decoder.shard.part(self._decoder.config.kv_heads)
        octets = np.frombuffer(contents, np.uint8).reshape(len(blocks), *self._block_shape[:-1], -1)
        keys, values = self.ops.upload(octets[:, :, :, heads].copy()).view(self.ops.dtype).unbind(1)
        kv.keys.transpose(0, 1)[indices], kv.values.transpose(0, 1)[indices] = keys, values

    def _upload_rows(self, rows: list[tuple[int, ...]]) -> Tensor:
        """[5, rows]: the token, whether it is known, its position, its slot and its block."""
        return self.ops.upload(np.array(rows, np.int32).T.copy())

    def _run(self, rows: Tensor, tiles: Tensor, singles: int) -> Tensor:
        tokens, known, positions, slots, blocks = rows.unbind()
        if self.lookahead:
            tokens = torch.where(known.bool(), tokens, self.latest_tokens[slots])
        batch = AttentionMetadata(positions, slots, blocks, tiles, singles, self._tables)
        return self._decoder(tokens, batch, self._rotations, self.kv)
