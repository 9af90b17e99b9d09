"""One frontend process's part in a reload: it checks each proposal, and applies those that are committed."""

import asyncio
import contextlib
import logging
import os
import socket
from collections.abc import Awaitable, Callable, Container, Mapping
from typing import TypeAlias

from ...frontend.revisions import Frontend, Revision
from ...frontend.settings import FrontendSettings
from ...protocol.errors import SetupError
from ...protocol.faults import trace
from ...protocol.reloading import Directive, FrontendStatus, Proposal, RevisionId
from ...protocol.sockets.dialer import Dialer
from .coordinator import TICK_S

log = logging.getLogger(__name__)

Reread: TypeAlias = Callable[[FrontendSettings], Awaitable[FrontendSettings]]


class Follower:
    """Keeps a frontend at the fleet's revision.

    A frontend that missed a proposal, since it was starting or cut off, rereads its config when it hears of the commit.
    """

    def __init__(
        self,
        frontend: Frontend,
        applied: RevisionId | None,
        reread: Reread,
        remember: Callable[[FrontendSettings, RevisionId], None],
    ) -> None:
        """`remember` is called with each applied revision's settings, so that a restart of this process uses them."""
        self._frontend = frontend
        self._reread = reread
        self._remember = remember
        self._name = f"{socket.gethostname()}/{os.getpid()}"
        self._applied = applied
        self._checked: RevisionId | None = None
        self._result: Revision | str | None = None  # of that check: what was loaded, or an objection
        self._directive = Directive(from_supervisor=False)
        self._changed = asyncio.Event()

    async def run(self) -> None:
        """Runs until cancelled."""
        self._router = Dialer(self._frontend.settings.router_address, Directive, self._on_directive)
        with contextlib.closing(self._router):
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._follow())
                while True:
                    self._report()
                    await asyncio.sleep(TICK_S)

    def _on_directive(self, directive: Directive) -> None:
        if directive != self._directive:
            self._directive = directive
            self._apply_if_committed()  # before the revision's workers are let in, which may have a new tokenizer
            self._report()
            self._changed.set()

    async def _follow(self) -> None:
        while await self._changed.wait():
            self._changed.clear()
            committed, proposal = self._directive.committed, self._directive.proposal
            if committed is not None and committed != self._applied:
                await self._check(Proposal(committed), supervised=False)
            elif proposal is None:
                self._result = None  # frees what a failed reload has loaded
            elif proposal.id != self._checked:
                await self._check(proposal, self._directive.from_supervisor)

    async def _check(self, proposal: Proposal, supervised: bool) -> None:
        """Rereads the config, and loads what it names. This frontend's streams pause while a tokenizer is parsed."""
        result: Revision | str
        try:
            result = await self._frontend.load(await self._reread(self._frontend.settings))
            if supervised:
                check_agreement(proposal, result.tokenizers, self._frontend.models)
        except SetupError as error:
            result = str(error)
        except Exception as error:  # no mistake in a file may stop a frontend that is serving
            log.error("Checking the config failed unexpectedly:\n%s", trace(error))
            result = f"Checking the config failed with {type(error).__name__}. The frontend's log has the details."
        self._checked, self._result = proposal.id, result
        self._apply_if_committed()
        self._report()
        self._changed.set()

    def _apply_if_committed(self) -> None:
        committed = self._directive.committed
        if committed is None or committed != self._checked or self._result is None:
            return
        if isinstance(self._result, str):
            log.error("The fleet has reloaded, but this frontend keeps its old config. %s", self._result)
        else:
            self._frontend.apply(self._result)
            self._remember(self._result.settings, committed)
        self._applied, self._result = committed, None

    def _report(self) -> None:
        frontend, objection = self._frontend, self._result if isinstance(self._result, str) else None
        frontend.follow_workers(self._directive.withheld)
        models = frontend.models, frontend.switching, frontend.needed, *frontend.adapters
        self._router.send(FrontendStatus(self._name, self._checked, objection, self._applied, *models))


def check_agreement(proposal: Proposal, tokenizers: Mapping[str, str], known: Container[str]) -> None:
    """Raises `SetupError` if a frontend's models, given as their `tokenizers`, disagree with the supervisor's.

    A frontend may serve only some of the supervisor's models. It may also keep `known` models that the supervisor
    lacks, since their workers were started by hand.
    """
    for name, digest in tokenizers.items():
        if name in proposal.removed or not (name in proposal.tokenizers or name in known):
            raise SetupError(f"A frontend's config has {name}, and the supervisor's does not. Make them agree.")
        if proposal.tokenizers.get(name, digest) != digest:
            raise SetupError(
                f"A frontend and the supervisor read different tokenizer files for {name}. Give both the same folder, "
                "or the same --revision."
            )
