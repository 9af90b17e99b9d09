"""Lets a measurement end in good order when it is told to stop, or when its terminal or pipe goes away."""

import asyncio
import contextlib
import errno
import os
import signal
import sys
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, Self, TextIO, cast


class StopSignals(contextlib.AbstractContextManager["StopSignals"]):
    """Within this block, SIGINT, SIGTERM and SIGHUP all raise `KeyboardInterrupt`, up to the end of `run`.

    Only the first signal does. Later ones, and any after `run`, are ignored, so that the results are saved and the
    helper processes ended: `timeout` sends its signal twice, and so does a terminal that is closed.
    """

    _action: Callable[[], object] | None = None  # what the next signal does

    def __enter__(self) -> Self:
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
        self._previous = {number: each for number, each in handlers.items() if each != signal.SIG_IGN}  # for `nohup`
        self._on_first(_raise_interrupt)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def run(self, main: Coroutine[Any, Any, None], runner: Callable[..., None] = asyncio.run) -> None:
        """Runs the measurement. A signal cancels it, so `KeyboardInterrupt` comes only once it has cleaned up."""

        async def cancellable() -> None:
            task = asyncio.create_task(main)
            self._on_first(lambda: task.get_loop().call_soon_threadsafe(task.cancel))
            try:
                await task
            finally:
                self._action = None

        try:
            runner(cancellable())
        except asyncio.CancelledError:
            raise KeyboardInterrupt from None

    def _on_first(self, action: Callable[[], object]) -> None:
        """Sets what the next signal does. It reinstalls the handlers, since Ray installs its own as it starts."""
        self._action = action
        for number in self._previous:
            signal.signal(number, self._handle)

    def _handle(self, *_: object) -> None:
        action, self._action = self._action, None
        if action:
            action()


def _raise_interrupt() -> None:
    raise KeyboardInterrupt


@contextlib.contextmanager
def tolerating_closed_output() -> Iterator[None]:
    """Within this block, printing to a closed pipe or terminal is ignored instead of raising an error."""
    stdout, stderr = (cast(TextIO, _TolerantStream(each)) for each in (sys.stdout, sys.stderr))
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        yield


class _TolerantStream:
    """An unbuffered text stream that writes to /dev/null once its reader has gone."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            with open(os.devnull, "w") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self._stream.fileno())
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
