"""What the launcher has its children do. Each imports only its own libraries, so that a router restarts in a moment."""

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


class Provisions(NamedTuple):
    """What a child is given besides its job."""

    sockets: list[socket.socket]
    scratch: Path  # its own
    common: Path  # shared with the other children, and kept when they are replaced
    logs: LogStyle
    report: Callable[[str], None]


class RouterJob(Struct, frozen=True, tag="router"):
    disaggregate: Disaggregate

    def run(self, given: Provisions) -> None:
        from ..router.server import serve

        uvloop.run(serve(given.sockets[0], self.disaggregate))


class FrontendJob(Struct, frozen=True, tag="frontend"):
    settings: FrontendSettings
    number: int | None  # among those that share a port; None if it is alone

    def run(self, given: Provisions) -> None:
        from ..frontend.server import serve

        metrics_folder = given.common if self.number else None  # a scrape reaches any one, which must answer for all
        uvloop.run(serve(self.settings, given.sockets[0], metrics_folder))


class SupervisorJob(Struct, frozen=True, tag="supervisor"):
    plan: Plan
    router_address: str

    def run(self, given: Provisions) -> None:
        from .cluster.joining import join
        from .supervisor.process import start_own_ray, supervise

        if self.plan.ray_address is None:
            start_own_ray(self.plan, given.scratch)
        else:
            join(self.plan.ray_address)
        supervise(self.plan, self.router_address, given.logs, given.report)


Job: TypeAlias = RouterJob | FrontendJob | SupervisorJob


def kind_of(job: Job) -> str:
    return str(job.__struct_config__.tag)


def name_of(job: Job) -> str:
    """In the logs."""
    return f"{kind_of(job)}-{job.number}" if isinstance(job, FrontendJob) and job.number else kind_of(job)


def reaches_beyond(job: Job) -> bool:
    """Whether it has processes on other machines, which it must be given time to end."""
    return isinstance(job, SupervisorJob) and job.plan.ray_address is not None
