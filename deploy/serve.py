"""`tokenyard serve`, which runs every component, and `tokenyard frontend`, which runs only its HTTP side."""

import asyncio
import logging
import socket
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from ..frontend.settings import FrontendSettings
from ..protocol.addresses import Address, address_of
from ..protocol.secret import current_secret, new_secret, require_secret, use_secret
from .checks import check_disaggregation, check_fleet, check_names
from .cluster.joining import using_ray
from .cluster.nodes import cluster_gpus, own_node
from .console.remote import Server
from .endpoint import Endpoint
from .gpus import count_gpus
from .jobs import FrontendJob, RouterJob, SupervisorJob
from .launcher import Child, Launcher
from .layout import may_use_gpus
from .listening import address_towards, listen, router_address
from .options import FrontendOptions, ServeOptions
from .preparation import prepare_access, prepare_frontend, prepare_workers
from .progress import read_contexts, ready_message, wait_until_live, wait_until_ready
from .watchdog import watch_router

log = logging.getLogger(__name__)


def serve(options: ServeOptions, client: Callable[[str, str | None], Coroutine[Any, Any, None]] | None = None) -> None:
    """Runs frontends, a router and a supervisor until a signal. Raises `SetupError` if the start-up fails.

    A `client` is called with the URL and a key once the server is ready, and the server stops when it returns.
    """
    models, access = options.each_model(), prepare_access(options)
    check_disaggregation(models)
    with listen(options.host, options.port) as http:
        router_host, gpus = _host_and_gpus(models)
        check_fleet(models, gpus)
        use_secret(current_secret() or new_secret())  # or any process here could join as a worker, and get prompts
        with listen(router_host, 0) as router:
            address, endpoint = address_of(router), Endpoint.of(http, access)
            address_towards(address)  # a socket binds even on an interface that is down
            settings = prepare_frontend(options, access, address, exports_workers=True)
            plan = prepare_workers(models, gpus)
            url, key = endpoint.local_url, next(iter(access.api_keys), None)

            async def become_ready() -> None:
                await wait_until_ready(plan, server := Server(url, key))
                contexts = await read_contexts(server)
                if client is None:
                    print(ready_message(plan, endpoint, contexts), flush=True)

            others = [Child(SupervisorJob(plan, address)), Child(RouterJob(options.disaggregate), router)]
            launcher = Launcher(_frontends(settings, options.frontends, http), others, options.logs)
            work = partial(client, url, key) if client else None
            asyncio.run(launcher.run(become_ready, partial(watch_router, address), work=work))


def serve_http(options: FrontendOptions) -> None:
    """Runs only frontends, for a router elsewhere, until a signal. Raises `SetupError` if the start-up fails."""
    check_names(options.each_model())
    access, address = prepare_access(options), router_address(options.router)
    with listen(options.host, options.port) as http:
        settings = prepare_frontend(options, access, address, exports_workers=False)
        endpoint = Endpoint.of(http, access)

        async def become_ready() -> None:
            await wait_until_live(Server(endpoint.local_url))
            log.info("Listening at %s", endpoint.url)
            if notice := endpoint.open_notice():
                log.log(logging.INFO if endpoint.is_loopback else logging.WARNING, "%s", notice)

        asyncio.run(Launcher(_frontends(settings, options.frontends, http), [], options.logs).run(become_ready))


def _frontends(settings: FrontendSettings, count: int, http: socket.socket) -> list[Child]:
    return [Child(FrontendJob(settings, number if count > 1 else None), http) for number in range(1, count + 1)]


def _host_and_gpus(models: list[ServeOptions]) -> tuple[str, int]:
    """The address at which workers can reach this machine, and how many GPUs there are for them."""
    if models[0].ray_address is None:
        return "127.0.0.1", count_gpus() if any(map(may_use_gpus, models)) else 0
    with using_ray(models[0].ray_address):
        host, gpus = own_node().address, cluster_gpus()
    if not Address(host, 0).is_loopback:
        require_secret("Serving on a Ray cluster")
    return host, gpus
