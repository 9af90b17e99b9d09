"""Tells the user how a start-up is going, and how to use the server once it is ready."""

import asyncio
import contextlib
import json
import logging
import shlex
import time

from ..protocol.routing import State
from . import remote
from .plan import Plan

log = logging.getLogger(__name__)

_POLL_S = 0.1
_REMINDER_S = 10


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
    engine = plan.pools[0].engine
    workers = " and ".join(_workers(pool.size, "" if pool.role == "both" else pool.role) for pool in plan.pools)
    ranks = f", {engine.tensor_parallel} ranks each" if engine.tensor_parallel > 1 else ""
    where = ", SIMULATED: the tokens and timings are made up" if engine.kind == "simulated" else f" on {engine.device}"
    body = json.dumps({"model": plan.model_name, "messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64})
    return (
        f"\nServing {plan.model_name} at {url} ({workers}{where}{ranks}). Try:\n\n"
        f"  curl {url}/v1/chat/completions -H 'Content-Type: application/json' -d {shlex.quote(body)}\n"
    )


def _stage(plan: Plan, states: list[State]) -> str:
    if not states:
        return f"Starting {_workers(plan.workers)}"
    return f"Loading {plan.model_name}: {states.count('ready')} of {_workers(plan.workers)} ready"


def _workers(count: int, kind: str = "") -> str:
    return " ".join(filter(None, [str(count), kind, "worker" if count == 1 else "workers"]))
