"""Asks a fleet to reload, for a signal or an HTTP request, and waits for the outcome."""

import asyncio
import contextlib
import logging
import secrets

from ...protocol.reloading import AdapterChange, Directive, Outcome, ReloadRequest
from ...protocol.routing import SILENCE_S
from ...protocol.sockets.dialer import Dialer
from .coordinator import DISCOVERY_S, TICK_S, Coordinator

log = logging.getLogger(__name__)

SILENCE_TIMEOUT_S = 3 * SILENCE_S
"""How long to wait while no coordinator is heard. While one is, a reload may take any time."""


async def reload_for_signal(router_address: str, may_coordinate: bool) -> None:
    """Has the fleet reload, and logs the outcome, since the supervisor's log may be elsewhere."""
    outcome = await request_reload(router_address, may_coordinate)
    log.log(logging.INFO if outcome.succeeded else logging.ERROR, "SIGHUP: %s", outcome.message)


async def request_reload(router_address: str, may_coordinate: bool, adapter: AdapterChange | None = None) -> Outcome:
    """Asks the fleet to reload or, given an `adapter`, only to load or unload that. Returns the outcome.

    With `may_coordinate`, this process coordinates the reload itself if no supervisor answers.
    """
    request, silent_s = ReloadRequest(secrets.token_hex(8), adapter), 0.0
    outcome: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
    own_coordinator: asyncio.Task[None] | None = None

    def on_directive(directive: Directive) -> None:
        nonlocal silent_s
        silent_s = 0.0
        if request.id in directive.outcomes and not outcome.done():
            outcome.set_result(directive.outcomes[request.id])

    with contextlib.ExitStack() as stack:
        router = stack.enter_context(contextlib.closing(Dialer(router_address, Directive, on_directive)))
        while not outcome.done() and silent_s < SILENCE_TIMEOUT_S:
            router.send(request)
            await asyncio.wait([outcome], timeout=TICK_S)
            silent_s += TICK_S
            if may_coordinate and own_coordinator is None and silent_s >= DISCOVERY_S:
                own_coordinator = asyncio.create_task(Coordinator(router_address).run())
                stack.callback(own_coordinator.cancel)
    if outcome.done():
        return outcome.result()
    message = f"The router or the supervisor has not answered for {SILENCE_TIMEOUT_S:g} s. Try again once it is back."
    return Outcome(False, message, "no_answer")
