"""Ends a router that has frozen, so that it is replaced like one that has died."""

import asyncio
import contextlib
import logging

import psutil

from ..protocol.routing import HEARTBEAT_S, SILENCE_S, Fleet, Subscribe
from ..protocol.sockets import Dialer

log = logging.getLogger(__name__)

PATIENCE_BEATS = round(3 * SILENCE_S / HEARTBEAT_S)
"""Counted in the watchdog's own beats, so that a pause of the whole machine is not held against the router."""


async def watch_router(address: str) -> None:
    """Runs until cancelled. The router has to be on this machine."""
    router: psutil.Process | None = None  # unlike a bare id, it cannot come to mean another process
    silent_beats = 0

    def hear(fleet: Fleet) -> None:
        nonlocal router, silent_beats
        with contextlib.suppress(psutil.NoSuchProcess):
            router, silent_beats = psutil.Process(fleet.router_pid), 0

    with contextlib.closing(Dialer(address, Fleet, hear)) as dialer:
        while True:
            dialer.send(Subscribe())
            await asyncio.sleep(HEARTBEAT_S)
            silent_beats += 1
            if router and silent_beats == PATIENCE_BEATS:
                with contextlib.suppress(psutil.NoSuchProcess):
                    router.kill()
                    log.warning("The router has been silent for %g s.", PATIENCE_BEATS * HEARTBEAT_S)
