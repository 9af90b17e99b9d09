"""Loads adapters into their slots on a thread of its own, while the engine goes on stepping."""

import logging
from collections.abc import Callable, Iterable
from concurrent import futures
from typing import NamedTuple, TypeAlias

from ...protocol.adapter import AdapterId
from ...protocol.errors import SetupError
from .adapter_slots import AdapterLoad
from .failure import describe

log = logging.getLogger(__name__)

LoadAdapter: TypeAlias = Callable[[int, AdapterId], None]
"""Puts an adapter into a slot of every rank. Every step launched after it returns sees that.

It raises `SetupError`, with a message for the client, if the adapter cannot be read or does not suit the model.
"""


class EndedLoad(NamedTuple):
    load: AdapterLoad
    fault: str | None  # why it failed


class AdapterLoader:
    """Runs loads in order. Only the engine's thread may call it."""

    def __init__(self, load_adapter: LoadAdapter) -> None:
        self.on_end: Callable[[], object] = lambda: None  # is called on the loading thread
        self._load_adapter = load_adapter
        self._thread = futures.ThreadPoolExecutor(1, thread_name_prefix="adapters")
        self._pending: list[futures.Future[EndedLoad]] = []

    def start(self, loads: Iterable[AdapterLoad]) -> None:
        for load in loads:
            self._pending.append(self._thread.submit(try_load, self._load_adapter, load))
            self._pending[-1].add_done_callback(lambda _: self.on_end())

    def take_ended(self) -> list[EndedLoad]:
        ended = []
        while self._pending and self._pending[0].done():
            ended.append(self._pending.pop(0).result())
        return ended

    def wait(self) -> bool:
        """Waits for the oldest pending load to end. Returns False at once if no load is pending."""
        futures.wait(self._pending[:1])
        return bool(self._pending)


def try_load(load_adapter: LoadAdapter, load: AdapterLoad) -> EndedLoad:
    try:
        load_adapter(*load)
    except SetupError as error:
        log.warning("The adapter %s cannot be loaded. %s", load.adapter, error)
        return EndedLoad(load, str(error))
    except Exception as error:
        log.error("Loading the adapter %s has failed: %s", load.adapter, describe(error))
        return EndedLoad(load, "The worker has failed to load the adapter. Its log has the cause.")
    return EndedLoad(load, None)
