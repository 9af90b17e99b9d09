"""Fetches KV from peers, and reads it out for them. However a fetch ends, its sequence computes what is missing."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from ...protocol.blocks import BlockHash
from ...protocol.generation import AttemptId
from ..engine.loop import EngineLoop
from ..engine.scheduler import KVLoadRequest
from .transport import KVPayload, KVTransport

CHUNK_BYTES = 4 << 20
CHUNKS_IN_FLIGHT = 4
LEAST_PATIENCE_S = 10.0


class _Move(NamedTuple):
    blocks: int
    began_s: float  # when the peer got to it
    arrived_s: float


class KVConnector:
    def __init__(self, loop: EngineLoop, connect: Callable[[str], KVTransport]) -> None:
        self._loop = loop
        self._engine = loop.engine
        self._connect = connect
        self._fetches: dict[AttemptId, asyncio.Task[None]] = {}
        self._waiter = ThreadPoolExecutor(1, "blocks")  # one thread, so that replies keep their order
        self.last_read_s = 0.0

    async def read(self, hashes: list[BlockHash]) -> KVPayload:
        self.last_read_s = asked_s = time.monotonic()
        copying = self._loop.copy(lambda: (time.monotonic(), self._engine.read(hashes)))
        began_s, wait = await asyncio.wrap_future(copying)
        return KVPayload(await asyncio.wrap_future(self._waiter.submit(wait)), began_s - asked_s)

    def start(self, want: KVLoadRequest) -> None:
        self._fetches[want.attempt] = asyncio.create_task(self._fetch(want))

    def abandon(self, attempt: AttemptId) -> None:
        if task := self._fetches.pop(attempt, None):
            task.cancel()

    async def _fetch(self, want: KVLoadRequest) -> None:
        pace, block_size = self._engine.pace, self._engine.card.block_size
        tokens = len(want.hashes) * block_size
        # Twice a recompute, so a fetch that runs out of time is sure to be recorded as not paying.
        patience_s = max(LEAST_PATIENCE_S, 2 * pace.prefill_s(tokens))
        try:
            with contextlib.closing(self._connect(want.address)) as source:
                moves = await asyncio.wait_for(self._pull(source, want), patience_s)
            if moves := [move for move in moves if move.blocks]:
                # The waits for a step at either end are left out, or a short fetch would make any link look slow.
                duration_s = moves[-1].arrived_s - moves[0].began_s
                pace.fetch_tokens_per_s.add(sum(move.blocks for move in moves) * block_size, duration_s)
        except TimeoutError:
            pace.fetch_tokens_per_s.add(tokens, patience_s)
        finally:
            self._loop.end_fetch(want.attempt)

    async def _pull(self, source: KVTransport, want: KVLoadRequest) -> list[_Move]:
        """Moves chunks until one falls short."""
        size = max(CHUNK_BYTES // self._engine.block_bytes, 1)
        moves: list[asyncio.Task[_Move]] = []
        async with asyncio.TaskGroup() as group:
            for start in range(0, len(want.hashes), size):
                if len(moves) >= CHUNKS_IN_FLIGHT and (await moves[-CHUNKS_IN_FLIGHT]).blocks < size:
                    break
                moves.append(group.create_task(self._move(source, want.attempt, want.hashes[start : start + size])))
        return [move.result() for move in moves]

    async def _move(self, source: KVTransport, attempt: AttemptId, hashes: list[BlockHash]) -> _Move:
        asked_s = time.monotonic()
        contents, queued_s = await source.read(hashes)
        arrived_s = time.monotonic()
        blocks = await asyncio.wrap_future(self._loop.copy(lambda: self._engine.write(attempt, hashes, contents)))
        return _Move(blocks, asked_s + queued_s, arrived_s)
