"""Finds the models and the GPUs, and from them and the flags, what the frontends and the supervisor are to run."""

from collections.abc import Sequence
from pathlib import Path

from ..frontend.settings import Access, FrontendSettings, ModelSettings
from ..protocol.errors import SetupError
from ..protocol.tasks import read_task
from ..worker.machine import available_bytes
from ..worker.sizing import size
from .download import find_model
from .layout import check, check_names, lay_out
from .options import FleetOptions, HttpOptions
from .plan import Plan, Served, make_plan

_LIBRARY_BYTES = {"torch": 400 * 2**20, "simulated": 80 * 2**20}  # that a rank takes, at the least


def prepare_frontend(options: HttpOptions, router_address: str, exports_workers: bool) -> FrontendSettings:
    access = Access(*(list(each or ()) for each in (options.api_key, options.admin_key, options.allowed_origins)))
    models = options.each_model()
    check_names(models)
    return FrontendSettings(list(map(_for_frontend, models)), router_address, access, exports_workers)


def prepare_workers(models: Sequence[FleetOptions], gpus: int) -> Plan:
    """The weights are downloaded last, when nothing else stands in the way. On a cluster, each node gets its own."""
    check(models, gpus)
    tasks = [read_task(find_model(each.source, each.revision, weights=False)) for each in models]
    layouts = lay_out(list(zip(models, tasks, strict=True)), gpus)
    folders = [
        find_model(each.source, each.revision, weights=each.engine != "simulated" and each.ray_address is None)
        for each in models
    ]
    plan = make_plan(list(map(Served, models, folders, tasks, layouts)), gpus)
    if plan.ray_address is None:
        _check_memory(plan)
    return plan


def _check_memory(plan: Plan) -> None:
    """A worker checks that its weights fit, but too many would exhaust the machine before any got that far."""
    ranks = sum(pool.max_ranks for pool in plan.pools)
    needed = sum(pool.max_ranks * _LIBRARY_BYTES[pool.engine.kind] for pool in plan.pools)
    if needed > (free := available_bytes()):
        raise SetupError(
            f"{ranks} worker processes need {size(needed)} of memory besides their weights, and {size(free)} is free. "
            "Ask for fewer workers."
        )


def _for_frontend(options: HttpOptions) -> ModelSettings:
    folder = find_model(options.source, options.revision, weights=False)
    template, phrases = (
        str(Path(path).expanduser()) if path else None for path in (options.chat_template, options.blocked_phrases)
    )
    return ModelSettings(options.name, str(folder), template, options.tool_parser, options.reasoning_parser, phrases)
