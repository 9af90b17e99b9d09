"""A worker's measurements of its own speed, and what they let it predict."""

import math
import time

from ...protocol.routing import Occupancy, Rates
from .step import SchedulerOutput

_MEMORY = 0.9  # the factor by which each new measurement scales down the earlier ones

FETCH_RATE_LIFE_S = 60.0
"""A fetch rate expires after this long. The router avoids a slow link, which would otherwise never be remeasured."""


class MovingRatio:
    """A moving sum of amounts over a moving sum of costs, so that large measurements weigh more than small ones."""

    def __init__(self, life_s: float = math.inf) -> None:
        self._amount = self._cost = 0.0
        self._life_s = life_s
        self._expires_s = -math.inf

    def add(self, amount: float, cost: float = 1) -> None:
        memory = 0 if self.value is None else _MEMORY
        self._amount = self._amount * memory + amount
        self._cost = self._cost * memory + cost
        self._expires_s = time.monotonic() + self._life_s

    @property
    def value(self) -> float | None:
        return self._amount / self._cost if self._cost and time.monotonic() < self._expires_s else None


class PerfStats:
    """Recent rates of prefill, decoding and fetching. The router places requests by them."""

    def __init__(self) -> None:
        self.prefill_tokens_per_s = MovingRatio()
        self.decode_step_s = MovingRatio()
        self.fetch_tokens_per_s = MovingRatio(FETCH_RATE_LIFE_S)
        self.output_tokens = MovingRatio()  # of a sequence

    def record(self, step: SchedulerOutput, duration_s: float) -> None:
        tokens = sum([chunk.end - chunk.start for chunk in step.chunks])
        if tokens == len(step.chunks) or all(chunk.is_decode for chunk in step.chunks):
            self.decode_step_s.add(duration_s)
        else:
            self.prefill_tokens_per_s.add(tokens, duration_s)

    def rates(self) -> Rates:
        return Rates(self.prefill_tokens_per_s.value, self.decode_step_s.value, self.fetch_tokens_per_s.value)

    def prefill_s(self, tokens: int) -> float:
        rate = self.prefill_tokens_per_s.value
        return tokens / rate if rate else 0.0

    def backlog_s(self, occupancy: Occupancy) -> float:
        """How long until all the sequences that are waiting now have started."""
        turns = occupancy.waiting / max(occupancy.running, 1)
        turn_s = (self.output_tokens.value or 0) * (self.decode_step_s.value or 0)
        return self.prefill_s(occupancy.queued_tokens) + turns * turn_s
