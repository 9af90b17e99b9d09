"""A worker's measurements of its own speed, and what they let it predict."""

import math
import time

from ...protocol.routing import TIERS, Occupancy, Rates
from .step import SchedulerOutput

_MEMORY = 0.9  # the factor by which each new measurement scales down the earlier ones

FETCH_RATE_LIFE_S = 60.0
"""A fetch rate expires after this long. The router avoids a slow link, which would otherwise never be remeasured."""

MAX_FIXED_SHARE = 0.9
"""The most of a prefill step that counts as its fixed cost. What is left of a very short one is mostly noise."""

PACED_STEP_S = 0.08
"""About how long others' prompts may keep a stream from its next token."""

PACED_DECODE_STEPS = 2
"""A paced step may last this many decode steps, or a slow model would spend most of it reading its weights."""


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
        self.tier_tokens_per_s = {tier: MovingRatio(FETCH_RATE_LIFE_S) for tier in TIERS}
        self.output_tokens = MovingRatio()  # of a sequence
        self._prefill_step_tokens, self._decode_step_tokens = MovingRatio(), MovingRatio()
        self._unreachable_until_s: dict[str, float] = {}  # by the peer's `blocks_address`

    def record(self, step: SchedulerOutput, duration_s: float, encoding_tokens: int = 0) -> None:
        """`encoding_tokens` is what the step was charged for images."""
        tokens = sum([chunk.end - chunk.start for chunk in step.chunks]) + encoding_tokens
        if tokens == len(step.chunks) or (not encoding_tokens and all(chunk.is_decode for chunk in step.chunks)):
            self.decode_step_s.add(duration_s)
            self._decode_step_tokens.add(tokens)
        else:
            self.prefill_tokens_per_s.add(tokens, duration_s)
            self._prefill_step_tokens.add(tokens)

    def record_unreachable(self, address: str) -> None:
        """Notes that a peer did not answer a fetch. The router then plans none from it until the note expires."""
        now_s = time.monotonic()
        live = {peer: until_s for peer, until_s in self._unreachable_until_s.items() if now_s < until_s}
        self._unreachable_until_s = live | {address: now_s + FETCH_RATE_LIFE_S}

    def rates(self) -> Rates:
        fixed_s, tokens_per_s = self._prefill_cost()
        return Rates(
            tokens_per_s,
            self.decode_step_s.value,
            self.fetch_tokens_per_s.value,
            {tier: rate for tier, ratio in self.tier_tokens_per_s.items() if (rate := ratio.value)},
            prefill_fixed_s=fixed_s,
            unreachable=[peer for peer, until_s in self._unreachable_until_s.items() if time.monotonic() < until_s],
        )

    def prefill_s(self, tokens: int) -> float:
        rate = self.prefill_tokens_per_s.value
        return tokens / rate if rate else 0.0

    def paced_tokens(self) -> int:
        """How many tokens fit in a step that streams are waiting for."""
        step_s = max(PACED_STEP_S, PACED_DECODE_STEPS * (self.decode_step_s.value or 0))
        return round(step_s * (self.prefill_tokens_per_s.value or 0))

    def backlog_s(self, occupancy: Occupancy, mean_max_tokens: float) -> float:
        """How long until all the sequences that are waiting now have started.

        Their answers are taken to be as long as recent ones, as far as the `mean_max_tokens` of the worker's requests
        allows.
        """
        turns = occupancy.waiting / max(occupancy.running, 1)
        turn_s = min(self.output_tokens.value or 0, mean_max_tokens) * (self.decode_step_s.value or 0)
        return self.prefill_s(occupancy.queued_tokens) + turns * turn_s

    def _prefill_cost(self) -> tuple[float, float | None]:
        """A step's fixed cost and its rate beyond that: the line through the mean decode and the mean prefill step.

        With a rate alone, a worker that has seen only short prompts would seem many times too slow for a long one.
        """
        rate, tokens = self.prefill_tokens_per_s.value, self._prefill_step_tokens.value
        decode_s, decode_tokens = self.decode_step_s.value, self._decode_step_tokens.value
        if not (rate and tokens and decode_s and decode_tokens) or tokens <= decode_tokens:
            return 0.0, rate
        prefill_s = tokens / rate
        token_s = (prefill_s - decode_s) / (tokens - decode_tokens)
        fixed_s = min(max(decode_s - decode_tokens * token_s, 0), MAX_FIXED_SHARE * prefill_s)
        return fixed_s, tokens / (prefill_s - fixed_s)
