"""Computes the logprobs that requests ask for. Nothing here waits for the device, except the functions returned."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from torch import Tensor

from ...protocol.generation import MAX_TOP_LOGPROBS, Generate, TokenLogprobs
from ..ops import Ops

_Alternatives: TypeAlias = list[tuple[int, float]]


def sample_logprobs(
    ops: Ops, logits: Tensor, tokens: Tensor, requests: list[Generate]
) -> Callable[[], list[TokenLogprobs]]:
    """The logprobs of sampled `tokens`, each of which has a row of `logits` and one of the `requests`."""
    logprobs = ops.log_softmax(logits)
    own = ops.download(logprobs.gather(1, tokens.long()[:, None]))
    likeliest = _likeliest(ops, logprobs, [request.logprobs or 0 for request in requests])
    chosen = _chosen(ops, logprobs, [request.logprob_tokens for request in requests])
    return lambda: [
        TokenLogprobs(logprob, named or top)
        for [logprob], named, top in zip(own().tolist(), chosen(), likeliest(), strict=True)
    ]


def prompt_logprobs(ops: Ops, logits: Tensor, tokens: Tensor, request: Generate) -> Callable[[], list[TokenLogprobs]]:
    """The logprobs and ranks of some `tokens` of one request's prompt, each of which has a row of `logits`."""
    logprobs = ops.log_softmax(logits)
    theirs = logprobs.gather(1, tokens.long()[:, None])
    likeliest = _likeliest(ops, logprobs, [request.prompt_logprobs or 0] * len(tokens))
    # Compared in place, since torch would count booleans by copying them all to int64. float32 counts exactly.
    own, ranks = ops.download(theirs), ops.download(logprobs.ge_(theirs).sum(dim=1).int())
    return lambda: [
        TokenLogprobs(logprob, top, rank)
        for [logprob], top, rank in zip(own().tolist(), likeliest(), ranks().tolist(), strict=True)
    ]


def _likeliest(ops: Ops, logprobs: Tensor, counts: list[int]) -> Callable[[], list[_Alternatives]]:
    """For each row, as many of its likeliest tokens as `counts` says."""
    if not any(counts):
        return lambda: [[] for _ in counts]
    # Always as many, or the order of tied tokens could depend on what the rest of the batch asks for.
    values, indices = map(ops.download, logprobs.topk(min(MAX_TOP_LOGPROBS, logprobs.shape[1])))
    return lambda: [
        list(zip(tokens[:count], theirs[:count], strict=True))
        for count, tokens, theirs in zip(counts, indices().tolist(), values().tolist(), strict=True)
    ]


def _chosen(ops: Ops, logprobs: Tensor, tokens: list[list[int]]) -> Callable[[], list[_Alternatives]]:
    """For each row, the `tokens` that its request names, likeliest first."""
    if not (width := max(map(len, tokens))):
        return lambda: [[] for _ in tokens]
    padded = np.array([named + [0] * (width - len(named)) for named in tokens], np.int64)
    values = ops.download(logprobs.gather(1, ops.upload(padded)))
    return lambda: [
        sorted(zip(named, theirs, strict=False), key=lambda pair: -pair[1])
        for named, theirs in zip(tokens, values().tolist(), strict=True)
    ]
