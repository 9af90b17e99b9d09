"""Tells the user how a start-up is going, and how to use the server once it is ready."""

import asyncio
import contextlib
import json
import logging
import shlex
import time

from ..protocol.routing import State
from ..protocol.tasks import Task
from .console.remote import NoAnswer, Server
from .plan import Plan, Pool

log = logging.getLogger(__name__)

_POLL_S = 0.1
_REMINDER_S = 10
_EXAMPLES: dict[Task, tuple[str, dict[str, object]]] = {
    "generate": ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}),
    "embed": ("/v1/embeddings", {"input": "Hello!"}),
    "rerank": ("/v1/rerank", {"query": "tides", "documents": ["rye bread", "high water"]}),
}


async def wait_until_ready(plan: Plan, server: Server) -> None:
    """A cluster may never have room for every worker, so there it is enough that every model has one."""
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


async def wait_until_live(server: Server) -> None:
    while True:
        with contextlib.suppress(NoAnswer):
            await server.is_healthy()  # any answer will do
            return
        await asyncio.sleep(_POLL_S)


def ready_message(plan: Plan, url: str, needs_key: bool = False) -> str:
    return "".join(_introduce(plan, name, url, needs_key) for name in plan.model_names)


def describe_workers(plan: Plan, model_name: str) -> str:
    pools = [pool for pool in plan.pools if pool.model_name == model_name]
    engine = pools[0].engine
    ranks = f", {engine.tensor_parallel} ranks each" if engine.tensor_parallel > 1 else ""
    where = ", SIMULATED: the tokens and timings are made up" if engine.kind == "simulated" else f" on {engine.device}"
    return " and ".join(map(_describe, pools)) + where + ranks


def _introduce(plan: Plan, name: str, url: str, needs_key: bool) -> str:
    path, fields = _EXAMPLES[next(pool.task for pool in plan.pools if pool.model_name == name)]
    body = json.dumps({"model": name, **fields})
    key = ' -H "Authorization: Bearer $KEY"' if needs_key else ""
    return (
        f"\nServing {name} at {url} ({describe_workers(plan, name)}). Try:\n\n"
        f"  curl {url}{path}{key} -H 'Content-Type: application/json' -d {shlex.quote(body)}\n"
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
