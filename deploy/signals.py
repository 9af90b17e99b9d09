"""Runs a server's main coroutine until the process is told to stop."""

import asyncio
import contextlib
import signal
from collections.abc import Coroutine
from typing import Any

import uvloop


def run_until_signalled(main: Coroutine[Any, Any, None], *signals: signal.Signals) -> None:
    async def run() -> None:
        running = asyncio.create_task(main)
        for number in signals:
            asyncio.get_running_loop().add_signal_handler(number, running.cancel)
        with contextlib.suppress(asyncio.CancelledError):
            await running

    uvloop.run(run())
