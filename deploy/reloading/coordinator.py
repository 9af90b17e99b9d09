"""Takes a whole fleet through a reload, one at a time, so that either all of it changes or none does.

1. The supervisor rereads its config, and then each frontend rereads its own and loads what it would need.
2. One worker of each new kind loads its model, and gets no request. A failure up to here leaves everything as it was.
3. The adapters and the revision are committed, and the frontends apply them.
4. The other workers are replaced, started and drained.

A request to load or unload one adapter waits for any reload to reach step 4.
"""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Callable, Collection
from typing import NoReturn, Protocol

from ...protocol.adapter import AdapterId
from ...protocol.adapter_list import AdapterList
from ...protocol.errors import SetupError
from ...protocol.reloading import (
    AdapterChange,
    Directive,
    FrontendStatus,
    Outcome,
    Proposal,
    Relayed,
    ReloadRequest,
    RequestId,
    RevisionId,
    Version,
)
from ...protocol.routing import HEARTBEAT_S
from ...protocol.sockets.dialer import Dialer
from ..adapters.catalog import UnknownAdapter
from ..planning.plan import Plan
from ..supervisor.rollout import Rollout
from .frontend_registry import FrontendRegistry

log = logging.getLogger(__name__)

TICK_S = HEARTBEAT_S / 2

DISCOVERY_S = 4 * TICK_S
"""How long a new coordinator waits for statuses, before it assumes that it has heard from every frontend."""

_POLL_S = 0.05
_KEPT_OUTCOMES = 64


class Workers(Protocol):
    """What a reload needs of the workers. `Supervisor` implements it."""

    async def propose(self) -> Rollout:
        """Rereads the config, and returns the change that it asks for, not yet begun. Raises `SetupError`."""

    def commit(self, rollout: Rollout) -> None:
        """Makes the proposed plan the one that should be running."""

    def withheld(self) -> list[str]:
        """The workers that must get no request, because they were started for a reload that is not committed."""

    def keep(self, versions: set[Version]) -> None:
        """Keeps a worker for each of these superseded versions."""


class Adapters(Protocol):
    """The supervisor's list of adapters. `AdapterManager` describes its methods."""

    listing: AdapterList

    def changing(self) -> contextlib.AbstractAsyncContextManager[None]: ...

    async def change(self, request: AdapterChange) -> str: ...

    async def follow(self, plan: Plan) -> str: ...

    def note_use(self, in_use: Collection[AdapterId] | None, now_s: float) -> None: ...


