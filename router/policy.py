"""Chooses a worker for a request. A policy is a pure function of its candidates."""

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from msgspec import Struct

from ..protocol.routing import WorkerId

Disaggregate: TypeAlias = Literal["auto", "always", "never"]

FLOOR_TOKENS = 256
"""The least that a prompt counts for. Decoding costs something too, or a cached prefix would draw any crowd."""


class Candidate(Struct, frozen=True, gc=False):
    """One ready worker, bookings included, as one request sees it."""

    worker: WorkerId
    requests: int
    queued_tokens: int  # prompt tokens that it has yet to compute for those requests
    shared_tokens: int  # the part of its queue that is also this request's prefix
    uncached_tokens: int  # what this request would add to its queue
    free_tokens: int  # the KV that no sequence holds
    last_placement: int  # higher is more recent


Policy: TypeAlias = Callable[[Sequence[Candidate]], Candidate]
"""Picks one of one or more candidates."""


def least_delay(candidates: Sequence[Candidate]) -> Candidate:
    """The lowest (queued + uncached prompt tokens) x (requests + 1), among the workers with room if there are any."""
    with_room = [each for each in candidates if each.queued_tokens + each.uncached_tokens <= each.free_tokens]
    return min(with_room or candidates, key=_rank)


def _rank(candidate: Candidate) -> tuple[int, int, int]:
    # Waiting for its own prefix costs a request nothing that it would not pay elsewhere, and saves computing it twice.
    tokens = candidate.queued_tokens - candidate.shared_tokens + candidate.uncached_tokens
    # Under the floor, even one cached block breaks a tie. Workers that are still level take turns.
    return max(tokens, FLOOR_TOKENS) * (candidate.requests + 1), tokens, candidate.last_placement
