"""The routes for those who run the server: probes, metrics, the state of the fleet, and draining."""

import ipaddress
from http import HTTPStatus

from fastapi import FastAPI, Response
from fastapi import Request as HttpRequest
from msgspec import Struct
from msgspec.structs import asdict
from prometheus_client import CONTENT_TYPE_LATEST

from ..protocol.generation import Drain
from ..protocol.routing import Member, Role, State, WorkerId
from .errors import Forbidden, UnknownWorker
from .responses import JsonResponse
from .schemas import Schemas
from .service import Service


class Status(Struct):
    status: str


class RouterStatus(Struct):
    pid: int | None  # None until a router has answered


class WorkerStatus(Struct):
    id: WorkerId
    model: str
    role: Role
    state: State
    host: str
    pid: int
    simulated: bool
    running: int
    waiting: int
    blocks_total: int
    blocks_in_use: int
    blocks_fetched: int

    @classmethod
    def of(cls, member: Member) -> "WorkerStatus":
        known = asdict(member.worker) | asdict(member.occupancy)
        return cls(*(known[field] for field in cls.__struct_fields__))


class FleetStatus(Struct):
    router: RouterStatus
    workers: list[WorkerStatus]


def add_routes(app: FastAPI, service: Service, schemas: Schemas) -> None:
    @app.get("/live", openapi_extra=schemas.operation(Status))
    async def live() -> Response:
        """200 while the process runs."""
        return JsonResponse(Status("ok"))

    @app.get("/health", openapi_extra=schemas.operation(Status))
    async def health() -> Response:
        """200 once every model has come up, and from then on while any can be served. Otherwise 503."""
        if service.healthy:
            return JsonResponse(Status("ok"))
        return JsonResponse(Status("unavailable"), HTTPStatus.SERVICE_UNAVAILABLE)

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        """This frontend's counters and the workers' gauges, in Prometheus' text format."""
        report = await service.client.fleet()
        return Response(service.metrics.render(report.members if report else []), media_type=CONTENT_TYPE_LATEST)

    @app.get("/fleet", openapi_extra=schemas.operation(FleetStatus))
    async def fleet() -> Response:
        """The router and its workers."""
        report = await service.client.fleet()
        dead = service.membership.dead()  # a frontend knows before the router does
        workers = [WorkerStatus.of(each) for each in report.members if each.worker.id not in dead] if report else []
        return JsonResponse(FleetStatus(RouterStatus(report.router_pid if report else None), workers))

    @app.post("/fleet/{worker_id}/drain", status_code=202, openapi_extra=schemas.operation(Status, status=202))
    async def drain(worker_id: str, http: HttpRequest) -> Response:
        """Moves a worker's streams elsewhere, after which it exits. Only for clients on the server's own machine."""
        _require_operator(http)
        if worker_id not in service.membership.links:
            known = ", ".join(service.membership.links) or "none"
            raise UnknownWorker(f"There is no worker {worker_id!r} to drain. The workers are: {known}.", "worker_id")
        service.client.to_worker(worker_id, Drain())
        return JsonResponse(Status("draining"), HTTPStatus.ACCEPTED)


def _require_operator(http: HttpRequest) -> None:
    if http.client is None or not _is_loopback(http.client.host):
        raise Forbidden("Workers can be drained only from the server's own machine, over loopback.")
    # Any web page can make a browser post to loopback, and can point its own host name there.
    own_page = f"{http.url.scheme}://{http.url.netloc}" if _is_loopback(http.url.hostname or "") else None
    if http.headers.get("origin", own_page) != own_page:
        raise Forbidden("Workers cannot be drained from another site's page.")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host == "localhost"
