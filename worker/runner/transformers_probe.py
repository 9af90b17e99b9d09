"""Tries one of transformers' modules on a few tokens, to learn what no config says: how it may be fed, at what cost."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...protocol.errors import SetupError
from ..models.hf_config import one_line
from ..models.transformers_module import Module
from .transformers_backend import Cache, advance

_CHUNK_TOKENS = 8
_NARROW_WINDOW = 2
_MAX_DEVIATION = 0.3
"""Rounding does not explain a deviation this large, as a share of the logits' own spread."""

_TRY_NEWER = "Try a newer version of transformers."


class ProbeResult(NamedTuple):
    """How a module may be fed, and what its cache takes."""

    takes_chunks: bool  # after its first call; some recurrent layers lose their state unless fed token by token
    sequence_bytes: int  # the part of a sequence's cache that does not grow
    token_bytes: int
    max_context: int | None  # the context past which its cache would change its logits
    window: int = 0  # the sliding window of some layers, in tokens
    window_token_bytes: int = 0  # those layers' part of `token_bytes`

    def with_full_windows(self, step_tokens: int) -> "ProbeResult":
        """Another bound on a sequence's cache, which is lower for a long one: sliding layers at their largest.

        Such a layer holds its window and the latest step's tokens.
        """
        return self._replace(
            sequence_bytes=self.sequence_bytes + (self.window + step_tokens) * self.window_token_bytes,
            token_bytes=max(self.token_bytes - self.window_token_bytes, 1),
        )


@torch.inference_mode()
def probe(module: Module, vocab_size: int) -> ProbeResult:
    """Runs a module with and without its cache. Raises `SetupError` if it cannot be served in steps."""
    name = type(module).__name__
    tokens = torch.arange(2 * _CHUNK_TOKENS, device=module.device) + vocab_size // 4  # special tokens are at the ends
    try:
        expected, cache = advance(module, {}, tokens, _CHUNK_TOKENS)
        if not cache:
            raise SetupError(
                f"transformers' {name} keeps no cache between tokens, so it cannot be served. {_TRY_NEWER}"
            )
        in_a_chunk, singly = (_deviation(module, tokens, expected, takes_chunks) for takes_chunks in (True, False))
        shorter, longer = _cache_bytes(advance(module, {}, tokens[:_CHUNK_TOKENS], 1)[1]), _cache_bytes(cache)
        window, window_token_bytes, is_masked = _probe_window(module, tokens, expected, longer - shorter)
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise SetupError(f"transformers' {name} cannot be run on text alone, in steps: {one_line(error)}") from error
    if not min(in_a_chunk, singly) < _MAX_DEVIATION:
        raise SetupError(
            f"transformers' {name} gives other logits with its cache than without, so it cannot be served. {_TRY_NEWER}"
        )
    sequence_bytes, token_bytes = max(2 * shorter - longer, 0), max((longer - shorter) // _CHUNK_TOKENS, 1)
    takes_chunks, max_context = in_a_chunk < 4 * singly + 1e-3, window if window_token_bytes and not is_masked else None
    return ProbeResult(takes_chunks, sequence_bytes, token_bytes, max_context, window, window_token_bytes)


def _probe_window(module: Module, tokens: Tensor, expected: Tensor, growth_bytes: int) -> tuple[int, int, bool]:
    """The sliding window, the bytes that the cache drops for a token outside it, and whether masks hide such tokens.

    `growth_bytes` is what the second half of `tokens` adds to the cache. A real window is too long to try, so it is
    narrowed for a moment.
    """
    config = module.config.get_text_config(decoder=True)
    if not (window := getattr(config, "sliding_window", None)):
        return 0, 0, True
    config.sliding_window = _NARROW_WINDOW
    logits, cache = advance(module, {}, tokens, _CHUNK_TOKENS)
    narrow_growth_bytes = _cache_bytes(cache) - _cache_bytes(advance(module, {}, tokens[:_CHUNK_TOKENS], 1)[1])
    config.sliding_window = window
    return window, max(growth_bytes - narrow_growth_bytes, 0) // _CHUNK_TOKENS, not torch.equal(logits, expected)


def _deviation(module: Module, tokens: Tensor, expected: Tensor, takes_chunks: bool) -> float:
    """How far the logits of the second half of `tokens` stray from `expected` when the first half is in the cache."""
    _, cache = advance(module, {}, tokens[:_CHUNK_TOKENS], 1)
    logits, _ = advance(module, cache, tokens[_CHUNK_TOKENS:], _CHUNK_TOKENS, takes_chunks)
    return float((logits.float() - expected).std(dim=1).mean() / expected.float().std(dim=1).mean().clamp(min=1e-9))


def _cache_bytes(cache: Cache) -> int:
    return sum(tensor.nbytes for tensor in _tensors(cache, set()))


def _tensors(value: object, seen: set[int]) -> Iterator[Tensor]:
    """Every tensor that can be reached from a value, except through a module."""
    if id(value) in seen or isinstance(value, type | torch.nn.Module):
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        yield value
    else:
        fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        for part in value if isinstance(value, list | tuple) else fields.values():
            yield from _tensors(part, seen)
