"""Sends the requests that have no result yet, as many at once as keeps the fleet full, and writes their results."""

import asyncio
import collections
import resource
import time
from collections.abc import Collection

from ...protocol.errors import SetupError
from .client import BatchClient, RetryLater
from .input_file import InputFile, Request
from .output_file import OutputFile, Result
from .progress import Progress
from .window import Window

REQUESTS_PER_SLOT = 2
"""Open requests for each sequence that the workers run at once, so that one is waiting whenever another ends."""

DOWN_TIMEOUT_S = 600.0
"""How long the server may be down, with no answer to any request, before the run stops."""

SYNC_INTERVAL_S = 2.0
"""How often the output is synced, and the fleet's size is asked for."""

_TICK_S = 0.1
_SPARE_DESCRIPTORS = 128


class Runner:
    """One run of a batch, on one server."""

    def __init__(self, source: InputFile, output: OutputFile, client: BatchClient, max_inflight: int | None) -> None:
        self._source = source
        self._output = output
        self._client = client
        self._max_inflight = max_inflight
        self._window = Window(capacity=1)
        self._open: dict[asyncio.Task[Result | RetryLater], Request] = {}
        self._ended: asyncio.Queue[asyncio.Task[Result | RetryLater]] = asyncio.Queue()
        self._retries = collections.deque[Request]()
        self._down_since_s: float | None = None

    async def run(self, progress: Progress) -> None:
        """Returns when every request has a result. Raises `SetupError` if the run cannot go on."""
        served = await self._client.models()
        models = {each for model in self._source.models for each in ([model] if model else served)}
        await self._fit_window(models)
        try:
            async with asyncio.TaskGroup() as group:
                syncing = group.create_task(self._sync_periodically(models))
                await self._send_all(progress)
                syncing.cancel()
        except* SetupError as errors:
            raise errors.exceptions[0] from None
        finally:
            for task in self._open:
                task.cancel()
            await asyncio.gather(*self._open, return_exceptions=True)

    async def _send_all(self, progress: Progress) -> None:
        unsent = self._source.requests(without=self._output.done)
        while len(self._output.done) < len(self._source.entries):
            while len(self._open) < self._window.size(time.monotonic()):
                if (request := self._retries.popleft() if self._retries else next(unsent, None)) is None:
                    break
                task = asyncio.create_task(self._client.answer(request))
                task.add_done_callback(self._ended.put_nowait)
                self._open[task] = request
            try:
                async with asyncio.timeout(_TICK_S):
                    task = await self._ended.get()
            except TimeoutError:
                continue  # the window may have grown
            self._record(self._open.pop(task), task.result(), progress)

    def _record(self, request: Request, outcome: Result | RetryLater, progress: Progress) -> None:
        now_s = time.monotonic()
        if isinstance(outcome, Result):
            self._output.append(outcome)
            self._down_since_s = None
            progress.answered(outcome)
            return
        self._retries.append(request)
        self._window.turned_away(len(self._open), outcome.retry_after_s, now_s)
        if outcome.is_busy:
            self._down_since_s = None
        elif self._down_since_s is None:
            self._down_since_s = now_s
        elif now_s - self._down_since_s >= DOWN_TIMEOUT_S and not self._open:
            raise SetupError(f"No request has been answered for {DOWN_TIMEOUT_S:g} s. {outcome.reason}")
        progress.turned_away(outcome.reason)

    async def _sync_periodically(self, models: Collection[str]) -> None:
        while True:
            await asyncio.sleep(SYNC_INTERVAL_S)
            await asyncio.to_thread(self._output.sync)
            await self._fit_window(models)

    async def _fit_window(self, models: Collection[str]) -> None:
        """Follows the fleet's size, which changes as workers fail or scale."""
        wanted = self._max_inflight or REQUESTS_PER_SLOT * (await self._client.slots(models) or 0)
        if wanted:
            descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
            self._window.capacity = max(1, min(wanted, descriptors - _SPARE_DESCRIPTORS))
