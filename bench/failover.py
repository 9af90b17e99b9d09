"""Measures the pause in a stream whose worker is killed or drained: `python -m tokenyard.bench.failover`.

It signals the workers of a server on this machine, which needs two of them and no other load.
"""

import asyncio
import os
import random
import signal
import statistics
from typing import Annotated

import aiohttp
import msgspec
import typer

from .client import Client, ClientSettings, connect
from .workloads import TOKEN_IDS, Request

PROMPT_TOKENS = 256
OUTPUT_TOKENS = 256
SIGNALS = {"kill": signal.SIGKILL, "drain": signal.SIGTERM}


class _Worker(msgspec.Struct):
    state: str
    pid: int
    running: int
    blocks_in_use: int


class _Fleet(msgspec.Struct):
    workers: list[_Worker]


async def _ready_workers(url: str) -> list[_Worker]:
    await asyncio.sleep(0.05)
    async with aiohttp.request("GET", f"{url}/fleet") as response:
        workers = msgspec.json.decode(await response.read(), type=_Fleet).workers
    return [worker for worker in workers if worker.state == "ready"]


def _request(prompt_tokens: int, output_tokens: int) -> Request:
    return Request(random.choices(TOKEN_IDS, k=prompt_tokens), output_tokens)


async def _trial(client: Client, number: signal.Signals) -> tuple[float, float, float]:
    """The longest gap, the usual gap, and the time to compute afresh as many tokens as the stream had."""
    tokens = PROMPT_TOKENS + OUTPUT_TOKENS // 4
    recompute_s = (await client.complete(_request(tokens, 1))).first_token_s
    stream = asyncio.create_task(client.complete(_request(PROMPT_TOKENS, OUTPUT_TOKENS)))
    busy: list[_Worker] = []
    while not busy:
        busy = [each for each in await _ready_workers(client.url) if 16 * (each.blocks_in_use - 1) >= tokens]
        if stream.done():
            raise RuntimeError("The stream ended before its worker could be signalled.") from stream.exception()
    os.kill(busy[0].pid, number)
    gaps_s = (await stream).gaps_s
    while sum(each.pid != busy[0].pid for each in await _ready_workers(client.url)) < 2:
        pass
    return max(gaps_s), statistics.median(gaps_s), recompute_s


async def _measure(port: int, runs: int) -> None:
    async with connect(f"http://127.0.0.1:{port}", ClientSettings(None, None, 0, 1, timeout_s=60)) as client:
        for name, number in SIGNALS.items():
            pauses_s, gaps_s, recomputes_s = zip(*[await _trial(client, number) for _ in range(runs)], strict=True)
            label = f"{name} (simulated)" if client.simulated else name
            print(
                f"{label}: pause {statistics.median(pauses_s):.2f} s (at most {max(pauses_s):.2f} s), "
                f"usual gap {statistics.median(gaps_s):.3f} s, recompute alone {statistics.median(recomputes_s):.2f} s"
            )


def main(port: int = 8000, runs: Annotated[int, typer.Option(min=1)] = 3) -> None:
    asyncio.run(_measure(port, runs))


if __name__ == "__main__":
    typer.run(main)
