"""A real worker in a process of its own, to which the benchmark is both the router and a frontend."""

import asyncio
import contextlib
import itertools
import multiprocessing
import os
import random
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeAlias

from ...protocol.addresses import listen_on
from ...protocol.errors import SetupError
from ...protocol.generation import (
    AttemptId,
    Cancel,
    Delta,
    Deltas,
    FromWorker,
    Generate,
    Ping,
    Refused,
    Sampling,
    Stopping,
)
from ...protocol.prompt import Prompt
from ...protocol.routing import HEARTBEAT_S, CacheEvents, Hello, Load, ToRouter, WorkerInfo
from ...protocol.secret import current_secret, use_secret
from ...protocol.sockets.dialer import Dialer
from ...protocol.sockets.listener import Listener, Peer
from ...worker.engine.loop import AnyEngine
from ...worker.settings import EngineSettings, WorkerSettings
from ...worker.startup.startup import start_engine
from ...worker.worker import Worker

Start: TypeAlias = Callable[[EngineSettings, socket.socket], AnyEngine]

SPAWN = multiprocessing.get_context("spawn")
_POLL_S = 0.02
_LOADING_S = 1800
_TOKEN_IDS = range(100)  # which any vocabulary has


class Answer(NamedTuple):
    """A request's first delta, and how long it took to come."""

    delta: Delta
    first_token_s: float

    @property
    def cached_tokens(self) -> int:
        return self.delta.prompt.cached_tokens if self.delta.prompt else 0


def random_tokens(count: int) -> list[int]:
    return random.choices(_TOKEN_IDS, k=count)


class DrivenWorker:
    """A worker's process, and the sockets that drive it. Use `driving`, which waits until it is ready and ends it."""

    def __init__(self, engine: EngineSettings, start: Start, encrypted: bool) -> None:
        self.info: WorkerInfo | None = None
        self.blocks_saved = self.blocks_fetched = 0  # to its tiers, and from peers
        self._attempts = itertools.count()
        self._firsts: dict[AttemptId, asyncio.Future[Delta | Refused]] = {}
        self._router: Listener[ToRouter] = Listener(listen_on("127.0.0.1"), ToRouter, self._hear_as_router)
        self._frontend: Dialer[FromWorker] | None = None
        settings = WorkerSettings(
            "bench", "model", self._router.address, engine, encrypt_blocks=encrypted, use_nixl=False
        )
        self._failures, theirs = SPAWN.Pipe()
        self._process = SPAWN.Process(target=_serve, args=(settings, start, current_secret(), theirs), daemon=True)
        self._process.start()
        self._pings = asyncio.create_task(self._ping())

    def send(self, tokens: list[int], max_tokens: int = 1, **fields: Any) -> AttemptId:
        """Sends a greedy request. `fields` are those of `Generate`."""
        assert self._frontend
        attempt = next(self._attempts)
        self._firsts[attempt] = asyncio.get_running_loop().create_future()
        self._frontend.send(Generate(attempt, Prompt(tokens), Sampling(temperature=0), Stopping(max_tokens), **fields))
        return attempt

    def cancel(self, attempt: AttemptId) -> None:
        assert self._frontend
        del self._firsts[attempt]
        self._frontend.send(Cancel(attempt))

    async def ask(self, tokens: list[int], max_tokens: int = 1, **fields: Any) -> Answer:
        began_s = time.monotonic()
        first = self._firsts[attempt := self.send(tokens, max_tokens, **fields)]
        while not (await asyncio.wait([first], timeout=HEARTBEAT_S))[0]:
            self._check_alive()
        self.cancel(attempt)
        if isinstance(reply := first.result(), Refused):
            raise SetupError(f"The model cannot run the benchmark's request. {reply.reason}")
        return Answer(reply, time.monotonic() - began_s)

    async def until(self, condition: Callable[[], object], otherwise: str, timeout_s: float = 30) -> None:
        """Waits for something that the worker reports. Raises `SetupError` with `otherwise` if it does not."""
        deadline_s = time.monotonic() + timeout_s
        while not condition():
            if time.monotonic() > deadline_s:
                raise SetupError(otherwise)
            self._check_alive()
            await asyncio.sleep(_POLL_S)

    def close(self) -> None:
        self._pings.cancel()
        self._process.kill()
        self._process.join()
        self._router.close()
        if self._frontend:
            self._frontend.close()

    def _check_alive(self) -> None:
        if not self._process.is_alive():
            with contextlib.suppress(EOFError):
                if self._failures.poll():
                    raise SetupError(self._failures.recv_bytes().decode())
            raise SetupError(f"The benchmark's worker has exited with status {self._process.exitcode}.")

    async def _ping(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            if self._frontend:
                self._frontend.send(Ping(list(self._firsts)))

    def _hear_as_router(self, _: Peer, message: ToRouter) -> None:
        match message:
            case Hello(info) if info.state == "ready" and not self.info:
                self.info, self._frontend = info, Dialer(info.address, FromWorker, self._hear_as_frontend)
            case CacheEvents(stored=stored, tier=tier) if tier:
                self.blocks_saved += len(stored)
            case Load(occupancy=occupancy):
                self.blocks_fetched = occupancy.blocks_fetched

    def _hear_as_frontend(self, message: FromWorker) -> None:
        replies = message.deltas if isinstance(message, Deltas) else [message] if isinstance(message, Refused) else []
        for reply in replies:
            if (first := self._firsts.get(reply.attempt)) and not first.done():
                first.set_result(reply)


@contextlib.asynccontextmanager
async def driving(
    engine: EngineSettings, start: Start = start_engine, encrypted: bool = True
) -> AsyncIterator[DrivenWorker]:
    with contextlib.closing(worker := DrivenWorker(engine, start, encrypted)):
        await worker.until(lambda: worker.info, "The worker has not loaded its model.", _LOADING_S)
        yield worker


def exit_with_parent() -> None:
    """Has this child process end when the benchmark does, even if that is killed."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _serve(settings: WorkerSettings, start: Start, secret: str | None, failures: Connection) -> None:
    exit_with_parent()
    use_secret(secret)
    try:
        Worker(settings).run(start)
    except SetupError as error:
        failures.send_bytes(str(error).encode())
