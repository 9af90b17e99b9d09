"""Tries one of transformers' modules on a few tokens, to learn what no config says: how it may be fed, at what cost."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...protocol.errors import SetupError
from ..models.hf_config import one_line
from ..models.transformers_module import Module
from .transformers_backend import Cache, advance

_RUN = 8  # tokens
_NARROW_WINDOW = 2
_GROSS = 0.3
"""A deviation that rounding does not explain, as a share of the logits' own spread."""


class ProbeResult(NamedTuple):
    takes_runs: bool  # after its first call; some recurrent layers forget their state unless given one token at a time
    sequence_bytes: int  # of the cache's part that does not grow
    token_bytes: int
    reach: int | None  # the context past which its cache would change its logits


@torch.inference_mode()
def probe(module: Module, vocab_size: int) -> ProbeResult:
    name = type(module).__name__
    tokens = torch.arange(2 * _RUN, device=module.device) + vocab_size // 4  # special tokens are at the ends
    try:
        expected, cache = advance(module, {}, tokens, _RUN)
        if not cache:
            raise SetupError(f"transformers' {name} keeps no cache between tokens, so it cannot be served.")
        in_a_run, singly = (_deviation(module, tokens, expected, takes_runs) for takes_runs in (True, False))
        shorter, longer = _weigh(advance(module, {}, tokens[:_RUN], 1)[1]), _weigh(cache)
        reach = _unmasked_window(module, tokens, expected, longer)
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise SetupError(f"transformers' {name} cannot be run on text alone, in steps: {one_line(error)}") from error
    if not min(in_a_run, singly) < _GROSS:
        raise SetupError(
            f"transformers' {name} gives other logits with its cache than without, so it cannot be served."
        )
    sequence_bytes, token_bytes = max(2 * shorter - longer, 0), max((longer - shorter) // _RUN, 1)
    return ProbeResult(in_a_run < 4 * singly + 1e-3, sequence_bytes, token_bytes, reach)


def _unmasked_window(module: Module, tokens: Tensor, expected: Tensor, cache_bytes: int) -> int | None:
    """The sliding window, if the cache forgets what is outside it but the mask does not hide that.

    A real window is too long to try, so it is narrowed for one call.
    """
    config = module.config.get_text_config(decoder=True)
    if not (window := getattr(config, "sliding_window", None)):
        return None
    config.sliding_window = _NARROW_WINDOW
    logits, cache = advance(module, {}, tokens, _RUN)
    config.sliding_window = window
    return window if _weigh(cache) < cache_bytes and torch.equal(logits, expected) else None


def _deviation(module: Module, tokens: Tensor, expected: Tensor, takes_runs: bool) -> float:
    _, cache = advance(module, {}, tokens[:_RUN], 1)
    logits, _ = advance(module, cache, tokens[_RUN:], _RUN, takes_runs)
    return float((logits.float() - expected).std(dim=1).mean() / expected.float().std(dim=1).mean().clamp(min=1e-9))


def _weigh(cache: Cache) -> int:
    return sum(tensor.nbytes for tensor in _tensors(cache, set()))


def _tensors(value: object, seen: set[int]) -> Iterator[Tensor]:
    if id(value) in seen or isinstance(value, type | torch.nn.Module):
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        yield value
    else:
        fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        for part in value if isinstance(value, list | tuple) else fields.values():
            yield from _tensors(part, seen)
