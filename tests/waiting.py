"""Waits on conditions, so that no test has to guess how long something takes."""

import asyncio
import time

POLL_S = 0.01


def wait_until(condition, timeout_s=30, poll_s=POLL_S):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout_s} s: {condition}"
        time.sleep(poll_s)
    return value


async def until(condition, timeout_s=30):
    """`wait_until`, for code that shares its event loop with what it waits for."""
    async with asyncio.timeout(timeout_s):
        while not (value := condition()):
            await asyncio.sleep(POLL_S)
    return value
