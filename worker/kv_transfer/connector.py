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
MIN_TIMEOUT_S = 10.0


class _Transfer(NamedTuple):
    """One chunk of a fetch, once it has been written."""

    blocks: int
    began_s: float  # when the peer began to read it
    arrived_s: float


class KVConnector:
    """Connects an engine's KV cache to its peers', in both directions, on the server's event loop."""

    def __init__(self, loop: EngineLoop, connect: Callable[[str], KVTransport]) -> None:
        self._loop = loop
        self._engine = loop.engine
        self._connect = connect
        self._fetches: dict[AttemptId, asyncio.Task[None]] = {}
        self._waiter = ThreadPoolExecutor(1, "blocks")  # one thread, so that replies keep their order
        self.last_read_s = 0.0

    async def read(self, hashes: list[BlockHash]) -> KVPayload:
        """Reads blocks for a peer."""
        self.last_read_s = asked_s = time.monotonic()
        copying = self._loop.copy(lambda: (time.monotonic(), self._engine.read(hashes)))
        began_s, wait = await asyncio.wrap_future(copying)
        return KVPayload(await asyncio.wrap_future(self._waiter.submit(wait)), began_s - asked_s)

    def start(self, load: KVLoadRequest) -> None:
        self._fetches[load.attempt] = asyncio.create_task(self._fetch(load))

    def cancel(self, attempt: AttemptId) -> None:
        if task := self._fetches.pop(attempt, None):
            task.cancel()

    async def _fetch(self, load: KVLoadRequest) -> None:
        stats, block_size = self._engine.stats, self._engine.card.block_size
        tokens = len(load.hashes) * block_size
        # Twice a recompute, so a fetch that runs out of time is sure to be recorded as not paying.
        timeout_s = max(MIN_TIMEOUT_S, 2 * stats.prefill_s(tokens))
        try:
            with contextlib.closing(self._connect(load.address)) as transport:
                transfers = await asyncio.wait_for(self._pull(transport, load), timeout_s)
            if transfers := [transfer for transfer in transfers if transfer.blocks]:
                # The waits for a step at either end are left out, or a short fetch would make any link look slow.
                duration_s = transfers[-1].arrived_s - transfers[0].began_s
                stats.fetch_tokens_per_s.add(sum(transfer.blocks for transfer in transfers) * block_size, duration_s)
        except TimeoutError:
            stats.fetch_tokens_per_s.add(tokens, timeout_s)
        finally:
            self._loop.end_fetch(load.attempt)

    async def _pull(self, transport: KVTransport, load: KVLoadRequest) -> list[_Transfer]:
        """Fetches the blocks in chunks, a few at a time, until the peer sends fewer than were asked for."""
        size = max(CHUNK_BYTES // self._engine.block_bytes, 1)
        transfers: list[asyncio.Task[_Transfer]] = []
        async with asyncio.TaskGroup() as group:
            for start in range(0, len(load.hashes), size):
                if len(transfers) >= CHUNKS_IN_FLIGHT and (await transfers[-CHUNKS_IN_FLIGHT]).blocks < size:
                    break
                transfers.append(
                    group.create_task(self._transfer(transport, load.attempt, load.hashes[start : start + size]))
                )
        return [transfer.result() for transfer in transfers]

    async def _transfer(self, transport: KVTransport, attempt: AttemptId, hashes: list[BlockHash]) -> _Transfer:
        asked_s = time.monotonic()
        contents, queued_s = await transport.read(hashes)
        arrived_s = time.monotonic()
        blocks = await asyncio.wrap_future(self._loop.copy(lambda: self._engine.write(attempt, hashes, contents)))
        return _Transfer(blocks, asked_s + queued_s, arrived_s)
