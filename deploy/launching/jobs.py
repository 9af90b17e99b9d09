"""The jobs that the launcher runs in child processes: a router, a frontend or a supervisor.

Each job imports its libraries only when it runs, so that a router restarts in a moment.
"""

import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeAlias

import uvloop
from msgspec import Struct, structs

from ...frontend.settings import FrontendSettings
from ...protocol.reloading import RevisionId
from ...protocol.routing import Disaggregate
from ...protocol.shared_counters import SharedCounters
from ..logs import LogStyle
from ..planning.plan import Plan
from ..reloading.invocation import Invocation


class JobContext(NamedTuple):
    """What the launcher gives a child's job to run with: its sockets, its counters and its ways to log and report."""

    sockets: list[socket.socket]
    scratch: Path | None  # a folder for this child alone, if it `needs_scratch`
    counters: SharedCounters  # which all children share, and which outlast each
    logs: LogStyle
    report: Callable[[str], None]  # tells the launcher of a failure
    remember: Callable[["Job"], None]  # after a reload, gives the launcher the job that a restart is to run


class RouterJob(Struct, frozen=True, tag="router"):
    disaggregate: Disaggregate

    def run(self, context: JobContext) -> None:
        from ...router.server import serve

        uvloop.run(serve(context.sockets[0], self.disaggregate))


class FrontendJob(Struct, frozen=True, tag="frontend"):
    settings: FrontendSettings
    number: int | None  # from 1, among the frontends that share a port; None if there is only one
    invocation: Invocation | None = None  # None if it takes no reloads
    revision: RevisionId | None = None  # the reload that gave it these settings

    def run(self, context: JobContext) -> None:
        from ...frontend.revisions import Frontend
        from ...frontend.server import serve
        from ..reloading.follower import Follower
        from ..reloading.reading import read_frontend_settings
        from ..reloading.requesting import request_reload

        if (invocation := self.invocation) is None:
            return uvloop.run(serve(self.settings, context.sockets[0], context.counters))

        def remember(settings: FrontendSettings, revision: RevisionId) -> None:
            context.remember(structs.replace(self, settings=settings, revision=revision))

        async def follow(frontend: Frontend) -> None:
            await Follower(frontend, self.revision, partial(read_frontend_settings, invocation), remember).run()

        reload = partial(request_reload, self.settings.router_address, not invocation.has_supervisor)
        return uvloop.run(serve(self.settings, context.sockets[0], context.counters, reload, follow))


class SupervisorJob(Struct, frozen=True, tag="supervisor"):
    plan: Plan
    router_address: str
    invocation: Invocation | None = None  # None if it takes no reloads

    def run(self, context: JobContext) -> None:
        from ..cluster.joining import join
        from ..supervisor.process import Reports, start_own_ray, supervise
        from ..supervisor.scratch_watch import ScratchWatch

        def remember(plan: Plan) -> None:
            context.remember(structs.replace(self, plan=plan))

        report = context.report
        if self.plan.ray_address is None:
            assert context.scratch is not None
            start_own_ray(self.plan, context.scratch)
            report = ScratchWatch(context.scratch, report).report
        else:
            join(self.plan.ray_address)
        supervise(
            self.plan, self.router_address, context.logs, self.invocation, Reports(report, context.report), remember
        )


Job: TypeAlias = RouterJob | FrontendJob | SupervisorJob


def kind_of(job: Job) -> str:
    """The job's kind: "router", "frontend" or "supervisor"."""
    return str(job.__struct_config__.tag)


def name_of(job: Job) -> str:
    """The job's name in the logs: its kind, followed by its number for one of several frontends."""
    return f"{kind_of(job)}-{job.number}" if isinstance(job, FrontendJob) and job.number else kind_of(job)


def needs_scratch(job: Job) -> bool:
    """Whether the job needs a temporary folder. Only a private Ray does, so a full disk stops no other job."""
    return isinstance(job, SupervisorJob) and job.plan.ray_address is None


def has_remote_processes(job: Job) -> bool:
    """Whether the job has processes on other machines, which it must be given time to end."""
    return isinstance(job, SupervisorJob) and job.plan.ray_address is not None
