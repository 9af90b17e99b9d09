"""A model's perplexity at each of some servers, from the logprobs of prompts, to see what quantising costs.

python -m tokenyard.bench.perplexity URL BASELINE_URL
"""

import asyncio
import math
import statistics
from pydoc_data.topics import topics
from typing import Annotated

import aiohttp
import msgspec
import typer

from ..deploy.console.api_endpoint import ApiEndpoint
from ..protocol.errors import SetupError
from .endpoints import pair_with_keys
from .options import API_KEY_HELP
from .script import run_script
from .stream import error_message

PASSAGES = 16
PASSAGE_CHARACTERS = 1800


class _Logprobs(msgspec.Struct):
    token_logprobs: list[float | None]  # None for the first token, which follows nothing


class _Choice(msgspec.Struct):
    logprobs: _Logprobs


class _Completion(msgspec.Struct):
    choices: list[_Choice]


def passages() -> list[str]:
    """The texts to score: parts of the language reference, which comes with Python."""
    texts = sorted({" ".join(text.split())[:PASSAGE_CHARACTERS] for text in topics.values()})
    return [text for text in texts if len(text) == PASSAGE_CHARACTERS][:PASSAGES]


def perplexity(logprobs: list[float]) -> float:
    return math.exp(-statistics.fmean(logprobs))


def measure(endpoint: ApiEndpoint, model: str | None = None) -> float:
    """The perplexity of a server's model on the `passages`. `model` is needed if the server has several."""
    try:
        answer = msgspec.json.decode(asyncio.run(_score(endpoint, model)), type=_Completion)
    except (aiohttp.ClientError, msgspec.DecodeError) as error:
        raise SetupError(f"{endpoint.url} gave no logprobs for the prompts: {error}") from error
    logprobs = [each for choice in answer.choices for each in choice.logprobs.token_logprobs if each is not None]
    if not logprobs:
        raise SetupError(f"{endpoint.url} gave no logprobs for the prompts. It has to support `echo`.")
    return perplexity(logprobs)


async def _score(endpoint: ApiEndpoint, model: str | None) -> bytes:
    body = {"model": model, "prompt": passages(), "echo": True, "logprobs": 0, "max_tokens": 0}
    async with (
        aiohttp.ClientSession(headers=endpoint.headers, timeout=aiohttp.ClientTimeout(total=None)) as http,
        http.post(f"{endpoint.url}/v1/completions", json=body) as response,
    ):
        if response.status != 200:
            message = endpoint.redact(error_message(await response.read()))
            raise SetupError(f"{endpoint.url} answered HTTP {response.status}: {message}")
        return await response.read()


def main(
    urls: Annotated[list[str], typer.Argument(metavar="URL", help="Several are compared with the last.")],
    model: Annotated[str | None, typer.Option(help="Needed if the servers have several.")] = None,
    api_key: Annotated[list[str] | None, typer.Option(help=API_KEY_HELP)] = None,
) -> None:
    endpoints = pair_with_keys(urls, api_key)
    figures = [measure(endpoint, model) for endpoint in endpoints]
    for endpoint, figure in zip(endpoints, figures, strict=True):
        print(f"{endpoint.url}: perplexity {figure:.4f} ({figure / figures[-1] - 1:+.2%})")


if __name__ == "__main__":
    run_script(main)
