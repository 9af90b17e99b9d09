"""Puts a light key beside a greedy one, and two greedy keys side by side.

A scenario is given its clients. Where they all have one key, the fleet serves first come, first served.
"""

import asyncio
import random
import time
from collections.abc import Awaitable
from statistics import median
from typing import NamedTuple

from ...protocol.errors import SetupError
from ..client import Client
from ..figures import percentile
from .traffic import LIGHT_OUTPUT_TOKENS, LIGHT_PAUSE_S, Sender

FLOOD = 10
"""How many times the fleet's capacity a flood offers."""

GREED = 2
"""How many times the fleet's capacity each of two greedy keys offers."""

WARM_UP_SHARE = 0.25
"""Each load starts this share of a measurement's duration early, so that the queues are full when that begins."""


class Waits(NamedTuple):
    """How many of a light key's requests were sent and refused, and how long the others waited."""

    sent: int
    refused: int
    first_token_p99_s: float | None  # None if all were refused


class Scenarios:
    """Runs one scenario at a time on a fleet that has no other load. `measure_capacity` comes first."""

    def __init__(self, output_tokens: int, slots: int) -> None:
        self.requests_per_s = 0.0  # the fleet's capacity
        self.step_s = 0.0  # the median gap between tokens, with every slot in use
        self._output_tokens, self._slots = output_tokens, slots

    async def measure_capacity(self, client: Client, duration_s: float) -> None:
        sender, (from_s, until_s) = self._greedy(client), _window(duration_s)
        await asyncio.gather(*(sender.one_at_a_time(until_s) for _ in range(self._slots * 3 // 2)))
        self.requests_per_s = sender.tokens_per_s(from_s, until_s) / self._output_tokens
        if not self.requests_per_s:
            raise SetupError(f"The fleet made no token in {duration_s:.1f} s. Raise --seconds.")
        self.step_s = median(gap_s for each in sender.answered for gap_s in each.gaps_s)

    async def idle(self, light: Client, duration_s: float) -> Waits:
        now_s = time.perf_counter()
        return await _waits(light, now_s, now_s + duration_s, beside=asyncio.sleep(0))

    async def flood(self, light: Client, greedy: Client, duration_s: float) -> Waits:
        from_s, until_s = _window(duration_s)
        return await _waits(light, from_s, until_s, self._greedy(greedy).at_rate(until_s, FLOOD * self.requests_per_s))

    async def bulk(self, light: Client, greedy: Client, duration_s: float) -> Waits:
        from_s, until_s = _window(duration_s)
        return await _waits(light, from_s, until_s, self._greedy(greedy).in_bulk(until_s))

    async def shares(self, clients: list[Client], duration_s: float, warm_up_s: float) -> list[float]:
        """The tokens a second that each of some greedy senders gets."""
        senders, from_s = list(map(self._greedy, clients)), time.perf_counter() + warm_up_s
        until_s = from_s + duration_s
        await asyncio.gather(*(each.at_rate(until_s, GREED * self.requests_per_s) for each in senders))
        return [each.tokens_per_s(from_s, until_s) for each in senders]

    def _greedy(self, client: Client) -> Sender:
        return Sender(client, self._output_tokens, random.Random())  # unseeded, so that no prompt is found cached


def _window(duration_s: float) -> tuple[float, float]:
    from_s = time.perf_counter() + WARM_UP_SHARE * duration_s
    return from_s, from_s + duration_s


async def _waits(light: Client, from_s: float, until_s: float, beside: Awaitable[None]) -> Waits:
    sender = Sender(light, LIGHT_OUTPUT_TOKENS, random.Random())

    async def send() -> None:
        await asyncio.sleep(from_s - time.perf_counter())
        await sender.one_at_a_time(until_s, LIGHT_PAUSE_S)

    await asyncio.gather(send(), beside)
    waits_s = [each.first_token_s for each in sender.answered]
    return Waits(len(waits_s) + sender.refused, sender.refused, percentile(waits_s, 99))
