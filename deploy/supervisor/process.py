"""The supervisor's process: its connection to Ray, its signals, and its workers' logs.

Ray reads its settings as it is imported, so modules that import Ray are imported only after this process has joined.
"""

import asyncio
import contextlib
import io
import logging
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil

from ...protocol.adapter_list import ServedAdapter
from ...protocol.errors import SetupError
from ...protocol.secret import current_secret
from ..adapters.catalog import AdapterPlan
from ..cluster.joining import start_private
from ..cluster.nodes import cluster_gpus, own_node
from ..logs import LogStyle
from ..planning.plan import Plan
from ..reloading.invocation import Invocation
from ..reloading.reading import read_adapter, read_plan
from ..signals import run_until_signalled
from .rank import FleetConfig

log = logging.getLogger(__name__)

HANDOVER_S = 30.0
"""How long to wait for Ray to notice that the previous supervisor has gone."""

_VITAL_PROCESSES = ("gcs_server", "raylet")


class Reports(NamedTuple):
    """The callbacks that are told of failures, in a sentence or two."""

    worker: Callable[[str], None]  # for a worker, which is then replaced
    adapter: Callable[[str], None]  # for an adapter in the first config that its model cannot run


def start_own_ray(plan: Plan, scratch: Path) -> None:
    """Starts a private Ray that is large enough for the plan. If Ray or this process ends, so does the other."""
    os.chdir(scratch)
    start_private(scratch, sum(pool.max_ranks for pool in plan.pools), plan.gpus)
    for child in psutil.Process().children():
        if child.name() in _VITAL_PROCESSES:
            threading.Thread(target=_end_with, args=(child,), daemon=True).start()


def supervise(
    plan: Plan,
    router_address: str,
    logs: LogStyle,
    invocation: Invocation | None,
    reports: Reports,
    remember: Callable[[Plan], None] = lambda _: None,
) -> None:
    """Runs the supervisor, in a process that has joined Ray.

    SIGTERM leaves the workers serving, for the next supervisor to adopt. SIGINT removes them, and SIGHUP reloads.
    After SIGKILL to `serve` on a cluster, the workers stay until a fleet of that name starts again.

    `remember` is told each plan that a reload puts in force.
    """
    import ray

    from .adapter_manager import AdapterManager
    from .server import Supervisor

    async def reread(running: Plan) -> Plan:
        if invocation is None:
            raise SetupError("This server was started for one job.")
        gpus = running.gpus if running.ray_address is None else await asyncio.to_thread(cluster_gpus)
        return await read_plan(invocation, running, gpus)

    async def read(name: str, root: str, base: str, adapters: AdapterPlan) -> ServedAdapter:
        return await read_adapter(invocation.folder if invocation else "/", name, root, base, adapters)

    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # an orderly exit would wait on Ray
    ray._private.worker.global_worker._filter_logs_by_job = False  # or adopted workers' lines would be dropped
    with contextlib.redirect_stdout(_WorkerLines()), contextlib.redirect_stderr(_WorkerLines()):
        if plan.ray_address is not None:
            _end_with_own_node()
        _lock_fleet_name(plan.fleet_name)
        fleet_config = FleetConfig(plan.fleet_name, router_address, logs, current_secret())
        make_adapter_manager = partial(AdapterManager, read=read, report=reports.adapter)
        supervisor = Supervisor(plan, fleet_config, reports.worker, reread, remember, make_adapter_manager)
        run_until_signalled(supervisor.run(), signal.SIGINT)
        supervisor.remove_workers()
        supervisor.adapters.forget()


def _lock_fleet_name(fleet_name: str) -> None:
    """Makes this the fleet's only supervisor, since two would take each other's workers.

    The lock is a named placement group: Ray gives a name to one owner, until that owner has gone.
    """
    from ray.exceptions import RaySystemError
    from ray.util import get_placement_group, placement_group

    name, deadline_s = f"tokenyard/{fleet_name}", time.monotonic() + HANDOVER_S
    while time.monotonic() < deadline_s:
        try:
            get_placement_group(name)  # looks first, since Ray logs an error for each refusal
        except ValueError:
            with contextlib.suppress(RaySystemError):
                placement_group([{"node:__internal_head__": 0.001}], name=name)
                return
        time.sleep(1)
    raise SetupError(f"This Ray cluster already has a supervisor for {fleet_name!r}. Pass another --fleet-name.")


def _end_with_own_node() -> None:
    """Makes this process exit with its node's raylet. It would otherwise stay, and be unable to start any worker."""
    flag = f"--node_id={own_node().id}"
    for process in psutil.process_iter(["name", "cmdline"]):
        if process.info["name"] == "raylet" and flag in (process.info["cmdline"] or ()):
            threading.Thread(target=_end_with, args=(process,), daemon=True).start()


def _end_with(process: psutil.Process) -> None:
    """Exits this process when one of Ray's own processes dies."""
    name = process.name()
    process.wait()
    log.error("Ray's %s has died.", name)
    os._exit(1)


class _WorkerLines(io.TextIOBase):
    """A stream for what Ray prints. It passes on the workers' log lines, and drops Ray's own remarks."""

    _FROM_WORKER = re.compile(r"\(Rank pid=\d+(?:, ip=[^)]+)?\) (.*)", re.DOTALL)

    def write(self, text: str) -> int:
        if line := self._FROM_WORKER.match(text):
            with contextlib.suppress(OSError):  # the terminal has been closed
                print(line[1], file=sys.__stderr__, flush=True)
        return len(text)

    def fileno(self) -> int:
        return 2
