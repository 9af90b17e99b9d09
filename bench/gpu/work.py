"""The measurements. Each needs only a `Run` from an engine, so every engine is given the same work."""

import random
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from ..engine_timing import Run, random_request, random_requests

_TRIALS = 3


class Facts(NamedTuple):
    """What the figures need to know of the model and the card."""

    vocab_size: int
    step_weight_bytes: int  # what a decode step reads of the weights
    token_kv_bytes: int
    bytes_per_s: float  # the card's measured bandwidth


def output_tokens_per_s(run: Run, facts: Facts, count: int, lengths: range) -> float:
    """nano-vllm's workload: `count` requests at once, whose prompts and outputs have random lengths."""
    rng = random.Random(0)
    requests = [
        random_request(rng, each, rng.choice(lengths), rng.choice(lengths), facts.vocab_size) for each in range(count)
    ]
    return sum(request.stopping.max_tokens for request in requests) / run(requests)


def prompt_tokens_per_s(run: Run, facts: Facts, length: int) -> float:
    """The rate of one prompt, up to its first token. Each trial has a new prompt, so none is found in a cache."""
    times_s = [run(random_requests([length], 1, facts.vocab_size, seed)) for seed in range(1 + _TRIALS)]
    return length / statistics.median(times_s[1:])


def bandwidth_share(run: Run, facts: Facts, length: int, steps: int) -> float:
    """The share of the card's bandwidth at which one sequence's decode steps read the weights and its KV."""
    step_bytes = facts.step_weight_bytes + (length + (steps + 1) / 2) * facts.token_kv_bytes
    return step_bytes / decode_step_s(run, facts, [length], steps) / facts.bytes_per_s


def uneven_step_ratio(run: Run, facts: Facts, lengths: Sequence[int], steps: int) -> float:
    """The time of a decode step with these contexts, over that of one whose contexts share their tokens evenly."""
    share, rest = divmod(sum(lengths), len(lengths))
    even = [share + (index < rest) for index in range(len(lengths))]
    return decode_step_s(run, facts, lengths, steps) / decode_step_s(run, facts, even, steps, seed=1)


def decode_step_s(run: Run, facts: Facts, lengths: Sequence[int], steps: int, seed: int = 0) -> float:
    """The time of a decode step with contexts of these lengths.

    It is the difference between a run of one output token and a run of `steps` more, divided by `steps`. An untimed run
    first caches the prompts, so that in the timed ones all the sequences start to decode together.
    """
    first, more = (random_requests(lengths, outputs, facts.vocab_size, seed) for outputs in (1, 1 + steps))
    run(first)
    return statistics.median(run(more) - run(first) for _ in range(_TRIALS)) / steps
