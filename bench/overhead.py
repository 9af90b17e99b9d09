"""The CPU time that a server's frontend and router spend on each streamed token, and on each request.

    python -m tokenyard.bench.overhead URL[=PID,PID...]...

The servers run on this machine, in front of simulated engines, and take turns under the same load.
"""

import asyncio
import contextlib
import random
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated

import psutil
import typer

from ..deploy.console.api_endpoint import ApiEndpoint
from ..protocol.errors import SetupError
from .client import Client, ClientSettings, connect
from .endpoints import parse_url
from .paragraphs import SHORT_WORDS
from .processes import cpu_time_s, listeners, read_fleet
from .script import run_script
from .workloads import TOKEN_IDS, Message, Request

CLIENTS = 64
PROMPT_TOKENS = 128
STREAM_TOKENS = 256
STREAMS = 2 * CLIENTS
SHORT_REQUESTS = 24 * CLIENTS


@dataclass
class Overhead:
    """One server's CPU time, with a figure for each round."""

    url: str
    token_s: list[float] = field(default_factory=list)  # a stream's whole cost, divided by its tokens
    request_s: list[float] = field(default_factory=list)  # with one output token


async def measure_overhead(servers: Mapping[str, Sequence[int]], rounds: int = 3, chat: bool = False) -> list[Overhead]:
    """Measures each server's CPU time. Raises `SetupError` or `RequestError`.

    `servers` maps each URL to the pids to charge. With no pids, it charges whatever listens there, and Tokenyard's
    router. Prompts are token ids or, with `chat`, as many short words in a message.
    """
    settings = ClientSettings(timeout_s=60)
    async with contextlib.AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(connect(parse_url(url), settings)) for url in servers]
        charged = [
            _processes(pids or await _find_pids(client.endpoint))
            for client, pids in zip(clients, servers.values(), strict=True)
        ]
        overheads = [Overhead(client.url) for client in clients]
        for client in clients:  # a warm-up
            await _run(client, _requests(random.Random(), CLIENTS, STREAM_TOKENS, chat))
        for _ in range(rounds):
            seed = random.random()  # new to any cache, and the same for every server
            for client, processes, overhead in zip(clients, charged, overheads, strict=True):
                rng = random.Random(seed)
                streams_s = await _cost_s(client, processes, _requests(rng, STREAMS, STREAM_TOKENS, chat))
                short_s = await _cost_s(client, processes, _requests(rng, SHORT_REQUESTS, 1, chat))
                overhead.token_s.append(streams_s / (STREAMS * STREAM_TOKENS))
                overhead.request_s.append(short_s / SHORT_REQUESTS)
    return overheads


def _requests(rng: random.Random, count: int, output_tokens: int, chat: bool) -> Iterator[Request]:
    for _ in range(count):
        if chat:
            yield Request([Message("user", " ".join(rng.choices(SHORT_WORDS, k=PROMPT_TOKENS)))], output_tokens)
        else:
            yield Request(rng.choices(TOKEN_IDS, k=PROMPT_TOKENS), output_tokens)


async def _run(client: Client, requests: Iterator[Request]) -> None:
    async def send_in_turn() -> None:
        for request in requests:
            await client.complete(request)

    await asyncio.gather(*(send_in_turn() for _ in range(CLIENTS)))


async def _cost_s(client: Client, processes: Sequence[psutil.Process], requests: Iterator[Request]) -> float:
    before_s = cpu_time_s(processes)
    await _run(client, requests)
    return cpu_time_s(processes) - before_s


def _processes(pids: Sequence[int]) -> list[psutil.Process]:
    try:
        return [psutil.Process(pid) for pid in set(pids)]
    except psutil.NoSuchProcess as error:
        raise SetupError(f"There is no process {error.pid} on this machine.") from error


async def _find_pids(endpoint: ApiEndpoint) -> list[int]:
    url = endpoint.url
    if not (pids := listeners(url)):
        raise SetupError(f"No process of yours on this machine listens at {url}. Give the pids: {url}=PID,PID.")
    if (fleet := await read_fleet(endpoint)) is None:
        return pids
    if fleet.router.pid is None:
        raise SetupError(f"The router of {url} does not answer, so its time cannot be counted.")
    return [*pids, fleet.router.pid]


def _server(argument: str) -> tuple[str, list[int]]:
    """Parses URL[=PID,PID...] into the URL and the pids."""
    login, at, rest = argument.rpartition("@")  # a password may have a = in it
    url, _, pids = rest.partition("=")
    try:
        return login + at + url, [int(pid) for pid in pids.split(",") if pid]
    except ValueError as error:
        raise SetupError(f"{pids!r} is not a list of pids, such as 120,121.") from error


def main(
    servers: Annotated[list[str], typer.Argument(metavar="URL[=PID,PID...]...")],
    rounds: Annotated[int, typer.Option(min=1)] = 3,
    chat: Annotated[bool, typer.Option(help="Send chat messages, not token ids.")] = False,
) -> None:
    """Prints each server's median CPU time per streamed token and per request, and the range over the rounds."""
    for each in asyncio.run(measure_overhead(dict(map(_server, servers)), rounds, chat)):
        print(f"{each.url}: {_spread(each.token_s)} a token, {_spread(each.request_s)} a request")


def _spread(figures_s: Sequence[float]) -> str:
    return f"{1e6 * statistics.median(figures_s):.1f} µs ({1e6 * min(figures_s):.1f} to {1e6 * max(figures_s):.1f})"


if __name__ == "__main__":
    run_script(main)
