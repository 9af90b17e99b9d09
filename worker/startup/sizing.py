"""Fits the context and the KV cache to the model and the memory, or says with the numbers why they do not fit."""

import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct

from ...protocol.blocks import BLOCK_SIZE
from ...protocol.errors import SetupError
from ..engine.step import Limits
from ..kv_cache.spec import KVCacheGroup, window_span
from ..machine import MemoryShortage, format_bytes
from ..settings import EngineSettings

log = logging.getLogger(__name__)

LEAST_WINDOWS = 4
"""A default context is cut before it leaves the window groups room for fewer sequences than this."""

MOST_WINDOWS_PER_SEQUENCE, MOST_WINDOWS_FLOOR = 4, 256
"""Window groups get room for at most this many windows a sequence, or for the floor if that is more."""


class KVNeeds(Struct, frozen=True):
    """What a model's cache groups take on one rank, from which their shares of the cache follow."""

    full_bytes: int  # of a block in every full group
    window_bytes: int  # of a block in every window group
    window_blocks: int  # that a decoding sequence holds in each of those
    least_window_blocks: int  # that each must have, for a context of any length
    most_window_blocks: int  # that each has a use for

    @classmethod
    def of(cls, groups: list[KVCacheGroup], limits: Limits, is_context_fixed: bool) -> "KVNeeds":
        full_bytes = sum(group.block_bytes for group in groups if group.spec.window is None)
        window = max(group.spec.window or 0 for group in groups)
        held, span = (window_span(window, tokens, BLOCK_SIZE) for tokens in (0, limits.step_tokens))
        others = min(LEAST_WINDOWS, limits.sequences) - 1 if full_bytes and not is_context_fixed else 0
        most = max(MOST_WINDOWS_PER_SEQUENCE * limits.sequences, MOST_WINDOWS_FLOOR)
        window_bytes = sum(group.block_bytes for group in groups) - full_bytes
        return cls(full_bytes, window_bytes, held, span + others * held, span + most * held)

    def context_bytes(self, tokens: int) -> int:
        """The smallest cache that serves a context of this many tokens."""
        blocks = -(-tokens // BLOCK_SIZE)
        return blocks * self.full_bytes + min(blocks, self.least_window_blocks) * self.window_bytes

    def fit(self, settings: EngineSettings, wanted: int, budget_bytes: int) -> tuple[int, int, int]:
        """The context to serve from a cache of this size, and the blocks of each full and each window group.

        The window groups get their `least_window_blocks` first, and the full groups one whole context next.
        `_window_share` divides the rest.
        """
        longest = budget_bytes // (self.full_bytes + self.window_bytes)
        if longest >= self.least_window_blocks:
            rest = budget_bytes - self.least_window_blocks * self.window_bytes
            longest = rest // self.full_bytes if self.full_bytes else -(-wanted // BLOCK_SIZE)
        context = fitted_context(settings, wanted, longest * BLOCK_SIZE, self.context_bytes)
        if not self.full_bytes or not self.window_bytes:
            blocks = budget_bytes // (self.full_bytes + self.window_bytes)
            return context, blocks, blocks
        window_blocks = self._window_share(-(-context // BLOCK_SIZE), budget_bytes)
        return context, (budget_bytes - window_blocks * self.window_bytes) // self.full_bytes, window_blocks

    def _window_share(self, context_blocks: int, budget_bytes: int) -> int:
        """The blocks of each window group, where there are full groups too.

        Short sequences take as many window blocks as full ones, and those as long as the context take far fewer. The
        ratio is that at which both kinds can fill the same share of the cache.
        """
        full, window = self.full_bytes, self.window_bytes
        long_ratio = min(self.window_blocks / context_blocks, 1)
        ratio = (full + long_ratio * window) / (full + window)
        for_long, balanced = (math.floor(each * budget_bytes / (full + each * window)) for each in (long_ratio, ratio))
        blocks = max(min(balanced, self.most_window_blocks), for_long, min(context_blocks, self.least_window_blocks))
        return min(blocks, (budget_bytes - context_blocks * full) // window)


def asked_kv_bytes(settings: EngineSettings, free_bytes: int) -> int | None:
    """The value of `--kv-cache-memory-bytes`, if set, which is refused if that much is not free.

    A CPU's cache takes memory as it is used, so one that is too large would otherwise fail only under load.
    """
    if (asked := settings.kv_cache_memory_bytes) and asked > free_bytes:
        raise MemoryShortage(
            f"--kv-cache-memory-bytes is {format_bytes(asked)}, and {format_bytes(free_bytes)} is free beside the "
            "weights.",
            asked - free_bytes,
        )
    return asked


def wanted_context(settings: EngineSettings, max_positions: int) -> int:
    """The value of `--max-model-len`, which the model has to allow, or by default the model's own limit."""
    if settings.max_model_len and settings.max_model_len > max_positions:
        raise SetupError(f"--max-model-len is {settings.max_model_len}, but the model allows at most {max_positions}.")
    return settings.max_model_len or max_positions


def rotary_context(settings: EngineSettings, max_positions: int, rope: Mapping[str, Any]) -> int:
    """`wanted_context` for a model with these `rope_parameters`. With LongRoPE it is at most the original context."""
    if rope.get("rope_type") != "longrope":
        return wanted_context(settings, max_positions)
    original = int(rope["original_max_position_embeddings"])
    if original < max_positions and not settings.max_model_len:
        reason = "past that LongRoPE rotates every position anew, which spoils cached keys"
        warn_of_cut(max_positions, original, reason)
    return wanted_context(settings, original)


def warn_of_cut(wanted: int, served: int, reason: str) -> None:
    log.warning("The context is cut from %d tokens to %d, since %s. No flag raises it.", wanted, served, reason)


def fitted_context(settings: EngineSettings, wanted: int, kv_tokens: int, kv_bytes: Callable[[int], int]) -> int:
    """The context to serve. It has to fit in the KV cache, or a sequence that long could never finish.

    A default context is cut to fit, with a warning. One from `--max-model-len` is refused. `kv_bytes` gives the size of
    the KV of so many tokens, for those messages.
    """
    if (needed := settings.max_model_len or 2) > kv_tokens:
        raise too_small(
            settings,
            f"A context of {needed} tokens needs {format_bytes(kv_bytes(needed))} of KV cache, and there is room "
            f"for {kv_tokens} tokens ({format_bytes(kv_bytes(kv_tokens))}).",
            kv_bytes(needed) - kv_bytes(kv_tokens),
        )
    if kv_tokens < wanted:
        log.warning(
            "The context is cut from the model's %d tokens to %d, which is all that the KV cache holds (%s). The whole "
            "context needs %s: raise %s. --max-model-len fixes the context, whatever memory is free.",
            wanted,
            kv_tokens,
            format_bytes(kv_bytes(kv_tokens)),
            format_bytes(kv_bytes(wanted)),
            "--kv-cache-memory-bytes" + (" or --gpu-memory-fraction" if settings.device == "cuda" else ""),
        )
    return min(wanted, kv_tokens)


def too_small(settings: EngineSettings, cause: str, lacking_bytes: int) -> SetupError:
    """The error for a KV cache that lacks this many bytes."""
    message = (
        f"{cause} Lower --max-model-len, or give the cache more with --kv-cache-memory-bytes or --gpu-memory-fraction."
    )
    if settings.kv_cache_memory_bytes:  # so more memory would not help, and no worker should make way for this one
        return SetupError(message)
    # A CPU's cache gets half of what is free.
    return MemoryShortage(message, lacking_bytes * (2 if settings.device == "cpu" else 1))
