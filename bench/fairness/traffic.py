"""The senders of the fairness benchmark. Each sends with one key until a deadline, and records the results."""

import asyncio
import random
import time
from dataclasses import dataclass, field

import aiohttp

from ..client import Client
from ..figures import Timeline
from ..stream import RequestError
from ..workloads import TOKEN_IDS, Request

PROMPT_TOKENS = 32
LIGHT_OUTPUT_TOKENS = 2
LIGHT_PAUSE_S = 0.06  # on average
BULK_PROMPTS, BULK_CHOICES = 12, 100


@dataclass
class Sender:
    """One team's traffic. Its answers have from half to one and a half times `output_tokens`."""

    client: Client
    output_tokens: int
    rng: random.Random
    answered: list[Timeline] = field(default_factory=list)
    refused: int = 0

    async def one_at_a_time(self, until_s: float, pause_s: float = 0.0) -> None:
        while time.perf_counter() < until_s:
            await self._send()
            await asyncio.sleep(self.rng.uniform(0, 2 * pause_s))

    async def at_rate(self, until_s: float, requests_per_s: float) -> None:
        """Sends at random times, whatever the server does, and then waits for the answers."""
        sends, due_s = [], time.perf_counter()
        while (due_s := due_s + self.rng.expovariate(requests_per_s)) < until_s:
            await asyncio.sleep(due_s - time.perf_counter())
            sends.append(asyncio.create_task(self._send()))
        await asyncio.gather(*sends)

    async def in_bulk(self, until_s: float) -> None:
        """Sends one request with many prompts and choices, and hangs up at the deadline."""
        body = {
            "model": self.client.model,
            "prompt": [self._prompt() for _ in range(BULK_PROMPTS)],
            "n": BULK_CHOICES,
            "max_tokens": self.output_tokens,
            "ignore_eos": True,
            "stream": True,
        }
        url, headers = f"{self.client.url}/v1/completions", self.client.endpoint.headers
        async with aiohttp.request("POST", url, json=body, headers=headers) as response:
            if response.status != 200:
                raise RequestError(f"the request of {BULK_PROMPTS} prompts got HTTP {response.status}")
            while time.perf_counter() < until_s and await response.content.readany():
                pass

    def tokens_per_s(self, from_s: float, until_s: float) -> float:
        """The rate of output between two times. An answer's tokens are spread evenly over its events."""
        tokens = sum(
            each.output_tokens / len(each.arrivals_s)
            for each in self.answered
            for arrival_s in each.arrivals_s
            if from_s <= arrival_s < until_s
        )
        return tokens / (until_s - from_s)

    async def _send(self) -> None:
        request = Request(self._prompt(), self.rng.randint(self.output_tokens // 2, self.output_tokens * 3 // 2))
        try:
            self.answered.append(await self.client.complete(request))
        except RequestError as error:
            if not str(error).startswith("HTTP 429"):
                raise
            self.refused += 1

    def _prompt(self) -> list[int]:
        return self.rng.choices(TOKEN_IDS, k=PROMPT_TOKENS)
