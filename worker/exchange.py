"""Fetches KV from peers, and reads it out for them. However a fetch ends, its sequence computes what is missing."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from ..protocol.blocks import BlockHash
from ..protocol.generation import AttemptId
from .loop import EngineLoop
from .scheduler import Want
from .transport import Source

CHUNK_BYTES = 4 << 20
CHUNKS_IN_FLIGHT = 4
LEAST_PATIENCE_S = 10.0


class Exchange:
    def __init__(self, loop: EngineLoop, connect: Callable[[str], Source]) -> None:
        self._loop = loop
        self._engine = loop.engine
        self._connect = connect
        self._fetches: dict[AttemptId, asyncio.Task[None]] = {}
        self._waiter = ThreadPoolExecutor(1, "blocks")  # one thread, so that replies keep their order
        self.last_read_s = 0.0

    async def read(self, hashes: list[BlockHash]) -> memoryview:
        self.last_read_s = time.monotonic()
        wait = await asyncio.wrap_future(self._loop.copy(lambda: self._engine.read(hashes)))
        return await asyncio.wrap_future(self._waiter.submit(wait))

    def start(self, want: Want) -> None:
        self._fetches[want.attempt] = asyncio.create_task(self._fetch(want))

    def abandon(self, attempt: AttemptId) -> None:
        if task := self._fetches.pop(attempt, None):
            task.cancel()

    async def _fetch(self, want: Want) -> None:
        started_s = time.monotonic()
        pace, block_size, blocks = self._engine.pace, self._engine.card.block_size, len(want.hashes)
        try:
            # Twice a recompute, so a fetch that runs out of time is sure to be recorded as not paying.
            patience_s = max(LEAST_PATIENCE_S, 2 * pace.prefill_s(blocks * block_size))
            with contextlib.closing(self._connect(want.address)) as source, contextlib.suppress(TimeoutError):
                blocks = await asyncio.wait_for(self._pull(source, want), patience_s)
            if blocks:
                pace.fetch_tokens_per_s.add(blocks * block_size, time.monotonic() - started_s)
        finally:
            self._loop.end_fetch(want.attempt)

    async def _pull(self, source: Source, want: Want) -> int:
        """Moves chunks until one falls short, and says how many blocks came."""
        size = max(CHUNK_BYTES // self._engine.block_bytes, 1)
        moves: list[asyncio.Task[int]] = []
        async with asyncio.TaskGroup() as group:
            for start in range(0, len(want.hashes), size):
                if len(moves) >= CHUNKS_IN_FLIGHT and await moves[-CHUNKS_IN_FLIGHT] < size:
                    break
                moves.append(group.create_task(self._move(source, want.attempt, want.hashes[start : start + size])))
        return sum(move.result() for move in moves)

    async def _move(self, source: Source, attempt: AttemptId, hashes: list[BlockHash]) -> int:
        contents = await source.read(hashes)
        return await asyncio.wrap_future(self._loop.copy(lambda: self._engine.write(attempt, hashes, contents)))
