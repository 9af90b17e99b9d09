"""The random numbers of sampling. Each is a hash of a request's seed, its choice and a position in its output.

So no generator has a state, and a sequence draws the same numbers in any batch and on any worker.
"""

import hashlib
from typing import Protocol

import numpy as np

from .arrays import Floats, Ints

_BITS = 24  # which float32 holds exactly

GUMBEL_MULTIPLIERS = 0x21F0AAAD, 0x735A2D97
"""Of the 32-bit hash that makes a token's noise from its row's key. They are from the hash-prospector project."""


class Noise(Protocol):
    """Gives each row of logits the numbers that a device's `Ops.sample` takes."""

    def seed(self, req_index: int, seed: int, choice: int) -> None: ...

    def __call__(self, req_indices: Ints, positions: Ints) -> Floats:
        """[rows], [rows] -> [rows, numbers for each]"""


class UniformNoise:
    """One number in [0, 1) for each row. The token is the one at that point of the cumulative distribution."""

    def __init__(self, max_requests: int) -> None:
        self._prefixes = [b""] * max_requests

    def seed(self, req_index: int, seed: int, choice: int) -> None:
        self._prefixes[req_index] = b"%d,%d," % (seed, choice)

    def __call__(self, req_indices: Ints, positions: Ints) -> Floats:
        rows = zip(req_indices.tolist(), positions.tolist(), strict=True)
        texts = (b"%s%d" % (self._prefixes[req_index], position) for req_index, position in rows)
        return np.array([_hash(text, _BITS // 8) / 2**_BITS for text in texts], np.float32)[:, None]


class GumbelNoise:
    """A key of two whole numbers for each row, from which the device hashes Gumbel noise for every token.

    The token is the one whose scaled logit plus noise is highest. That maximum can be found in parts, in any order.
    """

    def __init__(self, max_requests: int) -> None:
        self._seeds = np.zeros(max_requests, np.uint64)

    def seed(self, req_index: int, seed: int, choice: int) -> None:
        self._seeds[req_index] = _hash(b"%d,%d" % (seed, choice), 8)

    def __call__(self, req_indices: Ints, positions: Ints) -> Floats:
        # SplitMix64, whose nth number needs none of those before it.
        state = self._seeds[req_indices] + positions.astype(np.uint64) * 0x9E3779B97F4A7C15
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9
        state = (state ^ state >> 27) * 0x94D049BB133111EB
        halves = (state ^ state >> 31).view(np.uint32).reshape(-1, 2)
        return (halves >> 32 - _BITS).astype(np.float32)


def _hash(text: bytes, size: int) -> int:
    return int.from_bytes(hashlib.blake2b(text, digest_size=size).digest())
