"""Short ways to make requests and to read their deltas."""

import itertools
import random

from tokenyard.protocol.generation import Generate, PoolingInput, PoolingRequest, Sampling, Stopping
from tokenyard.protocol.prompt import Prompt

GREEDY = Sampling(temperature=0)

_attempts = itertools.count(1000)


def random_prompt(length, seed=0, vocab_size=200):
    return random.Random(seed).choices(range(vocab_size), k=length)


def request(prompt, max_tokens=8, sampling=GREEDY, stopping=None, cache_salt="", adapter=None, **fields):
    prompt = Prompt(prompt, cache_salt, adapter=adapter)
    return Generate(next(_attempts), prompt, sampling, stopping or Stopping(max_tokens), **fields)


def pooling_request(*inputs):
    return PoolingRequest(next(_attempts), [PoolingInput(tokens) for tokens in inputs])


def run_one(engine, generate, crowd=()):
    """Runs one request, after adding the `crowd` of others, and returns its deltas."""
    return engine.run([*crowd, generate])[generate.attempt]


def tokens_of(deltas):
    return [token for delta in deltas for token in delta.tokens]


def logprobs_of(deltas):
    return [each for delta in deltas for each in delta.logprobs]


def answer(deltas):
    """Each token with its logprobs."""
    return list(zip(tokens_of(deltas), logprobs_of(deltas), strict=True))
