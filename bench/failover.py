"""Measures the pause in a stream whose worker is killed or drained: `python -m tokenyard.bench.failover`.

It signals the workers of a server on this machine, which needs two of them and no other load.
"""

import asyncio
import os
import random
import signal
from collections.abc import Sequence
from statistics import median
from typing import Annotated, NamedTuple

import typer

from ..deploy.console.api_endpoint import ApiEndpoint
from ..protocol.blocks import BLOCK_SIZE
from ..protocol.errors import SetupError
from .client import Client, ClientSettings, connect
from .figures import Timeline
from .processes import Worker, is_connected, listeners, read_fleet
from .script import run_script
from .workloads import TOKEN_IDS, Request

PROMPT_TOKENS = 256
OUTPUT_TOKENS = 256
SIGNAL_AT_TOKENS = PROMPT_TOKENS + OUTPUT_TOKENS // 4
SIGNALS = {"kill": signal.SIGKILL, "drain": signal.SIGTERM}
_POLL_S = 0.05


class Trial(NamedTuple):
    """The timings of one stream whose worker was signalled."""

    longest_gap_s: float
    usual_gap_s: float
    recompute_s: float  # of a new prompt, as long as the stream was at the signal


def main(port: int = 8000, runs: Annotated[int, typer.Option(min=1)] = 3) -> None:
    asyncio.run(_measure(f"http://127.0.0.1:{port}", runs))


async def _measure(url: str, runs: int) -> None:
    async with connect(ApiEndpoint(url), ClientSettings(timeout_s=60)) as client:
        if (ready := len(await _ready_workers(url))) < 2:
            raise SetupError(f"A stream needs a second worker to go to, and {url} has {ready}. Serve with --workers 2.")
        frontends = listeners(url)
        for name, number in SIGNALS.items():
            trials = [await _trial(client, frontends, number) for _ in range(runs)]
            pauses_s, gaps_s, recomputes_s = zip(*trials, strict=True)
            label = f"{name} (simulated)" if client.simulated else name
            print(
                f"{label}: pause {median(pauses_s):.2f} s (at most {max(pauses_s):.2f} s), "
                f"usual gap {median(gaps_s):.3f} s, recompute alone {median(recomputes_s):.2f} s"
            )


async def _trial(client: Client, frontends: Sequence[int], number: signal.Signals) -> Trial:
    """Signals the worker of one stream, and times the stream. Returns once the worker has been replaced."""
    recompute_s = (await client.complete(_request(SIGNAL_AT_TOKENS, 1))).first_token_s
    stream = asyncio.create_task(client.complete(_request(PROMPT_TOKENS, OUTPUT_TOKENS)))
    try:
        victim = await _find_worker(client.url, stream)
        if not is_connected(victim.pid, frontends):  # or the pid would be that of some other process here
            raise SetupError(f"The workers of {client.url} are not your processes here. Run this where they run.")
        os.kill(victim.pid, number)
        gaps_s = (await stream).gaps_s
    finally:
        stream.cancel()
    while sum(each.pid != victim.pid for each in await _ready_workers(client.url)) < 2:
        pass
    return Trial(max(gaps_s), median(gaps_s), recompute_s)


def _request(prompt_tokens: int, output_tokens: int) -> Request:
    return Request(random.choices(TOKEN_IDS, k=prompt_tokens), output_tokens)


async def _find_worker(url: str, stream: asyncio.Task[Timeline]) -> Worker:
    """Waits until the stream is `SIGNAL_AT_TOKENS` long, and returns its worker. Only full blocks are counted."""
    while True:
        workers = await _ready_workers(url)
        if stream.done():
            await stream  # which raises the cause, if it failed
            raise SetupError("The stream ended before its worker could be signalled. Serve a slower model.")
        for worker in workers:
            if BLOCK_SIZE * (worker.blocks_in_use - 1) >= SIGNAL_AT_TOKENS:
                return worker


async def _ready_workers(url: str) -> list[Worker]:
    """The server's ready workers. It first sleeps briefly, since it is called in polling loops."""
    await asyncio.sleep(_POLL_S)
    if (fleet := await read_fleet(ApiEndpoint(url))) is None:
        raise SetupError(f"{url} has no /fleet, so it is not Tokenyard. Check --port.")
    return [worker for worker in fleet.workers if worker.state == "ready"]


if __name__ == "__main__":
    run_script(main)
