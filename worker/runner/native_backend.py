"""Runs a step's chunks through a native model as one batch, replaying a graph if all of them decode."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..engine.step import Chunk, Limits, SchedulerOutput
from ..kv_cache.manager import BlockIds
from ..models.batch import ForwardBatch
from ..models.decoder import Decoder
from ..ops import AttentionMetadata
from .input_batch import InputBatch
from .kv_cache import KVCache


class NativeBackend:
    """The `ModelBackend` of a native model: one rank's weights, KV cache, input arrays and graphs."""

    def __init__(self, model: Decoder, limits: Limits) -> None:
        self._model = model
        self.ops = ops = model.ops
        self.vocab_size = model.config.vocab_size
        self.lookahead = ops.lookahead
        # The KV cache and `latest_tokens` each have a spare entry, for the rows that pad a batch.
        self._kv_cache = KVCache(model, limits.blocks + 1)
        self.latest_tokens = torch.zeros(limits.sequences + 1, dtype=torch.int32, device=ops.device)
        self.block_bytes = self._kv_cache.block_bytes
        self._inputs = InputBatch(ops, limits)
        self._cos_sin_cache = model.config.cos_sin_cache(limits.model_len).to(ops.device)
        self._tile_tokens = min(mixer.tile_tokens for mixer in model.mixers)

        # The sizes up to the first that holds the largest decoding step.
        sizes = [size for size in ops.graph_sizes if size < max(limits.sequences, 1 + limits.drafts)]
        sizes += ops.graph_sizes[len(sizes) : len(sizes) + 1]
        self._graph_rows = {size: self._inputs.upload(size).clone() for size in sizes}
        # Largest first, so that the others can reuse its memory.
        self._graphs = {
            size: ops.capture(partial(self._forward, rows, torch.arange(size + 1, device=ops.device).int(), size))
            for size, rows in reversed(self._graph_rows.items())
        }

    def update_states(self, step: SchedulerOutput) -> None:
        for new in step.new_requests:
            self._inputs.add_request(new)

    def rows(self, chunk: Chunk) -> int:
        return chunk.end - chunk.start

    def __call__(self, chunks: list[Chunk]) -> Tensor:
        """The hidden states of the chunks' tokens, perhaps followed by padding. Chunks of one token come first."""
        inputs = self._inputs
        inputs.fill(chunks)
        # In a graph every row is a tile. That suits drafts too, since a layer stores all its KV before it attends.
        size = next((size for size in self._graph_rows if size >= inputs.num_rows), None)
        if size and all(chunk.is_decode for chunk in chunks):
            self._graph_rows[size].copy_(inputs.upload(size))
            return self._graphs[size]()
        num_decodes = sum(chunk.end - chunk.start == 1 for chunk in chunks)
        return self._forward(inputs.upload(inputs.num_rows), self._tiles(chunks), num_decodes)

    def logits(self, rows: Tensor) -> Tensor:
        return self._model.logits(rows)

    def read_blocks(self, block_ids: BlockIds) -> Callable[[], memoryview]:
        return self._kv_cache.read_blocks(block_ids)

    def write_blocks(self, block_ids: BlockIds, contents: memoryview) -> None:
        self._kv_cache.write_blocks(block_ids, contents)

    def _tiles(self, chunks: list[Chunk]) -> Tensor:
        """Cuts each chunk's rows into tiles, as `AttentionMetadata.tiles` lists them."""
        starts: list[int] = []
        end = 0
        for chunk in chunks:
            start, end = end, end + chunk.end - chunk.start
            starts += range(start, end, self._tile_tokens)
        return self.ops.upload(np.array([*starts, end], np.int32))

    def _forward(self, rows: Tensor, tiles: Tensor, num_decodes: int) -> Tensor:
        """Runs the model on rows from `InputBatch.upload`. This is the function that a graph captures."""
        tokens, known, positions, req_indices, *group_blocks = rows.unbind()
        if self.lookahead:
            tokens = torch.where(known.bool(), tokens, self.latest_tokens[req_indices])
        by_group = [
            AttentionMetadata(positions, req_indices, blocks, tiles, num_decodes, block_tables)
            for blocks, block_tables in zip(group_blocks, self._inputs.block_tables, strict=True)
        ]
        by_layer = [by_group[group] for group in self._kv_cache.layer_groups]
        return self._model(ForwardBatch(tokens, self._cos_sin_cache, by_layer, self._kv_cache.layers))
