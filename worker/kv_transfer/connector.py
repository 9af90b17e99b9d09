"""Loads KV from tiers and peers, saves it to tiers and lends it to peers, all while the engine's steps run.

However a load ends, its sequence computes what is missing.
"""

import asyncio
import contextlib
import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice, takewhile
from typing import TypeAlias, TypeVar

from ...protocol.blocks import BlockHash
from ...protocol.generation import AttemptId
from ...protocol.rate_limited_log import RateLimitedLog
from ...protocol.transfer import Offer
from ..engine.engine import Engine
from ..engine.failure import describe
from ..engine.perf_stats import MovingRatio
from ..engine.transfers import KVLoadRequest, WrittenPrefix
from ..kv_cache.prefixes import Holds
from .saver import Saver
from .shared_clock import SharedClock
from .tier import TierStore
from .transport import NOTHING, KVTransport, Read

Result = TypeVar("Result")
_Write: TypeAlias = Callable[[list[BlockHash], memoryview], Awaitable[int]]

CHUNK_BYTES = 4 << 20
CHUNKS_IN_FLIGHT = 4
MIN_TIMEOUT_S = 10.0

MIN_MEASURED_BLOCKS = 16
"""A shorter load from a tier says little of its rate, and could have the tier skipped as slow."""


class KVConnector:
    """Connects an engine's pool to its tiers and its peers. It runs on the server's loop, and copies on threads."""

    def __init__(
        self,
        engine: Engine,
        wake: Callable[[], None],
        connect: Callable[[str], KVTransport],
        tiers: Sequence[TierStore] = (),
    ) -> None:
        """`wake` has the engine's thread take a turn. `tiers` come quickest first."""
        self.tiers = tiers
        self.last_read_s = 0.0
        self._engine = engine
        self._wake = wake
        self._connect = connect
        self._sizes = engine.wire_sizes
        self._loads: dict[AttemptId, asyncio.Task[None]] = {}
        self._offers: dict[str, list[BlockHash]] = {}  # each peer's latest, until it is taken up
        self._snapshots: dict[str, list[BlockHash]] = {}  # by peer, each `later_snapshot` that is yet to be fetched
        self._early_fetches: dict[str, asyncio.Task[None]] = {}  # at most one from each peer
        self._clocks: dict[MovingRatio, SharedClock] = defaultdict(SharedClock)  # one for each rate
        self._warnings = RateLimitedLog()
        # Each kind of copy has its own threads, so that a disk which hangs holds up nothing else.
        self._pool_reads, self._pool_writes = ThreadPoolExecutor(2, "kv reads"), ThreadPoolExecutor(1, "kv writes")
        self._early_writes = ThreadPoolExecutor(1, "kv early writes")
        self._tier_reads = {tier: ThreadPoolExecutor(CHUNKS_IN_FLIGHT, f"kv {tier.name} reads") for tier in tiers}
        self._savers = [
            Saver(tier, [*(quicker.read for quicker in tiers[:place]), self._read_pool], CHUNK_BYTES)
            for place, tier in enumerate(tiers)
        ]
        if tiers:
            engine.scheduler.transfers.is_in_tier = self._is_in_tier

    async def read(self, hashes: list[BlockHash]) -> memoryview:
        """The leading blocks of `hashes`, for a peer. Each run comes from the pool, or else from the quickest tier."""
        self.last_read_s = time.monotonic()
        parts = []
        while hashes and (contents := await self._read_run(hashes)):
            parts.append(contents)
            hashes = hashes[len(self._sizes.leading(hashes, len(contents))) :]
        return parts[0] if len(parts) == 1 else memoryview(b"".join(parts))

    async def look_up(self, hashes: list[BlockHash]) -> list[BlockHash]:
        """Those of `hashes` that a peer could `read` from the pool or a tier."""
        self.last_read_s = time.monotonic()
        return await self._copy(self._pool_reads, partial(self._held, hashes), list[BlockHash]())

    def start(self, load: KVLoadRequest) -> None:
        self.cancel(load.attempt)  # a sequence that was preempted as it loaded starts again
        self._loads[load.attempt] = asyncio.create_task(self._load(load))

    def cancel(self, attempt: AttemptId) -> None:
        if task := self._loads.pop(attempt, None):
            task.cancel()

    def update_tiers(self, prefix: WrittenPrefix) -> None:
        for saver in self._savers:
            (saver.evict if prefix.is_spoilt else saver.save)(prefix.hashes)

    def take_offer(self, offer: Offer) -> None:
        """Fetches the start of a prompt into the pool's cache, while the peer computes the rest."""
        self._offers[offer.address] = offer.hashes
        self._start_early_fetch(offer.address)

    def close(self) -> None:
        for task in self._early_fetches.values():
            task.cancel()
        for attempt in list(self._loads):
            self.cancel(attempt)
        for saver in self._savers:
            saver.close()
        for threads in (self._pool_reads, self._pool_writes, self._early_writes, *self._tier_reads.values()):
            threads.shutdown(wait=False, cancel_futures=True)

    async def _read_run(self, hashes: list[BlockHash]) -> memoryview:
        contents = await self._copy(self._pool_reads, partial(self._read_pool, hashes), NOTHING)
        for tier in self.tiers:
            if not contents and hashes[0] in tier:
                contents = await self._read_tier(tier, hashes)
        return contents

    def _is_in_tier(self, key: BlockHash) -> bool:
        return any(key in tier for tier in self.tiers)

    def _held(self, keys: list[BlockHash]) -> list[BlockHash]:
        in_pool = self._engine.copier.are_written(keys)
        return [key for key, is_written in zip(keys, in_pool, strict=True) if is_written or self._is_in_tier(key)]

    async def _load(self, load: KVLoadRequest) -> None:
        """Loads what a sequence lacks. With windows or a state a part is useless, so it checks that all can be had."""
        copier, retry_blocks = self._engine.copier, 0
        try:
            if self._engine.scheduler.kv_cache.has_one_full_group:
                await self._load_runs(load, in_peer=lambda _: True)
            else:
                in_peer = await self._ask_peer(load)
                if all(in_peer(key) or self._is_in_tier(key) for key in load.hashes):
                    await self._load_runs(load, in_peer)
                    if load.address and load.later_snapshot and not self._is_in_tier(load.later_snapshot):
                        self._snapshots.setdefault(load.address, []).append(load.later_snapshot)
                        self._start_early_fetch(load.address)
                else:
                    look = partial(copier.longest_hit, load.prefix, lambda key: in_peer(key) or self._is_in_tier(key))
                    retry_blocks = await self._copy(self._pool_reads, look, 0)
        except TimeoutError:
            pass
        except ConnectionError as error:
            self._on_unreachable(load, error)
        except Exception as error:
            self._warnings.warn("A load of KV has failed, so its blocks are computed: %s", describe(error))
        await self._copy(self._pool_writes, partial(copier.end_fetch, load.attempt, retry_blocks), None)
        self._wake()

    async def _ask_peer(self, load: KVLoadRequest) -> Holds:
        """Which blocks the peer has, of the load's and of those that a shorter prefix would need."""
        held: set[BlockHash] = set()
        if load.address:
            find_missing = partial(self._engine.copier.missing_keys, load.prefix)
            keys = list({*load.hashes, *await self._copy(self._pool_reads, find_missing, load.hashes)})
            try:
                with contextlib.closing(self._connect(load.address)) as transport:
                    held.update(await transport.look_up(keys))
            except ConnectionError as error:
                self._on_unreachable(load, error)
        return held.__contains__

    def _on_unreachable(self, load: KVLoadRequest, error: ConnectionError) -> None:
        self._warnings.warn("The peer at %s cannot be reached, so its blocks are computed. %s", load.address, error)
        if load.address:
            self._engine.stats.record_unreachable(load.address)

    async def _load_runs(self, load: KVLoadRequest, in_peer: Holds) -> None:
        """Takes each run of blocks from the quickest source that has it. One that falls short is not asked again."""
        sources: dict[TierStore | str, Holds] = {tier: tier.__contains__ for tier in self.tiers}
        if load.address:
            sources[load.address] = in_peer
        hashes = load.hashes
        gain = load.num_tokens / self._tokens_in(hashes)  # over 1 where the blocks before a window need not move
        while hashes and (source := self._choose([each for each, holds in sources.items() if holds(hashes[0])], gain)):
            wanted = list(takewhile(sources[source], hashes))
            count = await self._load_from(source, load.attempt, wanted, gain)
            if not count or count < len(wanted):
                del sources[source]
            hashes = hashes[count:]

    def _tokens_in(self, keys: list[BlockHash]) -> float:
        """The size of these blocks, in the unit of the rates: one token's KV in every cache group."""
        return self._sizes.total(keys) * self._engine.card.block_size / self._engine.block_bytes

    def _start_early_fetch(self, address: str) -> None:
        if address not in self._early_fetches:
            self._early_fetches[address] = asyncio.create_task(self._fetch_early(address))

    def _next_early(self, address: str) -> list[BlockHash]:
        """The next blocks to fetch early from a peer: its offer, or else one snapshot.

        Snapshots are fetched one at a time, so that they do not crowd out the loads of streams that a drain is moving.
        """
        if offered := self._offers.pop(address, None):
            return offered
        return [snapshots.pop()] if (snapshots := self._snapshots.get(address)) else []

    async def _fetch_early(self, address: str) -> None:
        copier = self._engine.copier
        write = partial(self._write, self._early_writes, copier.write_early)
        try:
            with contextlib.closing(self._connect(address)) as transport:
                while prefix := self._next_early(address):
                    hashes = await self._copy(
                        self._early_writes, partial(copier.missing_ends, prefix), list[BlockHash]()
                    )
                    await self._pull(transport.read, write, hashes)
        except ConnectionError:
            self._engine.stats.record_unreachable(address)
        finally:
            self._offers.pop(address, None)
            self._snapshots.pop(address, None)
            del self._early_fetches[address]

    def _choose(self, sources: list[TierStore | str], gain: float) -> TierStore | str | None:
        """The quickest source. A tier is skipped if a recompute is quicker; for a peer, the router has judged that."""
        rates = {source: self._rate(source).value for source in sources}
        prefill_rate = self._engine.stats.prefill_tokens_per_s.value or 0
        useful = [
            source
            for source, rate in rates.items()
            if isinstance(source, str) or rate is None or rate * gain > prefill_rate
        ]
        if all(rates[source] for source in useful):
            useful.sort(key=lambda source: -(rates[source] or 0))
        return useful[0] if useful else None

    def _rate(self, source: TierStore | str) -> MovingRatio:
        stats = self._engine.stats
        return stats.fetch_tokens_per_s if isinstance(source, str) else stats.tier_tokens_per_s[source.name]

    async def _load_from(
        self, source: TierStore | str, attempt: AttemptId, hashes: list[BlockHash], gain: float
    ) -> int:
        """Loads from a tier or a peer's address, and measures its rate. Returns how many blocks were stored."""
        tokens, rate = self._tokens_in(hashes), self._rate(source)
        # Twice a recompute, so a load that runs out of time is sure to be recorded as not paying.
        timeout_s = max(MIN_TIMEOUT_S, 2 * self._engine.stats.prefill_s(round(tokens * gain)))
        store = partial(self._engine.copier.write, attempt, from_peer=isinstance(source, str))
        write = partial(self._write, self._pool_writes, store)
        with self._clocks[rate].timing() as own_time_s:
            try:
                async with asyncio.timeout(timeout_s):
                    if isinstance(source, str):
                        with contextlib.closing(self._connect(source)) as transport:
                            count = await self._pull(transport.read, write, hashes)
                    else:
                        count = await self._pull(partial(self._read_tier, source), write, hashes)
                        source.blocks_loaded += count
            except TimeoutError:
                rate.add(tokens, timeout_s)
                raise
            if count >= (1 if isinstance(source, str) else MIN_MEASURED_BLOCKS):
                rate.add(self._tokens_in(hashes[:count]), own_time_s())
        return count

    async def _pull(self, read: Read, write: _Write, hashes: list[BlockHash]) -> int:
        """Reads chunks a few at a time, and writes them in order, until one falls short."""
        chunks, total = self._sizes.chunks(hashes, CHUNK_BYTES), 0
        unstarted = ((chunk, asyncio.ensure_future(read(chunk))) for chunk in chunks)
        reads = deque(islice(unstarted, CHUNKS_IN_FLIGHT))
        try:
            while reads:
                chunk, reading = reads.popleft()
                contents = await reading
                reads.extend(islice(unstarted, 1))
                total += (count := await write(chunk, contents))
                if count < len(chunk):
                    break
        finally:
            for _, reading in reads:
                if not reading.cancel() and not reading.cancelled():
                    reading.exception()  # or asyncio would log it, though an earlier chunk has ended the load
        return total

    async def _read_tier(self, tier: TierStore, hashes: list[BlockHash]) -> memoryview:
        return await self._copy(self._tier_reads[tier], partial(tier.read, hashes), NOTHING)

    async def _write(
        self,
        threads: ThreadPoolExecutor,
        store: Callable[[list[BlockHash], memoryview], int],
        hashes: list[BlockHash],
        contents: memoryview,
    ) -> int:
        def work() -> int:
            try:
                return store(hashes, contents)
            finally:
                self._wake()  # on this thread, since the write goes on even if its load is cancelled

        return await self._copy(threads, work, 0)

    async def _copy(self, threads: ThreadPoolExecutor, work: Callable[[], Result], if_failed: Result) -> Result:
        try:
            return await asyncio.wrap_future(threads.submit(work))
        except Exception as error:
            self._warnings.warn("A copy of KV has failed, so its blocks are computed: %s", describe(error))
            return if_failed

    def _read_pool(self, hashes: list[BlockHash]) -> memoryview:
        try:
            return self._engine.copier.read(hashes)
        finally:
            self._wake()  # a sequence may be waiting for the blocks that were pinned
