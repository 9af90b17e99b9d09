"""The commands that run a router, a supervisor or a worker in this process, for a container or a service manager."""

import logging
import signal
from functools import partial

from ..protocol.errors import SetupError
from ..worker.settings import WorkerSettings
from .adapters.store import cluster_store_name
from .flags.options import RouterOptions, SupervisorOptions, WorkerOptions
from .listening import listen, own_address, router_address, secure_for_router
from .logs import log_as
from .planning.checks import check_configs, check_engine, check_fleet
from .planning.gpus import check_device, count_gpus
from .planning.layout import device_for, may_use_gpus
from .planning.plan import draft_snapshot_of, engine_settings, new_worker_id, snapshot_of
from .reloading.invocation import Invocation
from .signals import run_until_signalled

log = logging.getLogger(__name__)


def run_router(options: RouterOptions) -> None:
    from ..router.server import serve

    _survive_hang_up("A router")
    listening = listen(options.host, options.port)
    secure_for_router(listening.getsockname()[0])
    log.info("Starting on port %d", listening.getsockname()[1])
    serving = serve(listening, options.disaggregate, metrics_address=(options.host, options.metrics_port))
    run_until_signalled(serving, signal.SIGINT, signal.SIGTERM)


def run_supervisor(options: SupervisorOptions) -> None:
    from .cluster.joining import join
    from .cluster.nodes import cluster_gpus
    from .launching.progress import describe_workers
    from .planning.preparation import prepare_workers
    from .supervisor.process import Reports, supervise

    address, models = router_address(options.router), options.each_model()
    check_fleet(models, gpus=0)
    join(options.ray_address)
    plan = prepare_workers(models, cluster_gpus(), adapter_store=cluster_store_name(options.fleet_name))
    for name in plan.model_names:
        log.info("Supervising %s (%s)", name, describe_workers(plan, name))
    reports = Reports(partial(log.warning, "%s Starting another."), partial(log.error, "%s It is not served."))
    supervise(plan, address, options.logs, Invocation.of(options), reports)


def run_worker(options: WorkerOptions) -> None:
    from ..worker.worker import Worker
    from .planning.download import find_draft_model, find_model

    address, (options, *others) = router_address(options.router), options.each_model()
    if others:
        raise SetupError(f"A worker runs one model, and was given {len(others) + 1}. Name one of them as MODEL.")
    if options.lora_modules:
        raise SetupError("--lora-modules needs a supervisor, which owns the list of adapters. Use `tokenyard serve`.")
    if options.enable_lora:
        log.warning("Ignoring --enable-lora. Only a supervisor's workers run adapters.")
    check_engine(options, disaggregated=options.role != "both")
    host = own_address(options.host, address)
    device = device_for(options, count_gpus() if may_use_gpus(options) else 0)
    folder = find_model(options.source, options.revision, options.download_dir, weights=False)
    draft_folder = find_draft_model(options.draft_model, options.draft_revision, options.download_dir)
    engine = engine_settings(options, folder, device, draft_folder)

    def check() -> None:
        check_device(device, options.kernels)
        check_configs([engine])

    snapshots = [snapshot_of(options, folder), draft_snapshot_of(options, draft_folder)]
    for snapshot in filter(None, snapshots if options.engine != "simulated" else []):
        find_model(snapshot.name, snapshot.commit, snapshot.cache, weights=True, before_download=check)
    settings = WorkerSettings(
        new_worker_id(options.role),
        options.name,
        address,
        engine,
        options.role,
        host,
        options.max_waiting,
        options.kv_transfer == "encrypted",
    )
    log_as(settings.id, options.logs)
    worker = Worker(settings)
    signal.signal(signal.SIGTERM, lambda *_: worker.drain())
    _survive_hang_up("A worker")
    log.info("Loading %s on %s, to serve at %s", options.name, device, worker.address)
    worker.run()


def _survive_hang_up(subject: str) -> None:
    signal.signal(signal.SIGHUP, lambda *_: log.warning("%s takes no reload. To change it, replace it.", subject))
