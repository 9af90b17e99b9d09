"""Runs the frontends and any other jobs as child processes on this machine, and restarts those that exit."""

import asyncio
import contextlib
import logging
import signal
import socket
import time
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from ...protocol.errors import SetupError
from ...protocol.log_stream import lost_lines
from ...protocol.secret import current_secret
from ...protocol.shared_counters import RESTARTS, SeriesId, SharedCounters, make_shared_memory
from ..cluster.scratch import scratch_folder
from ..logs import LogStyle
from .child import ChildSpec, run_child
from .jobs import Job, kind_of, name_of, needs_scratch

log = logging.getLogger(__name__)

AsyncFunction: TypeAlias = Callable[[], Coroutine[Any, Any, None]]

RESTART_INTERVAL_S = 1.0
"""The least time between two starts of one child."""

GRACE_S = 300.0
"""How long streams may go on after SIGTERM."""


@dataclass
class Child:
    """A job to keep running, and the listening socket that each of its processes inherits."""

    job: Job  # as the latest reload has left it
    listening: socket.socket | None = None


class Launcher:
    """Keeps children running until a signal. On SIGTERM, `others` stay until `frontends` finish their streams."""

    def __init__(self, frontends: Sequence[Child], others: Sequence[Child], logs: LogStyle) -> None:
        self._frontends = frontends
        self._others = others
        self._logs = logs
        self._memory = make_shared_memory(processes=1 + len(frontends) + len(others))
        self._counters = SharedCounters(self._memory)
        lost_lines.keep_in(self._counters, "launcher")
        self._ready = False
        self._failure: str | None = None
        self._winding_down = asyncio.Event()
        self._stopping = asyncio.Event()
        self._reload_asked = asyncio.Event()

    async def run(
        self,
        become_ready: AsyncFunction,
        *background: AsyncFunction,
        work: AsyncFunction | None = None,
        reload: AsyncFunction | None = None,
    ) -> None:
        """Runs the children, `become_ready` and the `background` functions, until a signal stops the launcher.

        `work`, if given, runs after `become_ready`, and its end also stops the launcher. Once the server is ready, each
        SIGHUP runs `reload`. Raises `SetupError` if `work` does, or if a child fails before the server is ready.

        A SIGHUP that comes while the children start is kept until the server is ready. One that comes before this call,
        as during the first downloads, ends the process.
        """
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, self._stopping.set)
        loop.add_signal_handler(signal.SIGTERM, self._wind_down)
        if reload:
            loop.add_signal_handler(signal.SIGHUP, self._reload_asked.set)
        never = asyncio.Event()
        async with asyncio.TaskGroup() as group:
            others = [group.create_task(self._keep_running(child, until=never)) for child in self._others]
            frontends = group.create_task(self._keep_frontends_running())
            starting = self._start(become_ready, work, reload)
            tasks = [group.create_task(each) for each in (starting, *(run() for run in background))]
            await self._stopping.wait()
            for task in (*tasks, frontends):
                task.cancel()
            await asyncio.wait([frontends])  # or they would see their workers go, and log that as a crash
            for task in others:
                task.cancel()
        if self._failure is not None:
            raise SetupError(self._failure)

    async def _start(
        self, become_ready: AsyncFunction, work: AsyncFunction | None, reload: AsyncFunction | None
    ) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None) as self._start_up:
                await become_ready()
        self._ready = True
        if work is not None:
            try:
                await work()
            except SetupError as error:
                self._failure = str(error)
            self._stopping.set()
        async with asyncio.TaskGroup() as reloads:
            while reload and await self._reload_asked.wait():
                self._reload_asked.clear()
                reloads.create_task(reload())

    async def _keep_frontends_running(self) -> None:
        async with asyncio.TaskGroup() as group:
            for child in self._frontends:
                group.create_task(self._keep_running(child, until=self._winding_down))
        self._stopping.set()

    async def _keep_running(self, child: Child, until: asyncio.Event) -> None:
        """Runs a child, and restarts it whenever it exits, until `until` is set or the launcher stops."""
        restarts = self._counters.values(SeriesId(RESTARTS, (kind_of(child.job),)))
        while not (until.is_set() or self._stopping.is_set()):
            next_start_s = time.monotonic() + RESTART_INTERVAL_S
            ending = await self._run_once(child, until)
            if not until.is_set():
                restarts[0] += 1
                self._fail(f"The {name_of(child.job)} process {ending}.")
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(next_start_s - time.monotonic()):
                        await until.wait()

    async def _run_once(self, child: Child, until: asyncio.Event) -> str:
        """Runs a child until it exits, and returns how it ended, as words for a message."""
        descriptors = [child.listening.fileno()] if child.listening else []
        try:
            with scratch_folder() if needs_scratch(child.job) else contextlib.nullcontext() as folder:
                scratch = str(folder) if folder else None
                spec = ChildSpec(child.job, self._logs, scratch, self._memory, descriptors, current_secret())
                status = await run_child(spec, partial(self._on_report, child), until)
        except (OSError, SetupError) as error:
            return f"could not start: {error}".rstrip(".")
        return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"

    def _on_report(self, child: Child, news: str | Job) -> None:
        """Takes a child's report of a failure, or its job after a reload."""
        if isinstance(news, str):
            return self._fail(news)
        child.job = news
        if not (self._ready or self._stopping.is_set()):
            # A reload came before the start-up ended. Stop that wait, whose models or key it may have removed.
            self._ready = True
            self._start_up.reschedule(0)
        return None

    def _fail(self, failure: str) -> None:
        """Logs a child's failure or, if the server was never ready, stops it, since a restart would only fail again."""
        if self._stopping.is_set():
            return
        if self._ready:
            log.warning("%s Starting another.", failure)
        else:
            self._failure = failure
            self._stopping.set()

    def _wind_down(self) -> None:
        """Handles SIGTERM: lets open streams finish, but stops at once before it is ready or at a second signal."""
        if not self._ready or self._winding_down.is_set():
            self._stopping.set()
            return
        log.info("Finishing the open requests. Another signal stops at once.")
        self._winding_down.set()
        for child in self._frontends:
            if child.listening:
                child.listening.close()
        asyncio.get_running_loop().call_later(GRACE_S, self._stopping.set)
