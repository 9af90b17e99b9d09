"""The jobs that the launcher runs in child processes: a router, a frontend or a supervisor.

Each job imports its libraries only when it runs, so that a router restarts in a moment.
"""

import socket
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeAlias

import uvloop
from msgspec import Struct

from ..frontend.settings import FrontendSettings
from ..protocol.routing import Disaggregate
from .logs import LogStyle
from .plan import Plan


class JobContext(NamedTuple):
    """What the launcher gives a child's job to run with: its sockets, its folders and its ways to log and report."""

    sockets: list[socket.socket]
    scratch: Path  # a folder for this child alone
    common: Path  # a folder that all children share, and that is kept when one is replaced
    logs: LogStyle
    report: Callable[[str], None]  # tells the launcher of a failure


class RouterJob(Struct, frozen=True, tag="router"):
    disaggregate: Disaggregate

    def run(self, context: JobContext) -> None:
        from ..router.server import serve

        uvloop.run(serve(context.sockets[0], self.disaggregate))


class FrontendJob(Struct, frozen=True, tag="frontend"):
    settings: FrontendSettings
    number: int | None  # from 1, among the frontends that share a port; None if there is only one

    def run(self, context: JobContext) -> None:
        from ..frontend.server import serve

        # A scrape reaches any one of the frontends on a port, which must report the sum of them all.
        metrics_folder = context.common if self.number else None
        uvloop.run(serve(self.settings, context.sockets[0], metrics_folder))


class SupervisorJob(Struct, frozen=True, tag="supervisor"):
    plan: Plan
    router_address: str

    def run(self, context: JobContext) -> None:
        from .cluster.joining import join
        from .supervisor.process import start_own_ray, supervise

        if self.plan.ray_address is None:
            start_own_ray(self.plan, context.scratch)
        else:
            join(self.plan.ray_address)
        supervise(self.plan, self.router_address, context.logs, context.report)


Job: TypeAlias = RouterJob | FrontendJob | SupervisorJob


def kind_of(job: Job) -> str:
    """The job's kind: "router", "frontend" or "supervisor"."""
    return str(job.__struct_config__.tag)


def name_of(job: Job) -> str:
    """The job's name in the logs: its kind, followed by its number for one of several frontends."""
    return f"{kind_of(job)}-{job.number}" if isinstance(job, FrontendJob) and job.number else kind_of(job)


def has_remote_processes(job: Job) -> bool:
    """Whether the job has processes on other machines, which it must be given time to end."""
    return isinstance(job, SupervisorJob) and job.plan.ray_address is not None
