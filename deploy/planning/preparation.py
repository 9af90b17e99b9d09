"""Finds the models' files, and builds the frontends' settings and the supervisor's plan from them and the flags."""

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

from ...frontend.asgi.tls import load_context
from ...frontend.collector import Collector
from ...frontend.settings import Access, FrontendSettings, ImageSettings, ModelSettings, Tls
from ...protocol.errors import SetupError
from ...protocol.tasks import read_task
from ...worker.machine import available_bytes
from ..adapters.catalog import AdapterPlan
from ..adapters.modules_flag import adapters_by_model
from ..adapters.reading import plan_adapters
from ..flags.keys import gather_keys
from ..flags.options import FleetOptions, HttpOptions
from .checks import check_configs, check_memory, least_bytes
from .download import find_draft_model, find_model
from .gpus import check_device
from .layout import lay_out
from .plan import NO_ADAPTERS, Plan, Served, make_plan, model_settings


def prepare_access(options: HttpOptions) -> Access:
    """Who may call the frontends. It reads the file of keys. Raises `SetupError` for a key that is malformed."""
    models, loads_adapters = options.each_model(), options.allow_runtime_lora_updating
    names = [each.name for each in models] + [adapter.name for adapter, _ in adapters_by_model(models)]
    plain, named = gather_keys(
        options.api_key or [],
        options.admin_key or [],
        options.api_key_file,
        options.config.named_keys if options.config else (),
        None if loads_adapters else names,  # an adapter of any name may be loaded later
    )
    return Access(plain, list(options.admin_key or ()), list(options.allowed_origins or ()), named, loads_adapters)


def prepare_frontend(
    options: HttpOptions, access: Access, router_address: str, exports_workers: bool
) -> FrontendSettings:
    collector = None if options.otlp_traces_endpoint is None else Collector.at(options.otlp_traces_endpoint)
    tls, models = prepare_tls(options), list(map(_for_frontend, options.each_model()))
    images = ImageSettings(options.max_images, tuple(map(str.lower, options.allowed_media_domains or ())))
    return FrontendSettings(
        models, router_address, access, exports_workers, collector, images, tls, options.timeout_keep_alive
    )


def prepare_tls(options: HttpOptions) -> Tls | None:
    """The files of the certificate, if there is one. Raises `SetupError` if they cannot be served with."""
    if options.ssl_certfile is None:
        for flag, value in ("--ssl-keyfile", options.ssl_keyfile), ("--ssl-ciphers", options.ssl_ciphers):
            if value is not None:
                raise SetupError(f"{flag} is for HTTPS, which needs a certificate. Add --ssl-certfile.")
        return None
    keyfile = str(Path(options.ssl_keyfile).expanduser()) if options.ssl_keyfile else None
    load_context(tls := Tls(str(Path(options.ssl_certfile).expanduser()), keyfile, options.ssl_ciphers))
    return tls


def prepare_workers(
    models: Sequence[FleetOptions], gpus: int, running: Plan | None = None, adapter_store: str = NO_ADAPTERS.store
) -> Plan:
    """Plans the workers, and downloads their weights last, once every other check has passed.

    On a cluster nothing is downloaded here but configs, tokenizers and adapters: each node fetches its own weights.
    At a reload, the memory that the `running` plan's workers hold counts as free, and its `adapter_store` is kept.
    """
    folders = [find_model(each.source, each.revision, each.download_dir, weights=False) for each in models]
    tasks = list(map(read_task, folders))
    layouts = lay_out(list(zip(models, tasks, strict=True)), gpus)
    drafts = [find_draft_model(each.draft_model, each.draft_revision, each.download_dir) for each in models]
    served = list(map(Served, models, folders, tasks, layouts, drafts))
    plan = make_plan(served, gpus, plan_adapters(models, running.adapters if running else AdapterPlan(adapter_store)))
    if plan.ray_address is not None:
        check_configs([pool.engine for pool in plan.pools if pool.snapshot or pool.draft_snapshot])
        return plan
    check_memory(plan, available_bytes() + (least_bytes(running) if running else 0))
    check_all_configs = cache(partial(check_configs, [pool.engine for pool in plan.pools]))

    def check(model: Served) -> None:
        check_device(model.layout.device, model.options.kernels)
        check_all_configs()  # so that no model is downloaded only for the next to be refused

    for each in sorted(served, key=lambda each: each.layout.device != "cuda"):  # so that the GPUs are checked first
        if each.options.engine == "simulated":
            continue
        for hub in filter(None, [each.snapshot, each.draft_snapshot]):
            find_model(hub.name, hub.commit, hub.cache, weights=True, before_download=partial(check, each))
    return plan


def _for_frontend(options: HttpOptions) -> ModelSettings:
    return model_settings(options, find_model(options.source, options.revision, options.download_dir, weights=False))
