"""`tokenyard serve`: runs a router, the frontends and a supervisor on this machine, and keeps them running."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import tempfile
import time

from ..protocol.errors import SetupError
from ..protocol.sockets import address_of
from ..protocol.tasks import read_task
from .child import Assignment, Component, run_child
from .download import find_model
from .gpus import count_gpus
from .layout import check, lay_out, may_use_gpus
from .listening import listen, url_of
from .logs import log_as
from .options import ServeOptions
from .plan import Plan, Served, make_plan
from .progress import ready_message, wait_until_ready
from .watchdog import watch_router

log = logging.getLogger(__name__)

RESTART_INTERVAL_S = 1.0
"""The least time between two starts of one child."""

GRACE_S = 300.0
"""How long streams may go on after SIGTERM."""


def launch(options: ServeOptions) -> None:
    """Returns once a signal has stopped the server. Raises `SetupError` if anything fails before it is ready."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # KeyboardInterrupt would wait for the downloads under way
    log_as("serve")
    with listen(options.host, options.port) as http, listen("127.0.0.1", 0) as router:
        asyncio.run(Launcher(_prepare(options.each_model()), http, router).run())


def _prepare(models: list[ServeOptions]) -> Plan:
    """The weights are downloaded last, when nothing else stands in the way."""
    gpus = count_gpus() if any(map(may_use_gpus, models)) else 0
    check(models, gpus)
    tasks = [read_task(find_model(each.source, each.revision, weights=False)) for each in models]
    layouts = lay_out(list(zip(models, tasks, strict=True)), gpus)
    folders = [find_model(each.source, each.revision, weights=each.engine != "simulated") for each in models]
    return make_plan(list(map(Served, models, folders, tasks, layouts)), gpus)


class Launcher:
    def __init__(self, plan: Plan, http: socket.socket, router: socket.socket) -> None:
        self._plan = plan
        self._http = http
        self._router = router
        self._ready = False
        self._failure: str | None = None
        self._winding_down = asyncio.Event()  # the frontends are finishing their streams
        self._stopping = asyncio.Event()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, self._stopping.set)
        loop.add_signal_handler(signal.SIGTERM, self._wind_down)
        never = asyncio.Event()
        async with asyncio.TaskGroup() as group:
            tasks = [
                group.create_task(self._keep("supervisor", [], until=never)),
                group.create_task(self._keep("router", [self._router], until=never)),
                group.create_task(watch_router(address_of(self._router))),
                group.create_task(self._keep_frontends()),
                group.create_task(self._announce()),
            ]
            await self._stopping.wait()
            for task in tasks:
                task.cancel()
        if self._failure is not None:
            raise SetupError(self._failure)

    async def _announce(self) -> None:
        url = url_of(self._http)
        await wait_until_ready(self._plan, url)
        self._ready = True
        print(ready_message(self._plan, url), flush=True)

    async def _keep_frontends(self) -> None:
        async with asyncio.TaskGroup() as group:
            for _ in range(self._plan.frontends):
                group.create_task(self._keep("frontend", [self._http], until=self._winding_down))
        self._stopping.set()

    async def _keep(self, component: Component, sockets: list[socket.socket], until: asyncio.Event) -> None:
        while not until.is_set():
            next_start_s = time.monotonic() + RESTART_INTERVAL_S
            ending = await self._run_once(component, sockets, until)
            if not until.is_set():
                self._fail(f"The {component} {ending}.")
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(until.wait(), next_start_s - time.monotonic())

    async def _run_once(self, component: Component, sockets: list[socket.socket], until: asyncio.Event) -> str:
        """Says how the child ended."""
        descriptors = [each.fileno() for each in sockets]
        try:
            # Not under TMPDIR, which is often too long a path for the Unix sockets that Ray keeps here.
            with tempfile.TemporaryDirectory(prefix="tokenyard-", dir=os.environ.get("RAY_TMPDIR", "/tmp")) as scratch:
                assignment = Assignment(component, self._plan, address_of(self._router), scratch, descriptors)
                status = await run_child(assignment, self._fail, until)
        except OSError as error:
            return f"could not start: {error}"
        return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"

    def _fail(self, failure: str) -> None:
        """Before the server has been ready, the same start would only fail again."""
        if self._ready:
            log.warning("%s Starting another.", failure)
        elif not self._stopping.is_set():
            self._failure = failure
            self._stopping.set()

    def _wind_down(self) -> None:
        if not self._ready or self._winding_down.is_set():
            self._stopping.set()
            return
        log.info("Finishing the open requests. Another signal stops at once.")
        self._winding_down.set()
        self._http.close()
        asyncio.get_running_loop().call_later(GRACE_S, self._stopping.set)
