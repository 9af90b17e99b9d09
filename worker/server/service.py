"""Serves frontends once the model is loaded: admits their requests, answers pings and sends deltas."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from msgspec import structs

from ...protocol.generation import (
    Accepted,
    AttemptId,
    Cancel,
    Deltas,
    FromWorker,
    Generate,
    Ping,
    Pong,
    PoolingRequest,
    Refused,
    WorkerRequest,
    WrongModel,
)
from ...protocol.routing import Occupancy
from ...protocol.sharing import Unpacker
from ...protocol.sockets.listener import Peer
from ..engine.failure import fail
from ..engine.grammar import GrammarCompiler, GrammarError, GrammarMatcher
from ..engine.loop import EngineLoop
from ..engine.report import Report
from ..kv_transfer.connector import KVConnector
from .attempts import Attempts

log = logging.getLogger(__name__)

LINGER_S = 1.0
"""A draining worker stays this long after its last work, for requests and fetches that are already on their way."""


class Service:
    """Carries frontends' requests to the engine's thread, and that thread's deltas back to them."""

    def __init__(
        self,
        loop: EngineLoop,
        connector: KVConnector | None,
        grammar_compiler: GrammarCompiler | None,
        send: Callable[[Peer, FromWorker], bool],
        max_waiting: int,
    ) -> None:
        """With no `grammar_compiler`, as on the simulated engine, requests run unconstrained.

        An engine that keeps no blocks has no `connector`.
        """
        self._loop = loop
        self._engine = loop.engine
        self._connector = connector
        self._grammar_compiler = grammar_compiler
        self._compilers = ThreadPoolExecutor(thread_name_prefix="grammars")
        self._send = send
        self._max_waiting = max_waiting
        self._attempts = Attempts()
        self._unpacker = Unpacker()
        self._occupancy = Occupancy()
        self._last_end_s = 0.0

    @property
    def idle(self) -> bool:
        quiet_s = time.monotonic() - max(self._last_end_s, self._connector.last_read_s if self._connector else 0)
        return not self._attempts and quiet_s > LINGER_S

    def receive(self, peer: Peer, message: WorkerRequest | Cancel | Ping) -> None:
        self._attempts.hear(peer, time.monotonic())
        match message:
            case Generate() | PoolingRequest() if message.identity not in (None, self._engine.card.identity):
                self._send(peer, WrongModel(message.attempt))
            case Generate() | PoolingRequest() if refusal := self._refusal(message):
                self._refuse(peer, message, refusal)
            case Generate() | PoolingRequest():
                for request in self._unpacker.requests(message) if self._make_room(peer, message) else ():
                    self._admit(peer, request)
            case Cancel(attempt):
                self._drop([attempt], "cancelled")
            case Ping(wanted):
                held = self._attempts.owned_by(peer)
                self._drop(held.keys() - wanted, "no longer wanted")
                expected_s = self._engine.stats.prefill_s(self._engine.limits.step_tokens)
                self._send(peer, Pong({each: held.get(each) for each in wanted}, self._loop.turn_s, expected_s))

    def deliver(self, report: Report) -> None:
        self._occupancy = report.occupancy
        self._attempts.begin(report.begun_s)
        for peer, deltas in self._attempts.advance(report.deltas).items():
            if not self._send(peer, Deltas(deltas)):  # its streams now have a gap, so it will not want the rest
                self._drop(self._attempts.owned_by(peer), "its frontend cannot be reached")
        for delta in report.deltas:
            if delta.finish:
                self._drop([delta.attempt], delta.finish.value)
        if self._connector:
            for load in report.loads:
                if load.attempt in self._attempts:
                    self._connector.start(load)
            for prefix in report.saves:
                self._connector.update_tiers(prefix)

    def drop_abandoned(self) -> None:
        self._drop(self._attempts.abandoned(time.monotonic()), "its frontend has fallen silent")

    def _refusal(self, request: WorkerRequest) -> Refused | None:
        if problem := self._engine.validate(request):
            return Refused(request.attempt, problem)
        if request.attempt in self._attempts:
            return Refused(request.attempt, "This attempt is running already.")
        return None

    def _make_room(self, peer: Peer, request: WorkerRequest) -> bool:
        """If the queue is full, sheds the heaviest tenant. Returns False if that has refused this request itself."""
        held = len(self._attempts)
        waiting = max(self._occupancy.waiting, held - self._engine.limits.sequences)  # the engine lags behind a burst
        if waiting < self._max_waiting or request.admitted:
            return True
        if (shed := self._attempts.choose_shed(request, room=max(held - waiting, 0) + self._max_waiting)) is None:
            return True
        occupancy = structs.replace(self._occupancy, waiting=waiting)
        backlog_s = self._engine.stats.backlog_s(occupancy, self._attempts.mean_max_tokens)
        refusal = Refused(shed, f"The queue is full, with {waiting} waiting.", backlog_s)
        if shed == request.attempt:
            self._refuse(peer, request, refusal)
            return False
        self._send(self._attempts[shed].owner, refusal)
        self._drop([shed], "shed from a full queue")
        return True

    def _refuse(self, peer: Peer, request: WorkerRequest, refusal: Refused) -> None:
        why = "it cannot be run" if refusal.retry_after_s is None else "the queue is full"  # a reason may quote it
        log.debug("Refused attempt %d: %s.", request.attempt, why, extra={"request_id": request.request_id})
        self._send(peer, refusal)

    def _admit(self, peer: Peer, request: WorkerRequest) -> None:
        log.debug("Took attempt %d.", request.attempt, extra={"request_id": request.request_id})
        self._attempts.add(peer, request, time.monotonic())
        if isinstance(request, Generate) and request.masked and self._grammar_compiler:
            compiling = asyncio.wrap_future(self._compilers.submit(self._grammar_compiler.compile, request))
            compiling.add_done_callback(partial(self._on_compiled, peer, request))
        else:
            self._start(peer, request, None)

    def _on_compiled(self, peer: Peer, request: Generate, compiled: asyncio.Future[GrammarMatcher]) -> None:
        try:
            self._start(peer, request, compiled.result())
        except GrammarError as error:
            self._drop([request.attempt], "its grammar cannot be used")
            self._refuse(peer, request, Refused(request.attempt, str(error)))
        except Exception as error:
            self._drop([request.attempt], "error")
            self._send(peer, Deltas([fail(request, error)]))

    def _start(self, peer: Peer, request: WorkerRequest, grammar: GrammarMatcher | None) -> None:
        if request.attempt in self._attempts:  # it may have been dropped while its grammar compiled
            self._loop.add(request, grammar)
            self._send(peer, Accepted(request.attempt))

    def _drop(self, attempts: Iterable[AttemptId], why: str) -> None:
        for attempt in attempts:
            if attempt in self._attempts:
                held = self._attempts.remove(attempt)
                extra = {"request_id": held.request_id}
                log.debug("Ended attempt %d at position %d: %s.", attempt, held.position, why, extra=extra)
                self._engine.stats.output_tokens.add(held.position)
                if self._connector:
                    self._connector.cancel(attempt)
                self._loop.cancel(attempt)
                self._last_end_s = time.monotonic()
