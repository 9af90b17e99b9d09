"""Times an engine in this process, with no frontend or router before it."""

import random
import time
from collections.abc import Callable, Sequence
from typing import TypeAlias

from ..protocol.errors import SetupError
from ..protocol.generation import Generate, Sampling, Stopping
from ..protocol.prompt import Prompt
from ..worker.engine.engine import Engine

Run: TypeAlias = Callable[[list[Generate]], float]
"""Submits the requests at once, and returns the seconds until the last has all its tokens."""


def timed(engine: Engine) -> Run:
    def run(requests: list[Generate]) -> float:
        started_s = time.perf_counter()
        streams = engine.run(requests)
        duration_s = time.perf_counter() - started_s
        check_outputs(requests, sum(len(delta.tokens) for deltas in streams.values() for delta in deltas))
        return duration_s

    return run


def check_outputs(requests: list[Generate], generated: int) -> None:
    if generated != (asked := sum(request.stopping.max_tokens for request in requests)):
        raise SetupError(f"The engine generated {generated} tokens of {asked}, so its time means nothing.")


def random_request(rng: random.Random, attempt: int, length: int, outputs: int, vocab_size: int) -> Generate:
    """A request with a prompt of `length` random tokens. No token ends its output early."""
    prompt = Prompt(rng.choices(range(vocab_size), k=length))
    return Generate(attempt, prompt, Sampling(seed=attempt, temperature=0.6), Stopping(outputs))


def random_requests(lengths: Sequence[int], outputs: int, vocab_size: int, seed: int = 0) -> list[Generate]:
    """A request for each prompt length. Those of one seed have the same prompts, and others share no prefix."""
    rng = random.Random(f"prompts {seed}")
    return [random_request(rng, attempt, length, outputs, vocab_size) for attempt, length in enumerate(lengths)]
