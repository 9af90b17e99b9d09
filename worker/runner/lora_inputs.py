"""Which adapter each row of a step uses, as arrays on the device."""

import numpy as np
import torch

from ..engine.step import NewRequestData
from ..ops import Ops
from ..ops.arrays import Ints
from ..ops.lora import NO_ADAPTER, TILE_WIDTH, LoraBatch, most_tiles, plan_tiles
from .adapter_pool import AdapterPool


class LoraRows:
    """The tiles of one batch of rows. Its tensor never moves, so graphs can replay over it."""

    def __init__(self, ops: Ops, pool: AdapterPool, request_slots: Ints, max_rows: int) -> None:
        self._ops, self._pool, self._request_slots = ops, pool, request_slots
        self._tiles = torch.zeros(self._most_tiles(max_rows), TILE_WIDTH, dtype=torch.int32, device=ops.device)
        self.has_adapters = False

    def fill(self, req_indices: Ints, size: int) -> None:
        """Lays out rows that belong to these requests, in a batch that is padded to `size`."""
        row_slots, had_adapters = self._request_slots[req_indices], self.has_adapters
        self.has_adapters = bool((row_slots != NO_ADAPTER).any())
        if self.has_adapters:
            tiles = self._tiles[: self._most_tiles(size)]
            tiles.copy_(self._ops.upload(plan_tiles(row_slots, len(tiles))))
        elif had_adapters:
            self._tiles.zero_()

    def read(self, size: int) -> LoraBatch:
        pool = self._pool
        return LoraBatch(pool.factors, pool.places, self._tiles[: self._most_tiles(size)], pool.max_rank)

    def _most_tiles(self, rows: int) -> int:
        return most_tiles(rows, self._pool.support.slots)


class LoraInputs:
    """The slot of each request, and the tiles of a step's two batches: its tokens, and its rows of logits."""

    def __init__(self, ops: Ops, pool: AdapterPool, sequences: int, max_rows: int) -> None:
        self._request_slots = np.full(sequences, NO_ADAPTER, np.int32)
        self.tokens, self.logits = (LoraRows(ops, pool, self._request_slots, max_rows) for _ in range(2))

    def add_requests(self, new_requests: list[NewRequestData]) -> None:
        for new in new_requests:
            self._request_slots[new.req_index] = NO_ADAPTER if new.adapter_slot is None else new.adapter_slot