class Coordinator:
    """Answers the requests for a reload that the router relays. With no `workers`, it reloads the frontends alone.

    Its clock runs only while the router relays its directives, so no frontend is given up for the router's absence.
    """

    def __init__(self, router_address: str, workers: Workers | None = None, adapters: Adapters | None = None) -> None:
        self._router_address = router_address
        self._workers = workers
        self._adapters = adapters
        self._adapter_requests: set[RequestId] = set()  # those still unanswered
        self._tasks = asyncio.TaskGroup()
        self._frontends = FrontendRegistry()
        self._now_s = 0.0
        self._echoed = False  # the router has relayed a directive back since the last tick
        self._proposal: Proposal | None = None
        self._committed: RevisionId | None = None
        self._requests: set[RequestId] = set()  # those for a reload that are still unanswered
        self._outcomes: dict[RequestId, Outcome] = {}
        self._asked = asyncio.Event()  # set while a request waits for a reload to begin

    def ask(self, request: RequestId | None = None) -> None:
        """Asks for a reload that begins after now. Requests that wait together share one."""
        if (request := request or secrets.token_hex(8)) not in self._requests and request not in self._outcomes:
            self._requests.add(request)
            self._asked.set()

    async def run(self) -> None:
        """Runs until cancelled."""
        self._router: Dialer[Relayed] = Dialer(self._router_address, Relayed, self._on_message)
        with contextlib.closing(self._router):
            async with self._tasks:
                self._tasks.create_task(self._answer_requests())
                while True:
                    self._publish()
                    await asyncio.sleep(TICK_S)
                    if self._echoed:
                        self._now_s, self._echoed = self._now_s + TICK_S, False
                        self._frontends.expire(self._now_s)
                        self._keep_needed_workers()
                        self._note_adapters_in_use()

    async def _answer_requests(self) -> NoReturn:
        while True:
            await self._asked.wait()
            await _until(lambda: self._now_s >= DISCOVERY_S)
            self._asked.clear()
            requests = list(self._requests)
            log.info("Reloading.")
            try:
                outcome = Outcome(True, await self._reload())
            except SetupError as error:
                outcome = Outcome(False, _one_line(error))
            self._requests.difference_update(requests)
            self._record_outcome(requests, outcome)

    async def _answer_adapter_request(self, request: RequestId, change: AdapterChange) -> None:
        try:
            if self._adapters is None:
                raise SetupError("Adapters need a supervisor, and none answers.")
            await _until(lambda: self._now_s >= DISCOVERY_S)
            async with self._adapters.changing():
                outcome = Outcome(True, await self._adapters.change(change))
            await self._wait_for_adapter_list()
        except SetupError as error:
            message = _one_line(error)
            outcome = Outcome(False, message, "unknown_adapter" if isinstance(error, UnknownAdapter) else None)
        self._adapter_requests.remove(request)
        self._record_outcome([request], outcome)

    async def _wait_for_adapter_list(self) -> None:
        """Returns once every frontend has the list of adapters as it is now, or a later one."""
        if adapters := self._adapters:
            self._publish()
            fresh = {adapters.listing.revision}

            def all_have_it() -> bool:
                fresh.add(adapters.listing.revision)
                return self._frontends.all_serve(fresh)

            await _until(all_have_it)

    def _record_outcome(self, requests: list[RequestId], outcome: Outcome) -> None:
        log.log(logging.INFO if outcome.succeeded else logging.ERROR, "%s", outcome.message)
        earlier = list(self._outcomes.items())[-_KEPT_OUTCOMES:]
        self._outcomes = dict(earlier) | dict.fromkeys(requests, outcome)
        self._publish()

    async def _reload(self) -> str:
        """Reloads the fleet, and says what has changed. Raises `SetupError`."""
        revision = secrets.token_hex(8)
        async with self._adapters.changing() if self._adapters else contextlib.nullcontext():
            try:
                rollout, adapter_changes = await self._prepare(revision)
            except SetupError as error:
                raise SetupError(f"The reload failed, and nothing was changed. {error}") from error
            finally:
                self._proposal = None
            if self._workers and rollout:
                self._workers.commit(rollout)
        self._committed = revision
        self._publish()
        await self._wait_for_adapter_list()
        await _until(lambda: self._frontends.all_applied(revision))
        reloaded = f"Reloaded {len(self._frontends)} frontend{'' if len(self._frontends) == 1 else 's'}."
        if rollout is None:
            return f"{reloaded} No supervisor answers, so the workers are as they were."
        sentences = [reloaded, adapter_changes, await self._roll(rollout)]
        for model in rollout.tokenizers:
            if lacking := self._frontends.lacking(model):
                sentences.append(f"{model} is missing from the config of {lacking} of the frontends.")
        return " ".join(filter(None, sentences))

    async def _prepare(self, revision: RevisionId) -> tuple[Rollout | None, str]:
        """Does steps 1 and 2 of a reload, and then commits the adapters. Raises `SetupError`.

        Returns the rollout, if there is a supervisor, and the changes to the adapters in sentences.
        """
        if self._workers is None:
            await self._have_frontends_check(Proposal(revision))
            return None, ""
        rollout = await self._workers.propose()
        proposal = Proposal(revision, rollout.tokenizers, rollout.removed)
        await self._have_frontends_check(proposal)
        rollout.start_trial()
        try:
            await _until(rollout.trial_passed)
            await self._have_frontends_check(proposal)  # some may have started meanwhile
            return rollout, await self._adapters.follow(rollout.proposed) if self._adapters else ""
        except SetupError:
            rollout.abandon()
            raise

    async def _have_frontends_check(self, proposal: Proposal) -> None:
        self._proposal, had_frontends = proposal, bool(self._frontends)
        self._publish()
        await _until(lambda: self._frontends.all_checked(proposal.id))
        if had_frontends and not self._frontends:
            raise SetupError("Every frontend fell silent before it had checked its config.")
        if objection := self._frontends.objection(proposal.id):
            raise SetupError(objection)

    async def _roll(self, rollout: Rollout) -> str:
        """Does step 4 of a reload, and returns its summary. It returns early if another reload is asked for."""
        self._keep_needed_workers()
        rollout.roll()

        def finished() -> bool:
            return rollout.finished() and self._frontends.switching.isdisjoint(rollout.tokenizers)

        try:
            await _until(lambda: self._asked.is_set() or finished())
            return rollout.summary + ("" if finished() else " That is still under way, and another reload has begun.")
        except SetupError as error:
            raise SetupError(f"The new config is in force, but a worker failed, and is tried again. {error}") from error

    def _keep_needed_workers(self) -> None:
        if self._workers:
            self._workers.keep(self._frontends.needed)

    def _note_adapters_in_use(self) -> None:
        if self._adapters:
            is_known = self._frontends.all_serve({self._adapters.listing.revision})
            self._adapters.note_use(self._frontends.adapters_in_use() if is_known else None, self._now_s)

    def _publish(self) -> None:
        if self._adapters:
            self._router.send(self._adapters.listing)
        withheld = self._workers.withheld() if self._workers else []
        directive = Directive(self._workers is not None, self._proposal, self._committed, withheld, self._outcomes)
        self._router.send(directive)

    def _on_message(self, message: Relayed) -> None:
        match message:
            case Directive():
                self._echoed = True
            case FrontendStatus():
                self._frontends.record(message, self._now_s)
            case ReloadRequest(request, None):
                self.ask(request)
            case ReloadRequest(request, change) if change and request not in (*self._adapter_requests, *self._outcomes):
                self._adapter_requests.add(request)
                self._tasks.create_task(self._answer_adapter_request(request, change))


def _one_line(error: SetupError) -> str:
    """A message for the log and a terminal. It may quote a request's path, or a name in a stranger's file."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in " ".join(str(error).splitlines()))


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(_POLL_S)
