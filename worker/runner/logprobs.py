"""Computes the logprobs that requests ask for. Nothing here waits for the device, except the functions returned."""

from collections.abc import Callable

from torch import Tensor

from ...protocol.generation import MAX_TOP_LOGPROBS, Generate, TokenLogprobs
from ..ops import Ops


def sample_logprobs(
    ops: Ops, logits: Tensor, tokens: Tensor, requests: list[Generate]
) -> Callable[[], list[TokenLogprobs]]:
    """The logprobs of sampled `tokens`, each of which has a row of `logits` and one of the `requests`."""
    return _logprobs(ops, logits, tokens, [request.logprobs or 0 for request in requests])


def prompt_logprobs(ops: Ops, logits: Tensor, tokens: Tensor, request: Generate) -> Callable[[], list[TokenLogprobs]]:
    """The logprobs of some `tokens` of one request's prompt, each of which has a row of `logits`."""
    return _logprobs(ops, logits, tokens, [request.prompt_logprobs or 0] * len(tokens))


def _logprobs(ops: Ops, logits: Tensor, tokens: Tensor, tops: list[int]) -> Callable[[], list[TokenLogprobs]]:
    """For each row, the logprob of its token, and those of its `tops` likeliest tokens."""
    logprobs = logits.log_softmax(dim=1)
    # Always as many, or the order of tied tokens could depend on what the rest of the batch asks for.
    values, indices = logprobs.topk(min(MAX_TOP_LOGPROBS, logits.shape[1]))
    waits = [ops.download(each) for each in (logprobs.gather(1, tokens.long()[:, None]), indices, values)]
    return lambda: [
        TokenLogprobs(own, list(zip(likeliest[:top], theirs[:top], strict=True)))
        for top, [own], likeliest, theirs in zip(tops, *(wait().tolist() for wait in waits), strict=True)
    ]
