"""Shows how a batch is going: as a line that is redrawn on a terminal, and elsewhere as a log line now and then."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

from rich.console import Console
from rich.live import Live
from rich.text import Text

from ..console.terminal import one_line
from .output_file import OutputFile, Result

log = logging.getLogger(__name__)

_REDRAW_S = 0.25
_LOG_S = 10.0
_MOST_ERRORS = 5


class Progress:
    """The figures of one run. Its rate leaves out the results that earlier runs wrote."""

    def __init__(self, output: OutputFile, total: int, warn: Callable[[str], None]) -> None:
        self._output = output
        self._total = total
        self._warn = warn
        self._began_s = time.monotonic()
        self._answered = self._failed = 0
        self._retry_reason = ""  # why the latest try was turned away, unless an answer has come since

    def answered(self, result: Result) -> None:
        self._answered += 1
        self._retry_reason = ""
        if result.error is not None:
            self._failed += 1
            if self._failed <= _MOST_ERRORS:
                self._warn(one_line(f"{result.custom_id!r} failed: {result.error.get('message')}"))

    def turned_away(self, reason: str) -> None:
        self._retry_reason = reason

    def __str__(self) -> str:
        done, rate = len(self._output.done), self._answered / max(time.monotonic() - self._began_s, 1e-3)
        line = f"{done:,} of {self._total:,} done ({100 * done // self._total}%), {len(self._output.failed):,} failed"
        if rate:
            line += f", {rate:,.1f} a second, {timedelta(seconds=round((self._total - done) / rate))} left"
        return f"{line}. Trying again: {self._retry_reason}" if self._retry_reason else line


@contextlib.contextmanager
def showing_progress(output: OutputFile, total: int) -> Iterator[Progress]:
    """Shows a run's progress on standard error, from the running loop, until the block ends."""
    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    progress = Progress(output, total, warn=console.print if console.is_terminal else log.warning)

    async def show(live: Live) -> None:
        while True:
            if console.is_terminal:
                live.update(Text(str(progress), no_wrap=True, overflow="ellipsis"), refresh=True)
            else:
                log.info("%s", progress)
            await asyncio.sleep(_REDRAW_S if console.is_terminal else _LOG_S)

    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:
        task = asyncio.create_task(show(live))
        try:
            yield progress
        finally:
            task.cancel()
