"""Takes the clients through the stages together, and gathers their records as they come."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from ...deploy.console.api_endpoint import ApiEndpoint
from ...protocol.errors import SetupError
from ..client import Server
from .records import Effort, Host, Record
from .traffic import Stage

POLL_S = 0.25
SILENCE_S = 30.0  # Ray notices a client that has died, but not one that is frozen
_CLOCK_READINGS = 8
_NOTICE_S = 0.2  # for the order to start to reach every client


class ClientLost(Exception):
    """A client's process or machine has gone."""


class Member(Protocol):
    """A `Sender`, here or elsewhere. Any call may raise `ClientLost`."""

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
class Outcome:
    """What is known so far of one stage. Clients go by their numbers."""

    stage: Stage
    records: list[Record] = field(default_factory=list)
    in_flight: dict[int, int] = field(default_factory=dict)
    efforts: dict[int, Effort] = field(default_factory=dict)


class Coordinator:
    """What it has gathered stays readable if it is interrupted."""

    def __init__(self, clients: Sequence[tuple[Host, Member]], on_progress: Callable[[Outcome], None]) -> None:
        self.hosts = [host for host, _ in clients]
        self.servers: list[Server] = []
        self.outcomes: list[Outcome] = []
        self._members = [member for _, member in clients]
        self._on_progress = on_progress

    async def run(self, endpoints: Sequence[ApiEndpoint], stages: Sequence[Stage]) -> None:
        """A stage starts once the last request of the one before has ended. Losing a client ends the sweep."""
        try:
            for endpoint in endpoints:
                self.servers.append(await self._prepare(endpoint, stages[0].is_chat))
            for stage in stages:
                self.outcomes.append(outcome := Outcome(stage))
                await self._run_stage(outcome)
                if any(effort.lost for effort in outcome.efforts.values()):
                    return
        finally:
            for member in self._members:
                await member.close()

    async def _prepare(self, endpoint: ApiEndpoint, chat: bool) -> Server:
        answers = await asyncio.gather(
            *(each.prepare(endpoint, chat) for each in self._members), return_exceptions=True
        )
        for number, answer in enumerate(answers):
            if isinstance(answer, SetupError | ClientLost) and len(answers) > 1:
                raise SetupError(f"Client {number}, on {self.hosts[number].host}: {answer}") from answer
            if isinstance(answer, BaseException):
                raise answer
            server = answer
        return server

    async def _run_stage(self, outcome: Outcome) -> None:
        offsets = {}
        for number, member in enumerate(self._members):
            with _noting_loss(outcome, number):
                offsets[number] = await asyncio.wait_for(read_offset(member.clock_s), SILENCE_S)
        start_s = time.perf_counter() + _NOTICE_S
        async with asyncio.TaskGroup() as tasks:
            for number, offset in offsets.items():
                tasks.create_task(self._follow(outcome, number, start_s, offset))

    async def _follow(self, outcome: Outcome, number: int, start_s: float, offset: Offset) -> None:
        member = self._members[number]
        sending = asyncio.create_task(member.send(outcome.stage, start_s + offset.ahead_s))
        try:
            with _noting_loss(outcome, number):
                while True:
                    finished, _ = await asyncio.wait([sending], timeout=POLL_S)
                    await self._collect(outcome, number, SILENCE_S)
                    if finished:
                        outcome.efforts[number] = Effort(sending.result(), 1000 * offset.error_s)
                        return
        except asyncio.CancelledError:
            with _noting_loss(outcome, number):
                await self._collect(outcome, number, patience_s=2)
            raise
        finally:
            sending.cancel()
            await asyncio.gather(sending, return_exceptions=True)

    async def _collect(self, outcome: Outcome, number: int, patience_s: float) -> None:
        records, outcome.in_flight[number] = await asyncio.wait_for(self._members[number].collect(), patience_s)
        outcome.records += records
        self._on_progress(outcome)


async def read_offset(clock_s: Callable[[], Awaitable[float]]) -> Offset:
    """The other clock was read at some moment of the round trip, so the shortest trip gives the best estimate."""
    offsets = []
    for _ in range(_CLOCK_READINGS):
        asked_s = time.perf_counter()
        theirs_s = await clock_s()
        half_trip_s = (time.perf_counter() - asked_s) / 2
        offsets.append(Offset(theirs_s - asked_s - half_trip_s, half_trip_s))
    return min(offsets, key=lambda offset: offset.error_s)


@contextlib.contextmanager
def _noting_loss(outcome: Outcome, number: int) -> Iterator[None]:
    try:
        yield
    except (ClientLost, TimeoutError) as error:
        outcome.efforts[number] = Effort(lost=str(error) or "it stopped answering")
        outcome.in_flight[number] = 0
