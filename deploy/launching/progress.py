"""Tells the user how a start-up is going, and how to use the server once it is ready."""

import asyncio
import contextlib
import json
import logging
import shlex
import time
from collections.abc import Mapping

from ...protocol.routing import State
from ...protocol.tasks import Task
from ..console.remote import NoAnswer, Server
from ..planning.plan import Plan, Pool
from .endpoint import Endpoint

log = logging.getLogger(__name__)

_POLL_S = 0.1
_REMINDER_S = 10
_EXAMPLES: dict[Task, tuple[str, dict[str, object]]] = {
    "generate": ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}),
    "embed": ("/v1/embeddings", {"input": "Hello!"}),
    "rerank": ("/v1/rerank", {"query": "tides", "documents": ["rye bread", "high water"]}),
}


async def wait_until_ready(plan: Plan, server: Server) -> None:
    """Logs the start-up's progress until every worker is ready.

    A cluster may never have room for every worker, so there it is enough that every model has one.
    """
    wanted = plan.workers if plan.ray_address is None else 1
    began_s = said_s = time.monotonic()
    said, states = "", list[State]()
    while True:
        if (stage := _stage(plan, states)) != said or time.monotonic() - said_s > _REMINDER_S:
            said, said_s = stage, time.monotonic()
            log.info("%s (%.0f s)", stage, said_s - began_s)
        await asyncio.sleep(_POLL_S)
        with contextlib.suppress(NoAnswer):
            fleet, _ = await server.fleet()
            states = [worker.state for worker in fleet.workers]
            if states.count("ready") >= wanted and await server.is_healthy():
                return


async def read_contexts(plan: Plan, server: Server) -> dict[str, int]:
    """Each model's context in tokens.

    It retries until the answer is complete: one of several frontends may not know every model yet, and an adapter is
    listed only once it has been checked against a worker.
    """
    adapters = {each.name for each in plan.adapters.configured}
    while True:
        with contextlib.suppress(NoAnswer):
            contexts = {model.id: model.max_model_len or 0 for model in await server.models_and_adapters()}
            if all(contexts.values()) and adapters <= contexts.keys():
                return contexts
        await asyncio.sleep(_POLL_S)


async def wait_until_live(server: Server) -> None:
    """Waits until the server answers HTTP at all, healthy or not."""
    while True:
        with contextlib.suppress(NoAnswer):
            await server.is_healthy()  # any answer will do
            return
        await asyncio.sleep(_POLL_S)


def ready_message(plan: Plan, endpoint: Endpoint, contexts: Mapping[str, int]) -> str:
    """Says where each model is served and how to call it, and whether the server is open to anyone."""
    models = "".join(_introduce(plan, name, endpoint, contexts[name]) for name in plan.model_names)
    return f"{models}\n{notice}\n" if (notice := endpoint.open_notice()) else models


def describe_workers(plan: Plan, model_name: str) -> str:
    """A phrase for a model's workers, such as "2 workers on cpu"."""
    pools = [pool for pool in plan.pools if pool.model_name == model_name]
    engine = pools[0].engine
    ranks = f", {engine.tensor_parallel} ranks each" if engine.tensor_parallel > 1 else ""
    where = ", SIMULATED: the tokens and timings are made up" if engine.kind == "simulated" else f" on {engine.device}"
    return " and ".join(map(_describe, pools)) + where + ranks


def _introduce(plan: Plan, name: str, endpoint: Endpoint, context_tokens: int) -> str:
    path, fields = _EXAMPLES[next(pool.task for pool in plan.pools if pool.model_name == name)]
    body = json.dumps({"model": name, **fields})
    key = ' -H "Authorization: Bearer $KEY"' if endpoint.needs_key else ""
    details = f"{describe_workers(plan, name)}; context of {context_tokens:,} tokens"
    if adapters := sum(each.model == name for each in plan.adapters.configured):
        details += f"; {adapters} adapter{'s' * (adapters > 1)}"
    return (
        f"\nServing {name} at {endpoint.url} ({details}). Try:\n\n"
        f"  curl {endpoint.local_url}{path}{key} -H 'Content-Type: application/json' -d {shlex.quote(body)}\n"
    )


def _stage(plan: Plan, states: list[State]) -> str:
    if not states:
        return f"Starting {_workers(plan.workers)}"
    names = ", ".join(plan.model_names)
    return f"Loading {names}: {states.count('ready')} of {_workers(plan.workers)} ready"


def _describe(pool: Pool) -> str:
    most = _workers(pool.max_size, "" if pool.role == "both" else pool.role)
    return f"{pool.size} to {most}" if pool.headroom else most


def _workers(count: int, kind: str = "") -> str:
    return " ".join(filter(None, [str(count), kind, "worker" if count == 1 else "workers"]))
