"""Compares a server's rate of embeddings, at one sentence a request, with sentence-transformers' in this process.

python -m tokenyard.bench.embeddings URL MODEL
"""

import asyncio
import random
import statistics
import time
from collections.abc import Callable

import aiohttp
import uvloop

from ..deploy.console.api_endpoint import ApiEndpoint
from ..protocol.errors import SetupError
from .endpoints import parse_url
from .script import run_script
from .stream import error_message

CLIENTS = 32
SENTENCES = 1024
ROUNDS = 3

_WORDS = "the tide comes in twice a day because moon pulls on sea and ships wait for high water near harbour".split()  # noqa: SIM905


def sentences(seed: int) -> list[str]:
    rng = random.Random(seed)
    return [" ".join(rng.choices(_WORDS, k=rng.randint(8, 32))) + "." for _ in range(SENTENCES)]


async def ask_server(endpoint: ApiEndpoint, model: str, texts: list[str]) -> None:
    """Embeds each text in a request of its own, from CLIENTS clients at once."""
    url, unsent = endpoint.url, iter(texts)

    async def client(session: aiohttp.ClientSession) -> None:
        for text in unsent:
            body = {"model": model, "input": text, "encoding_format": "base64"}
            async with session.post(f"{url}/v1/embeddings", json=body) as response:
                answer = await response.read()
                if not response.ok:
                    raise SetupError(f"{url} answered HTTP {response.status}: {endpoint.redact(error_message(answer))}")

    try:
        async with aiohttp.ClientSession(headers=endpoint.headers) as session:
            await asyncio.gather(*(client(session) for _ in range(CLIENTS)))
    except aiohttp.ClientError as error:
        raise SetupError(f"{url} gave no embeddings: {error}") from error


def main(url: str, model: str) -> None:
    endpoint = parse_url(url)
    uvloop.run(ask_server(endpoint, model, ["Hello."]))  # a mistake should not wait for the library to load
    from sentence_transformers import SentenceTransformer

    library = SentenceTransformer(model)
    contenders: dict[str, Callable[[list[str]], object]] = {
        "server": lambda texts: uvloop.run(ask_server(endpoint, model, texts)),
        "sentence-transformers": lambda texts: library.encode(texts, batch_size=CLIENTS),
    }
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for seed in range(ROUNDS + 1):
        for name, run in contenders.items():
            texts, started_s = sentences(seed), time.perf_counter()
            run(texts)
            rates[name].append(SENTENCES / (time.perf_counter() - started_s))
    medians = [statistics.median(each[1:]) for each in rates.values()]  # the first round warms both up
    for name, median in zip(rates, medians, strict=True):
        print(f"{name}: {median:.0f} sentences/s")
    print(f"ratio: {medians[0] / medians[1]:.2f}")


if __name__ == "__main__":
    run_script(main)
