"""The routes for those who run the server: probes, its version, metrics, the state of the fleet, and draining."""

import asyncio
import logging
from collections.abc import Iterable, Mapping
from http import HTTPStatus
from importlib.metadata import version

from fastapi import FastAPI, Response
from fastapi import Request as HttpRequest
from msgspec import Struct
from msgspec.structs import asdict

from ...protocol.adapter_list import ServedAdapter
from ...protocol.generation import Drain
from ...protocol.metrics import CONTENT_TYPE, exposition, worker_series
from ...protocol.routing import Fleet, Member, Role, State, Transport, WorkerId
from ..asgi.access import Caller
from ..asgi.context import RequestContext
from ..asgi.responses import JsonResponse
from ..asgi.schemas import Schemas
from ..core.errors import UnknownWorker
from ..serving.vllm_series import vllm_series
from .service import Service

log = logging.getLogger(__name__)


class Status(Struct):
    status: str


class Version(Struct):
    version: str


class RouterStatus(Struct):
    pid: int | None  # None until a router has answered


class WorkerStatus(Struct):
    id: WorkerId
    model: str
    identity: str | None  # the identity of its model; None until that is loaded
    role: Role
    state: State
    host: str
    pid: int
    simulated: bool
    fallbacks: tuple[str, ...]  # the operations that failed the self-check, and so run as plain torch
    running: int
    waiting: int
    blocks_total: int
    blocks_in_use: int
    blocks_cached: int
    blocks_fetched: int
    blocks_pinned: int
    kv_transport: Transport | None  # None if it has no KV for peers to fetch
    kv_fetch_bytes_per_s: float | None  # None if it has fetched nothing in the last minute
    adapters: list[str]  # the names of those on its device

    @classmethod
    def of(cls, member: Member, adapters: Iterable[ServedAdapter] = ()) -> "WorkerStatus":
        card = member.worker.card
        known = asdict(member.worker) | asdict(member.occupancy)
        known["identity"] = card.identity if card else None
        known["fallbacks"] = card.fallbacks if card else ()
        known["kv_transport"] = member.rates.fetch_transport or member.worker.kv_transport
        rate = member.rates.fetch_tokens_per_s
        known["kv_fetch_bytes_per_s"] = rate and rate * member.worker.kv_token_bytes
        held = set(member.occupancy.adapters)
        known["adapters"] = [each.name for each in adapters if each.id in held and each.model == member.worker.model]
        return cls(*(known[field] for field in cls.__struct_fields__))


class FleetStatus(Struct):
    router: RouterStatus
    workers: list[WorkerStatus]


def _probe_answer(passes: bool) -> Response:
    return JsonResponse(Status("ok")) if passes else JsonResponse(Status("unavailable"), HTTPStatus.SERVICE_UNAVAILABLE)


def _may_see(caller: Caller, labels: Mapping[str, str]) -> bool:
    """Whether a caller may see what has these labels: its own usage and models or, for a monitor or admin, all."""
    if caller.rights.sees_everything:
        return True
    model = labels.get("model", labels.get("model_name"))
    return labels.get("key", caller.name) == caller.name and (model is None or caller.rights.allows_model(model))


def add_routes(app: FastAPI, service: Service, schemas: Schemas) -> None:
    release = Version(version("tokenyard"))

    def live_members(report: Fleet | None) -> list[Member]:
        dead = service.membership.dead()  # a frontend sees a worker die before the router does
        return [each for each in report.members if each.worker.id not in dead] if report else []

    @app.get("/live", openapi_extra=schemas.operation(Status))
    async def live() -> Response:
        """200 while the process runs."""
        return JsonResponse(Status("ok"))

    @app.get("/health", openapi_extra=schemas.operation(Status))
    async def health() -> Response:
        """200 once every model has come up, and from then on while any can be served. Otherwise 503."""
        return _probe_answer(service.healthy)

    @app.get("/ready", openapi_extra=schemas.operation(Status))
    async def ready() -> Response:
        """200 once the router has answered, even with no worker, unless the workers have another tokenizer."""
        return _probe_answer(service.ready)

    @app.get("/version", openapi_extra=schemas.operation(Version))
    async def get_version() -> Response:
        """Tokenyard's version."""
        return JsonResponse(release)

    @app.get("/metrics", response_class=Response)
    async def metrics(http: HttpRequest) -> Response:
        """The series of the frontends on this port and, under `tokenyard serve`, of the workers, for Prometheus."""
        report, caller = await service.client.fleet(), RequestContext.of(http).caller
        members = live_members(report)

        def scrape() -> bytes:
            own = service.metrics.series()
            series = [*own, *vllm_series(own, members)]
            if service.exports_workers:
                series += worker_series(report or Fleet(0, []))
            for family in series:
                family.samples = [each for each in family.samples if _may_see(caller, each.labels)]
            return exposition(series)

        return Response(await asyncio.to_thread(scrape), media_type=CONTENT_TYPE)  # many keys make it long

    @app.get("/fleet", openapi_extra=schemas.operation(FleetStatus))
    async def fleet(http: HttpRequest) -> Response:
        """The router and its workers."""
        report, caller = await service.client.fleet(), RequestContext.of(http).caller
        shown = [each for each in live_members(report) if _may_see(caller, {"model": each.worker.model})]
        adapters = [each for each in service.client.adapters.adapters if _may_see(caller, {"model": each.name})]
        workers = [WorkerStatus.of(each, adapters) for each in shown]
        return JsonResponse(FleetStatus(RouterStatus(report.router_pid if report else None), workers))

    @app.post("/fleet/{worker_id}/drain", status_code=202, openapi_extra=schemas.operation(Status, status=202))
    async def drain(worker_id: str, http: HttpRequest) -> Response:
        """Moves a worker's streams elsewhere, after which it exits. Takes an admin key, or loopback if none is set."""
        service.require_operator(http)
        if worker_id not in service.membership.handles:
            known = ", ".join(service.membership.handles) or "none"
            raise UnknownWorker(f"There is no worker {worker_id!r} to drain. The workers are: {known}.", "worker_id")
        log.info("Worker %s is to drain.", worker_id, extra={"request_id": RequestContext.of(http).id})
        service.client.to_worker(worker_id, Drain())
        return JsonResponse(Status("draining"), HTTPStatus.ACCEPTED)
