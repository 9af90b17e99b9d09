"""`tokenyard serve`, which runs every component, and `tokenyard frontend`, which runs only its HTTP side."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from ..frontend.settings import FrontendSettings
from ..protocol.addresses import Address, address_of
from ..protocol.secret import current_secret, new_secret, require_secret, use_secret
from .adapters.store import cluster_store_name, local_store_name
from .cluster.joining import using_ray
from .cluster.nodes import cluster_gpus, own_node
from .console.remote import Server
from .flags.options import FrontendOptions, ServeOptions
from .launching.endpoint import Endpoint
from .launching.jobs import FrontendJob, RouterJob, SupervisorJob
from .launching.launcher import Child, Launcher
from .launching.progress import read_contexts, ready_message, wait_until_live, wait_until_ready
from .launching.watchdog import watch_router
from .listening import address_towards, listen, router_address
from .planning.checks import check_disaggregation, check_fleet, check_names
from .planning.gpus import count_gpus
from .planning.layout import may_use_gpus
from .planning.preparation import prepare_access, prepare_frontend, prepare_workers
from .reloading.invocation import Invocation
from .reloading.requesting import reload_for_signal

log = logging.getLogger(__name__)


def serve(options: ServeOptions, client: Callable[[str, str | None], Coroutine[Any, Any, None]] | None = None) -> None:
    """Runs frontends, a router and a supervisor until a signal. Raises `SetupError` if the start-up fails.

    A `client` is called with the URL and a key once the server is ready, and the server stops when it returns. Such a
    server takes no reloads.
    """
    invocation = None if client else Invocation.of(options)
    models, access = options.each_model(), prepare_access(options)
    check_disaggregation(models)
    with listen(options.host, options.port) as http:
        router_host, gpus = _host_and_gpus(models)
        check_fleet(models, gpus)
        use_secret(current_secret() or new_secret())  # or any process here could join as a worker, and get prompts
        with listen(router_host, 0) as router, _adapter_store(options) as store:
            address = address_of(router)
            address_towards(address)  # a socket binds even on an interface that is down
            settings = prepare_frontend(options, access, address, exports_workers=True)
            plan = prepare_workers(models, gpus, adapter_store=store)
            endpoint = Endpoint.of(http, access, settings.tls)
            url, key = endpoint.local_url, next(iter(access.api_keys), None)

            async def become_ready() -> None:
                await wait_until_ready(plan, server := Server(url, key, is_own=True))
                contexts = await read_contexts(plan, server)
                if client is None:
                    print(ready_message(plan, endpoint, contexts), flush=True)

            others = [Child(SupervisorJob(plan, address, invocation)), Child(RouterJob(options.disaggregate), router)]
            launcher = Launcher(_frontends(settings, invocation, options.frontends, http), others, options.logs)
            work = partial(client, url, key) if client else None
            reload = None if client else partial(reload_for_signal, address, may_coordinate=False)
            asyncio.run(launcher.run(become_ready, partial(watch_router, address), work=work, reload=reload))


def serve_http(options: FrontendOptions) -> None:
    """Runs only frontends, for a router elsewhere, until a signal. Raises `SetupError` if the start-up fails."""
    check_names(options.each_model())
    access, address = prepare_access(options), router_address(options.router)
    with listen(options.host, options.port) as http:
        settings = prepare_frontend(options, access, address, exports_workers=False)
        endpoint = Endpoint.of(http, access, settings.tls)

        async def become_ready() -> None:
            await wait_until_live(Server(endpoint.local_url, is_own=True))
            log.info("Listening at %s", endpoint.url)
            if notice := endpoint.open_notice():
                log.log(logging.INFO if endpoint.is_loopback else logging.WARNING, "%s", notice)

        launcher = Launcher(_frontends(settings, Invocation.of(options), options.frontends, http), [], options.logs)
        asyncio.run(launcher.run(become_ready, reload=partial(reload_for_signal, address, may_coordinate=True)))


def _frontends(
    settings: FrontendSettings, invocation: Invocation | None, count: int, http: socket.socket
) -> list[Child]:
    numbers = range(1, count + 1) if count > 1 else [None]
    return [Child(FrontendJob(settings, number, invocation), http) for number in numbers]


def _adapter_store(options: ServeOptions) -> contextlib.AbstractContextManager[str]:
    """The name of the fleet's store of adapters. On one machine it is this process's, to outlast any supervisor."""
    if options.ray_address is None:
        return local_store_name()
    return contextlib.nullcontext(cluster_store_name(options.fleet_name))


def _host_and_gpus(models: list[ServeOptions]) -> tuple[str, int]:
    """The address at which workers can reach this machine, and how many GPUs there are for them."""
    if models[0].ray_address is None:
        return "127.0.0.1", count_gpus() if any(map(may_use_gpus, models)) else 0
    with using_ray(models[0].ray_address):
        host, gpus = own_node().address, cluster_gpus()
    if not Address(host, 0).is_loopback:
        require_secret("Serving on a Ray cluster")
    return host, gpus
