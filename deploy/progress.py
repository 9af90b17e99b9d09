"""Tells the user how a start-up is going, and how to use the server once it is ready."""

import asyncio
import contextlib
import json
import logging
import shlex
import time

from ..protocol.routing import State
from ..protocol.tasks import Task
from . import remote
from .plan import Plan, Pool

log = logging.getLogger(__name__)

_POLL_S = 0.1
_REMINDER_S = 10
_EXAMPLES: dict[Task, tuple[str, dict[str, object]]] = {
    "generate": ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}),
    "embed": ("/v1/embeddings", {"input": "Hello!"}),
    "rerank": ("/v1/rerank", {"query": "tides", "documents": ["rye bread", "high water"]}),
}


async def wait_until_ready(plan: Plan, url: str) -> None:
    began_s = said_s = time.monotonic()
    said, states = "", list[State]()
    while True:
        if (stage := _stage(plan, states)) != said or time.monotonic() - said_s > _REMINDER_S:
            said, said_s = stage, time.monotonic()
            log.info("%s (%.0f s)", stage, said_s - began_s)
        await asyncio.sleep(_POLL_S)
        with contextlib.suppress(remote.NoAnswer):
            states = await remote.worker_states(url)
            if states.count("ready") >= plan.workers and await remote.is_healthy(url):
                return


def ready_message(plan: Plan, url: str) -> str:
    return "".join(
        _introduce([pool for pool in plan.pools if pool.model_name == model.name], url) for model in plan.models
    )


def _introduce(pools: list[Pool], url: str) -> str:
    name, engine = pools[0].model_name, pools[0].engine
    workers = " and ".join(_workers(pool.size, "" if pool.role == "both" else pool.role) for pool in pools)
    ranks = f", {engine.tensor_parallel} ranks each" if engine.tensor_parallel > 1 else ""
    where = ", SIMULATED: the tokens and timings are made up" if engine.kind == "simulated" else f" on {engine.device}"
    path, fields = _EXAMPLES[pools[0].task]
    body = json.dumps({"model": name, **fields})
    return (
        f"\nServing {name} at {url} ({workers}{where}{ranks}). Try:\n\n"
        f"  curl {url}{path} -H 'Content-Type: application/json' -d {shlex.quote(body)}\n"
    )


def _stage(plan: Plan, states: list[State]) -> str:
    if not states:
        return f"Starting {_workers(plan.workers)}"
    names = ", ".join(model.name for model in plan.models)
    return f"Loading {names}: {states.count('ready')} of {_workers(plan.workers)} ready"


def _workers(count: int, kind: str = "") -> str:
    return " ".join(filter(None, [str(count), kind, "worker" if count == 1 else "workers"]))
