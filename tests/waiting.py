"""Waits on conditions, so that no test has to guess how long something takes."""

import asyncio
import time

POLL_S = 0.01
SLOWEST_POLL_S = 0.1


def wait_until(condition, timeout_s=30, poll_s=None):
    """The first true value of `condition()`.

    Unless `poll_s` is given, the polls thin out after half a second, so that they leave the cores to what is awaited.
    """
    began_s = time.monotonic()
    while not (value := condition()):
        waited_s = time.monotonic() - began_s
        assert waited_s < timeout_s, f"still false after {timeout_s} s: {condition}"
        time.sleep(poll_s or min(max(waited_s / 50, POLL_S), SLOWEST_POLL_S))
    return value


async def until(condition, timeout_s=30):
    """`wait_until`, for code that shares its event loop with what it waits for."""
    async with asyncio.timeout(timeout_s):
        while not (value := condition()):
            await asyncio.sleep(POLL_S)
    return value
