"""Measures the router alone, with a large fleet: `python -m tokenyard.bench.placement`."""

import random
import time
from collections import deque
from collections.abc import Callable, Iterator
from statistics import fmean
from typing import Annotated

import msgspec
import psutil
import typer

from ..protocol.blocks import BLOCK_SIZE, HASH_BYTES, BlockHash
from ..protocol.model import ModelCard
from ..protocol.routing import CacheEvents, Hello, Load, Occupancy, Rates, Role, Route, WorkerInfo
from ..router.core import Router
from .figures import percentile

CARD = ModelCard("bench", BLOCK_SIZE, vocab_size=128_000, max_model_len=128_000)
RATES = Rates(prefill_tokens_per_s=25_000, decode_step_s=0.01, fetch_tokens_per_s=100_000)


class LargeFleet:
    """A router whose workers each hold a common prefix, more or less of another, and blocks of their own."""

    def __init__(self, workers: int, blocks: int, prompt_tokens: int) -> None:
        self.router = Router()
        self._rng = random.Random(0)
        self._workers = workers
        self._tokens = prompt_tokens
        self._length = prompt_tokens // CARD.block_size
        self._common, self._ragged = self._random_hashes(self._length // 2), self._random_hashes(self._length)
        own_blocks = max(blocks // workers, self._length)
        for number in range(workers):
            role: Role = "prefill" if number % 4 == 3 else "decode"
            info = WorkerInfo(str(number), "bench", "", "", 0, role, "ready", CARD, blocks_address="")
            own = self._random_hashes(own_blocks, random.Random(number + 1))
            held = self._common + self._ragged[: number % self._length + 1] + own
            self.router.register(Hello(info, Occupancy(), held, event_number=0), now_s=0)
            self._report(info.id, arrived=[])

    def prompts(self) -> dict[str, Callable[[], list[BlockHash]]]:
        """Functions that make each kind of prompt to time, by a description of where it is cached."""
        return {
            "cached nowhere": lambda: self._random_hashes(self._length),
            "cached on one worker": self._cached_on_one,
            "first half on every worker": lambda: self._common + self._random_hashes(self._length - len(self._common)),
            "on every worker, to every depth": lambda: self._ragged,
        }

    def time_placements(self, prompt: Callable[[], list[BlockHash]], count: int) -> Iterator[float]:
        """CPU seconds from a `Route`'s bytes to its `Placement`'s, with a reservation open for each worker."""
        decoder, reserved = msgspec.msgpack.Decoder(Route), deque[tuple[str, int]]()
        for attempt in range(count):
            frame = msgspec.msgpack.encode(Route(attempt, "bench", self._tokens, {CARD.kv_key: prompt()}))
            began_s = time.thread_time()
            placement = self.router.place(decoder.decode(frame), now_s=0)
            msgspec.msgpack.encode(placement)
            yield time.thread_time() - began_s
            reserved.append((str(placement.worker), attempt))
            while len(reserved) > (self._workers if attempt < count - 1 else 0):
                worker, arrived = reserved.popleft()
                self._report(worker, [arrived])

    def time_turnover(self, prompts: int) -> Iterator[float]:
        """CPU seconds for each `CacheEvents` of a worker that stores a new prompt and evicts its last."""
        stored: list[BlockHash] = []
        for number in range(1, prompts + 1):
            stored, removed = self._random_hashes(self._length), stored
            began_s = time.thread_time()
            self.router.update(CacheEvents("0", number, stored, removed), now_s=0)
            yield time.thread_time() - began_s

    def _report(self, worker: str, arrived: list[int]) -> None:
        running, queued_tokens = self._rng.randrange(32), self._rng.randrange(16_000)
        occupancy = Occupancy(running, 0, queued_tokens, blocks_total=28_000, blocks_in_use=500 * running)
        self.router.update(Load(worker, occupancy, 0, arrived, [], RATES), now_s=0)

    def _cached_on_one(self) -> list[BlockHash]:
        return self._random_hashes(self._length, random.Random(self._rng.randrange(self._workers) + 1))

    def _random_hashes(self, count: int, rng: random.Random | None = None) -> list[BlockHash]:
        data = (rng or self._rng).randbytes(count * HASH_BYTES)
        return [data[start : start + HASH_BYTES] for start in range(0, len(data), HASH_BYTES)]


def main(
    workers: Annotated[int, typer.Option(min=1)] = 1000,
    blocks: Annotated[int, typer.Option(min=0, help="Distinct blocks in the index.")] = 10_000_000,
    prompt_tokens: Annotated[int, typer.Option(min=CARD.block_size)] = 8000,
    placements: Annotated[int, typer.Option(min=1, help="For each kind of prompt.")] = 3000,
) -> None:
    fleet = LargeFleet(workers, blocks, prompt_tokens)
    print(f"{workers:,} workers and {blocks:,} blocks: {_resident()}")
    for name, prompt in fleet.prompts().items():
        print(f"Placing a prompt, {name}: {_describe(fleet.time_placements(prompt, placements))}")
    print(f"Indexing a prompt and evicting another: {_describe(fleet.time_turnover(placements))}")
    print(f"At the end: {_resident()}")


def _describe(times_s: Iterator[float]) -> str:
    times_ms = [1000 * time_s for time_s in times_s]
    return f"mean {fmean(times_ms):.2f} ms, p99 {percentile(times_ms, 99):.2f} ms, longest {max(times_ms):.0f} ms"


def _resident() -> str:
    return f"{psutil.Process().memory_info().rss / 1e9:.2f} GB resident"


if __name__ == "__main__":
    typer.run(main)
