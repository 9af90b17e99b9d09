"""Asks a fleet to reload, for a signal or an HTTP request, and waits for the outcome."""

import asyncio
import contextlib
import logging
import secrets

from ...protocol.reloading import AdapterChange, Directive, Outcome, ReloadRequest
from ...protocol.routing import SILENCE_S
from ...protocol.sockets.dialer import Dialer
from .coordinator import MEETING_S, TICK_S, Coordinator

log = logging.getLogger(__name__)

PATIENCE_S = 3 * SILENCE_S
"""How long to wait with no word from a coordinator. A reload that has one takes as long as it needs."""


async def reload_for_signal(router_address: str, may_coordinate: bool) -> None:
    """Has the fleet reload, and logs the outcome, since the supervisor's log may be elsewhere."""
    outcome = await request_reload(router_address, may_coordinate)
    log.log(logging.INFO if outcome.succeeded else logging.ERROR, "SIGHUP: %s", outcome.message)


async def request_reload(router_address: str, may_coordinate: bool, adapter: AdapterChange | None = None) -> Outcome:
    """Has the fleet reload, or only change an `adapter`.

    If it has no supervisor and `may_coordinate` is set, this process stands in for one.
    """
    request, silent_s = ReloadRequest(secrets.token_hex(8), adapter), 0.0
    outcome: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
    stand_in: asyncio.Task[None] | None = None

    def hear(directive: Directive) -> None:
        nonlocal silent_s
        silent_s = 0.0
        if request.id in directive.outcomes and not outcome.done():
            outcome.set_result(directive.outcomes[request.id])

    with contextlib.ExitStack() as stack:
        router = stack.enter_context(contextlib.closing(Dialer(router_address, Directive, hear)))
        while not outcome.done() and silent_s < PATIENCE_S:
            router.send(request)
            await asyncio.wait([outcome], timeout=TICK_S)
            silent_s += TICK_S
            if may_coordinate and stand_in is None and silent_s >= MEETING_S:
                stand_in = asyncio.create_task(Coordinator(router_address).run())
                stack.callback(stand_in.cancel)
    if outcome.done():
        return outcome.result()
    message = f"The router or the supervisor has not answered for {PATIENCE_S:g} s. Try again once it is back."
    return Outcome(False, message, "no_answer")
