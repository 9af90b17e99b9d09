"""Runs a load test's stages on all the clients together, and gathers their records as they come."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from ...deploy.console.api_endpoint import ApiEndpoint
from ...protocol.errors import SetupError
from ..client import Server
from .records import ClientReport, Host, Record
from .traffic import Stage

POLL_S = 0.25
SILENCE_S = 30.0  # Ray notices a client that has died, but not one that is frozen
_CLOCK_READINGS = 8
_START_DELAY_S = 0.2  # for the order to start to reach every client


class ClientLost(Exception):
    """A client's process or machine has gone."""


class LoadClient(Protocol):
    """The interface of a `Sender`, in this process or in an actor. Any call may raise `ClientLost`."""

    async def prepare(self, endpoint: ApiEndpoint, chat: bool) -> Server: ...
    async def clock_s(self) -> float: ...
    async def send(self, stage: Stage, start_s: float) -> float: ...
    async def collect(self) -> tuple[list[Record], int]: ...
    async def close(self) -> None: ...


class Offset(NamedTuple):
    """How far another clock is ahead of this one."""

    ahead_s: float
    error_s: float


@dataclass
class StageState:
    """What is known so far of one stage. The dicts are keyed by the clients' numbers."""

    stage: Stage
    records: list[Record] = field(default_factory=list)
    in_flight: dict[int, int] = field(default_factory=dict)
    reports: dict[int, ClientReport] = field(default_factory=dict)


class Schedule(Protocol):
    """Decides which stages a load test has."""

    num_stages: int | None  # None if that depends on their results

    def next_stage(self, done: Sequence[StageState]) -> Stage | None: ...


class Coordinator:
    """Drives the clients through the stages. Its `stage_states` stay readable if it is interrupted."""

    def __init__(self, clients: Sequence[tuple[Host, LoadClient]], on_progress: Callable[[StageState], None]) -> None:
        self.hosts = [host for host, _ in clients]
        self.servers: list[Server] = []
        self.stage_states: list[StageState] = []
        self._clients = [client for _, client in clients]
        self._on_progress = on_progress

    async def run(self, endpoints: Sequence[ApiEndpoint], schedule: Schedule) -> None:
        """Runs the stages in turn, each once the last request of the one before has ended.

        Stops if a client is lost.
        """
        try:
            while stage := schedule.next_stage(self.stage_states):
                self.servers = self.servers or [await self._prepare(each, stage.is_chat) for each in endpoints]
                self.stage_states.append(state := StageState(stage))
                await self._run_stage(state)
                if any(report.lost for report in state.reports.values()):
                    return
        finally:
            for client in self._clients:
                await client.close()

    async def _prepare(self, endpoint: ApiEndpoint, chat: bool) -> Server:
        answers = await asyncio.gather(
            *(each.prepare(endpoint, chat) for each in self._clients), return_exceptions=True
        )
        for number, answer in enumerate(answers):
            if isinstance(answer, SetupError | ClientLost) and len(answers) > 1:
                raise SetupError(f"Client {number}, on {self.hosts[number].host}: {answer}") from answer
            if isinstance(answer, BaseException):
                raise answer
            server = answer
        return server

    async def _run_stage(self, state: StageState) -> None:
        offsets = {}
        for number, client in enumerate(self._clients):
            with _recording_loss(state, number):
                async with asyncio.timeout(SILENCE_S):
                    offsets[number] = await read_offset(client.clock_s)
        start_s = time.perf_counter() + _START_DELAY_S
        async with asyncio.TaskGroup() as tasks:
            for number, offset in offsets.items():
                tasks.create_task(self._follow(state, number, start_s, offset))

    async def _follow(self, state: StageState, number: int, start_s: float, offset: Offset) -> None:
        """Starts one client on a stage, and collects its records until it finishes or is lost."""
        client = self._clients[number]
        sending = asyncio.create_task(client.send(state.stage, start_s + offset.ahead_s))
        try:
            with _recording_loss(state, number):
                while True:
                    finished, _ = await asyncio.wait([sending], timeout=POLL_S)
                    await self._collect(state, number, SILENCE_S)
                    if finished:
                        state.reports[number] = ClientReport(sending.result(), 1000 * offset.error_s)
                        return
        except asyncio.CancelledError:
            with _recording_loss(state, number):
                await self._collect(state, number, timeout_s=2)
            raise
        finally:
            sending.cancel()
            await asyncio.gather(sending, return_exceptions=True)

    async def _collect(self, state: StageState, number: int, timeout_s: float) -> None:
        async with asyncio.timeout(timeout_s):  # Python 3.11's `wait_for` loses a cancellation that meets a result
            records, state.in_flight[number] = await self._clients[number].collect()
        state.records += records
        self._on_progress(state)


async def read_offset(clock_s: Callable[[], Awaitable[float]]) -> Offset:
    """Estimates how far another clock is ahead of this one.

    That clock was read at some moment of a round trip, so the shortest of several trips gives the best estimate.
    """
    offsets = []
    for _ in range(_CLOCK_READINGS):
        asked_s = time.perf_counter()
        theirs_s = await clock_s()
        half_trip_s = (time.perf_counter() - asked_s) / 2
        offsets.append(Offset(theirs_s - asked_s - half_trip_s, half_trip_s))
    return min(offsets, key=lambda offset: offset.error_s)


@contextlib.contextmanager
def _recording_loss(state: StageState, number: int) -> Iterator[None]:
    """Records a client as lost if the block raises `ClientLost` or times out, and suppresses the error."""
    try:
        yield
    except (ClientLost, TimeoutError) as error:
        state.reports[number] = ClientReport(lost=str(error) or "it stopped answering")
        state.in_flight[number] = 0
