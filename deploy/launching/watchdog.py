"""Ends a router that has frozen, so that it is replaced like one that has died."""

import asyncio
import contextlib
import logging

import psutil

from ...protocol.routing import HEARTBEAT_S, SILENCE_S, Fleet, Subscribe
from ...protocol.sockets.dialer import Dialer

log = logging.getLogger(__name__)

TIMEOUT_BEATS = round(3 * SILENCE_S / HEARTBEAT_S)
"""How many heartbeats the router may miss. Counting beats ignores a pause of the whole machine."""


async def watch_router(address: str) -> None:
    """Kills the router whenever it stops answering, until cancelled. The router must be on this machine."""
    router: psutil.Process | None = None  # unlike a bare id, it cannot come to mean another process
    silent_beats = 0

    def on_fleet(fleet: Fleet) -> None:
        nonlocal router, silent_beats
        with contextlib.suppress(psutil.NoSuchProcess):
            router, silent_beats = psutil.Process(fleet.router_pid), 0

    with contextlib.closing(Dialer(address, Fleet, on_fleet)) as dialer:
        while True:
            dialer.send(Subscribe())
            await asyncio.sleep(HEARTBEAT_S)
            silent_beats += 1
            if router and silent_beats == TIMEOUT_BEATS:
                with contextlib.suppress(psutil.NoSuchProcess):
                    router.kill()
                    log.warning("The router has been silent for %g s.", TIMEOUT_BEATS * HEARTBEAT_S)
