"""Revisits prefixes that the pool has evicted, and that a tier holds."""

import ctypes
import os
import socket
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, cast

from msgspec import structs

from ...protocol.blocks import BLOCK_SIZE
from ...protocol.errors import SetupError
from ...worker.engine.engine import Engine
from ...worker.settings import EngineSettings
from ...worker.startup.startup import start_engine
from .driven_worker import SPAWN, driving, random_tokens

PREFIX_TOKENS = 1024
SUFFIX_TOKENS = 8
PREFIXES = 9

_PREFIX_BLOCKS = PREFIX_TOKENS // BLOCK_SIZE
_POOL_BLOCKS = PREFIXES * _PREFIX_BLOCKS // 4


async def measure_tiers(model: Path, disk_path: Path | None) -> str:
    """Measures the disk tier in `disk_path`, or with None the host tier."""
    settings = EngineSettings(str(model), max_model_len=PREFIX_TOKENS + 2 * SUFFIX_TOKENS)
    async with driving(settings) as sample:
        assert sample.info
        block_bytes = sample.info.kv_token_bytes * BLOCK_SIZE
    size = 2 * PREFIXES * _PREFIX_BLOCKS * block_bytes
    tier = {"kv_disk_path": str(disk_path), "kv_disk_bytes": size} if disk_path else {"kv_offloading_bytes": size}
    settings = structs.replace(settings, kv_cache_memory_bytes=_POOL_BLOCKS * block_bytes, **tier)
    prompts, saving_s = [random_tokens(PREFIX_TOKENS + SUFFIX_TOKENS) for _ in range(PREFIXES)], SPAWN.RawValue("d")
    async with driving(settings, partial(_start_timed, saving_s)) as worker:
        computed = [await worker.ask(prompt, logprobs=5) for prompt in prompts]
        saving_share = saving_s.value / sum(each.first_token_s for each in computed)
        await worker.until(lambda: worker.blocks_saved >= PREFIXES * _PREFIX_BLOCKS, "The tier has not kept up.")
        loaded = []
        for prompt in prompts:
            if disk_path:
                _drop_from_page_cache(disk_path)
            loaded.append(await worker.ask(prompt, logprobs=5))
    if [each.delta.logprobs for each in loaded] != [each.delta.logprobs for each in computed]:
        raise SetupError("A prefix from the tier gave other logprobs than it did when it was computed.")
    computed_s, loaded_s = (median(each.first_token_s for each in answers) for answers in (computed, loaded))
    return (
        f"{'disk' if disk_path else 'host memory'}: first token in {loaded_s:.3f} s, {computed_s / loaded_s:.1f} times "
        f"sooner than in {computed_s:.2f} s (target: {10 if disk_path else 20}), with the same logprobs and "
        f"{sum(each.cached_tokens == PREFIX_TOKENS for each in loaded)} of {PREFIXES} prefixes loaded; "
        f"saving takes {saving_share:.3%} of the engine's thread (target: under 2%)"
    )


class _TimedLock:
    """A lock that is taken by calling `acquire`, so that the wait for it can be timed."""

    def __init__(self, acquire: Callable[[], object], release: Callable[[], None]) -> None:
        self._acquire, self._release = acquire, release

    def __enter__(self) -> None:
        self._acquire()

    def __exit__(self, *_: object) -> None:
        self._release()


def _start_timed(saving_s: ctypes.c_double, settings: EngineSettings, rendezvous: socket.socket) -> Engine:
    """Adds to `saving_s` all that the engine's thread does for saves: queueing them, and waiting for the copier."""

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: object, **named: object) -> object:
            began_s = time.perf_counter()
            try:
                return function(*arguments, **named)
            finally:
                saving_s.value += time.perf_counter() - began_s

        return call

    engine = start_engine(settings, rendezvous)
    assert isinstance(engine, Engine)
    engine.lock = cast(threading.Lock, _TimedLock(timed(engine.lock.acquire), engine.lock.release))
    for method in engine.scheduler.transfers.queue_save, engine.scheduler.transfers.take_saves:
        setattr(engine.scheduler.transfers, method.__name__, timed(method))
    return engine


def _drop_from_page_cache(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file)  # a page that is yet to be written would stay
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
