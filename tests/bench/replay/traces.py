"""Small made-up traces."""

import random
from itertools import count

from tokenyard.bench.trace import Request, Trace

BLOCK_SIZE = 512


def _trace(requests, per_s, draw_ids):
    rng, now_ms, made = random.Random(0), 0.0, []
    for _ in range(requests):
        now_ms += 1000 * rng.expovariate(per_s)
        ids = draw_ids(rng)
        made.append(Request(now_ms, len(ids) * BLOCK_SIZE - rng.randrange(BLOCK_SIZE), rng.randint(20, 120), ids))
    return Trace(made, BLOCK_SIZE)


def no_sharing(requests, per_s):
    ids = count()
    return _trace(requests, per_s, lambda rng: [next(ids) for _ in range(rng.randint(1, 24))])


def hot_prefix(requests, per_s):
    """A trace whose prompts have sixteen shared blocks, and up to three of their own."""
    ids = count(16)
    return _trace(requests, per_s, lambda rng: [*range(16), *(next(ids) for _ in range(rng.randint(1, 3)))])


def conversations(requests, per_s):
    """A trace in which half of the requests add a turn to one of the latest conversations."""
    ids, prompts = count(), []

    def draw_ids(rng):
        earlier = rng.choice(prompts[-40:])[:-1] if prompts and rng.random() < 0.5 else []
        prompts.append(earlier + [next(ids) for _ in range(rng.randint(2, 4 if earlier else 24))])
        return prompts[-1]

    return _trace(requests, per_s, draw_ids)


def documents(requests, per_s, total=40):
    """A trace of short questions, each about one of `total` documents of sixteen blocks, chosen evenly."""
    questions = count(16 * total)

    def draw_ids(rng):
        first = 16 * rng.randrange(total)
        return [*range(first, first + 16), next(questions)]

    return _trace(requests, per_s, draw_ids)
