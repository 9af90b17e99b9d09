"""Runs one component in this process. Each imports only its own libraries, so that a router restarts in a moment."""

import socket
from collections.abc import Callable
from pathlib import Path

import uvloop

from .plan import Plan


def run_router(plan: Plan, listening: socket.socket) -> None:
    from ..router.server import serve

    uvloop.run(serve(listening, plan.disaggregate))


def run_frontend(plan: Plan, router_address: str, listening: socket.socket) -> None:
    from ..frontend.server import serve
    from ..frontend.settings import FrontendSettings

    uvloop.run(serve(FrontendSettings(plan.models, router_address), listening))


def run_supervisor(plan: Plan, router_address: str, scratch: Path, report: Callable[[str], None]) -> None:
    from .supervisor.embedded import embedded_ray

    with embedded_ray(plan, scratch) as environment:
        from .supervisor.server import Supervisor  # imports Ray, which reads its settings as it is imported

        uvloop.run(Supervisor(plan.pools, router_address, environment, report).run())
