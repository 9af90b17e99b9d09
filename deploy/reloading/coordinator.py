"""Takes a whole fleet through a reload, one at a time, so that either all of it changes or none does.

1. The supervisor rereads its config, and then each frontend rereads its own and loads what it would need.
2. One worker of each new kind loads its model, and gets no request. A failure up to here leaves everything as it was.
3. The revision is committed, and the frontends apply it.
4. The other workers are replaced, started and drained.
"""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Callable
from typing import NoReturn, Protocol

from ...protocol.errors import SetupError
from ...protocol.reloading import (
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
from ..supervisor.rollout import Rollout
from .roster import Roster

log = logging.getLogger(__name__)

TICK_S = HEARTBEAT_S / 2

MEETING_S = 4 * TICK_S
"""How long a new coordinator listens before it takes itself to know every frontend."""

_POLL_S = 0.05
_KEPT_OUTCOMES = 64


class Workers(Protocol):
    """The supervisor's side of a reload."""

    async def propose(self) -> Rollout:
        """Rereads the config, and returns the change that it asks for, not yet begun. Raises `SetupError`."""

    def commit(self, rollout: Rollout) -> None:
        """Makes the proposed plan the one that should be running."""

    def withheld(self) -> list[str]:
        """The workers that must get no request."""

    def keep(self, versions: set[Version]) -> None:
        """Keeps a worker for each of these superseded versions."""


class Coordinator:
    """Answers the requests for a reload that the router relays. With no `workers`, it reloads the frontends alone.

    Its clock runs only while the router relays its directives, so no frontend is given up for the router's absence.
    """

    def __init__(self, router_address: str, workers: Workers | None = None) -> None:
        self._router_address = router_address
        self._workers = workers
        self._roster = Roster()
        self._now_s = 0.0
        self._echoed = False
        self._proposal: Proposal | None = None
        self._committed: RevisionId | None = None
        self._requests: set[RequestId] = set()  # without an outcome
        self._outcomes: dict[RequestId, Outcome] = {}
        self._asked = asyncio.Event()  # by a request that the reload under way is too early for

    def ask(self, request: RequestId | None = None) -> None:
        """Asks for a reload that begins after now. Requests that wait together share one."""
        if (request := request or secrets.token_hex(8)) not in self._requests and request not in self._outcomes:
            self._requests.add(request)
            self._asked.set()

    async def run(self) -> None:
        """Runs until cancelled."""
        self._router: Dialer[Relayed] = Dialer(self._router_address, Relayed, self._on_message)
        with contextlib.closing(self._router):
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._answer_requests())
                while True:
                    self._publish()
                    await asyncio.sleep(TICK_S)
                    if self._echoed:
                        self._now_s, self._echoed = self._now_s + TICK_S, False
                        self._roster.expire(self._now_s)
                        self._keep_needed_workers()

    async def _answer_requests(self) -> NoReturn:
        while True:
            await self._asked.wait()
            await _until(lambda: self._now_s >= MEETING_S)
            self._asked.clear()
            requests = list(self._requests)
            log.info("Reloading.")
            try:
                outcome = Outcome(True, await self._reload())
            except SetupError as error:
                outcome = Outcome(False, " ".join(str(error).splitlines()))
            log.log(logging.INFO if outcome.succeeded else logging.ERROR, "%s", outcome.message)
            earlier = list(self._outcomes.items())[-_KEPT_OUTCOMES:]
            self._outcomes = dict(earlier) | dict.fromkeys(requests, outcome)
            self._requests.difference_update(requests)
            self._publish()

    async def _reload(self) -> str:
        """Reloads the fleet, and says what has changed. Raises `SetupError`."""
        revision = secrets.token_hex(8)
        try:
            rollout = await self._prepare(revision)
        except SetupError as error:
            raise SetupError(f"The reload failed, and nothing was changed. {error}") from error
        finally:
            self._proposal = None
        if self._workers and rollout:
            self._workers.commit(rollout)
        self._committed = revision
        self._publish()
        await _until(lambda: self._roster.all_applied(revision))
        reloaded = f"Reloaded {len(self._roster)} frontend{'' if len(self._roster) == 1 else 's'}."
        if rollout is None:
            return f"{reloaded} No supervisor answers, so the workers are as they were."
        sentences = [reloaded, await self._roll(rollout)]
        for model in rollout.tokenizers:
            if lacking := self._roster.lacking(model):
                sentences.append(f"{model} is missing from the config of {lacking} of the frontends.")
        return " ".join(sentences)

    async def _prepare(self, revision: RevisionId) -> Rollout | None:
        """Returns once nothing stands in the revision's way, with its new workers loaded. Raises `SetupError`."""
        if self._workers is None:
            await self._consult_frontends(Proposal(revision))
            return None
        rollout = await self._workers.propose()
        proposal = Proposal(revision, rollout.tokenizers, rollout.removed)
        await self._consult_frontends(proposal)
        rollout.start_trial()
        try:
            await _until(rollout.trial_passed)
            await self._consult_frontends(proposal)  # some may have started meanwhile
        except SetupError:
            rollout.abandon()
            raise
        return rollout

    async def _consult_frontends(self, proposal: Proposal) -> None:
        self._proposal, had_frontends = proposal, bool(self._roster)
        self._publish()
        await _until(lambda: self._roster.all_checked(proposal.id))
        if had_frontends and not self._roster:
            raise SetupError("Every frontend fell silent before it had checked its config.")
        if objection := self._roster.objection(proposal.id):
            raise SetupError(objection)

    async def _roll(self, rollout: Rollout) -> str:
        """Has the other workers follow, and says how that went. A new request does not wait for them."""
        self._keep_needed_workers()
        rollout.roll()

        def finished() -> bool:
            return rollout.finished() and self._roster.switching.isdisjoint(rollout.tokenizers)

        try:
            await _until(lambda: self._asked.is_set() or finished())
            return rollout.summary + ("" if finished() else " That is still under way, and another reload has begun.")
        except SetupError as error:
            raise SetupError(f"The new config is in force, but a worker failed, and is tried again. {error}") from error

    def _keep_needed_workers(self) -> None:
        if self._workers:
            self._workers.keep(self._roster.needed)

    def _publish(self) -> None:
        withheld = self._workers.withheld() if self._workers else []
        directive = Directive(self._workers is not None, self._proposal, self._committed, withheld, self._outcomes)
        self._router.send(directive)

    def _on_message(self, message: Relayed) -> None:
        match message:
            case Directive():
                self._echoed = True
            case FrontendStatus():
                self._roster.hear(message, self._now_s)
            case ReloadRequest():
                self.ask(message.id)


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(_POLL_S)
