"""One client of a load test. It is the same object in the command's own process and in a Ray actor."""

import asyncio
import contextlib
import functools
import os
import time
from dataclasses import replace
from typing import Any

from ...deploy.console.api_endpoint import ApiEndpoint
from ...protocol.descriptors import allow_all_descriptors
from ..client import Client, ClientSettings, Server, connect
from ..stream import RequestError
from ..workloads import Message
from .records import Record
from .traffic import Session, Stage

FAILURE_PAUSE_S = 0.1
"""The pause after a failure in a closed loop, which would otherwise spin on a server that fails at once."""


class Sender:
    """Load client `number` of `count`. Every method is a coroutine, since the caller may be on another machine."""

    def __init__(self, number: int, count: int, settings: ClientSettings) -> None:
        self._number, self._count, self._settings = number, count, settings
        self._connections = contextlib.AsyncExitStack()
        self._clients: dict[str, Client] = {}
        self._start_s = 0.0
        self._records: list[Record] = []
        self._in_flight = 0

    async def prepare(self, endpoint: ApiEndpoint, chat: bool) -> Server:
        """Connects to a server and warms it up. Raises `SetupError` unless the server answers this client."""
        allow_all_descriptors()
        client = await self._connections.enter_async_context(connect(endpoint, self._settings))
        self._clients[endpoint.url] = client
        await client.warm_up(chat)
        return client.server

    async def pid(self) -> int:
        return os.getpid()

    async def clock_s(self) -> float:
        return time.perf_counter()

    async def send(self, stage: Stage, start_s: float) -> float:
        """Sends this client's part of a stage, from `start_s` on its own clock. Returns the share of a core it used."""
        self._start_s = start_s
        slots = _Slots(stage.slots(self._number, self._count))
        await self._wait_until(0)
        cpu_s = time.thread_time()
        async with asyncio.TaskGroup() as tasks:
            for session in stage.sessions(self._number, self._count):
                await self._wait_until(session.due_s)
                free_s = await slots.acquire()
                if stage.is_closed_loop:
                    if not stage.admits(free_s):
                        break
                    session = session._replace(due_s=free_s)
                task = tasks.create_task(self._run_session(stage, session, free_s))
                task.add_done_callback(lambda _: slots.release(self._now_s()))
        return (time.thread_time() - cpu_s) / max(self._now_s(), 1.0)  # a moment's work is no sign of strain

    async def collect(self) -> tuple[list[Record], int]:
        """Returns the records of the requests that have ended since the last call, and how many are still open."""
        records, self._records = self._records, []
        return records, self._in_flight

    async def close(self) -> None:
        await self._connections.aclose()

    async def _run_session(self, stage: Stage, session: Session, free_s: float) -> None:
        if not await self._converse(stage, session, free_s) and stage.is_closed_loop:
            await self._wait_until(self._now_s() + FAILURE_PAUSE_S)

    async def _converse(self, stage: Stage, session: Session, free_s: float) -> bool:
        """Sends a session's turns, each with the server's real answers so far. Stops with False at a failure."""
        due_s = session.due_s
        history: list[Any] = []  # of messages, since only chats have a second turn
        for turn, request in enumerate(session.requests):
            request = replace(request, prompt=[*history, *request.prompt])
            late_s = max(0.0, self._now_s() - max(due_s, free_s))
            record = functools.partial(Record, self._number, session.number, turn, due_s, late_s)
            self._in_flight += 1
            try:
                answer = await self._clients[stage.url].complete(request)
            except RequestError as error:
                self._records.append(record(self._now_s(), failure=str(error)))
                return False
            finally:
                self._in_flight -= 1
            ended_s, arrivals_s = answer.ended_s - self._start_s, [at_s - self._start_s for at_s in answer.arrivals_s]
            counts = answer.prompt_tokens, answer.output_tokens, answer.cached_tokens
            self._records.append(record(ended_s, None, arrivals_s, *counts))
            due_s, history = ended_s + stage.think_s, [*request.prompt, Message("assistant", answer.text)]
            if turn + 1 == len(session.requests) or not stage.admits(due_s):
                break
            await self._wait_until(due_s)
        return True

    def _now_s(self) -> float:
        return time.perf_counter() - self._start_s

    async def _wait_until(self, due_s: float) -> None:
        """Sleeps until `due_s`. It yields to the event loop even when it is late, so that streams are still read."""
        await asyncio.sleep(due_s - self._now_s())
        while self._now_s() < due_s:  # a timer may be a fraction of a millisecond early
            await asyncio.sleep(0.001)


class _Slots:
    """A semaphore whose `acquire` returns when the slot came free, to tell a slow server from a slow client."""

    def __init__(self, count: int | None) -> None:
        self._unused = float("inf") if count is None else count
        self._freed_s: asyncio.Queue[float] = asyncio.Queue()

    async def acquire(self) -> float:
        self._unused -= 1
        return 0.0 if self._unused >= 0 else await self._freed_s.get()

    def release(self, now_s: float) -> None:
        self._freed_s.put_nowait(now_s)
