"""Fits the context and the KV cache to the model and the memory, or says with the numbers why they do not fit."""

import logging

from ...protocol.errors import SetupError
from ..machine import MemoryShortage, format_bytes
from ..settings import EngineSettings

log = logging.getLogger(__name__)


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


def fitted_context(settings: EngineSettings, wanted: int, kv_tokens: int, token_bytes: int) -> int:
    """The context to serve. It has to fit in the KV cache, or a sequence that long could never finish.

    A default context is cut to fit, with a warning. One from `--max-model-len` is refused.
    """
    if (needed := settings.max_model_len or 2) > kv_tokens:
        message = (
            f"A context of {needed} tokens needs {format_bytes(needed * token_bytes)} of KV cache, and there is room "
            f"for {kv_tokens} tokens ({format_bytes(kv_tokens * token_bytes)}). Lower --max-model-len, or give the "
            "cache more with --kv-cache-memory-bytes or --gpu-memory-fraction."
        )
        if settings.kv_cache_memory_bytes:  # so more memory would not help, and no worker should make way for this one
            raise SetupError(message)
        # A CPU's cache gets half of what is free.
        raise MemoryShortage(message, (needed - kv_tokens) * token_bytes * (2 if settings.device == "cpu" else 1))
    if kv_tokens < wanted:
        log.warning(
            "The context is cut from the model's %d tokens to %d, which is all that the KV cache holds (%s). The whole "
            "context needs %s: raise %s. --max-model-len fixes the context, whatever memory is free.",
            wanted,
            kv_tokens,
            format_bytes(kv_tokens * token_bytes),
            format_bytes(wanted * token_bytes),
            "--kv-cache-memory-bytes" + (" or --gpu-memory-fraction" if settings.device == "cuda" else ""),
        )
    return min(wanted, kv_tokens)
