"""Fits the context and the pool of KV to the model and the memory, or says with the numbers why they do not fit."""

import logging

from ...protocol.errors import SetupError
from ..machine import format_bytes
from ..settings import EngineSettings

log = logging.getLogger(__name__)


def asked_kv_bytes(settings: EngineSettings, free_bytes: int) -> int | None:
    """On a CPU a pool takes memory as it is used, so one that is too large would otherwise fail only under load."""
    if (asked := settings.kv_cache_memory_bytes) and asked > free_bytes:
        raise SetupError(
            f"--kv-cache-memory-bytes is {format_bytes(asked)}, and {format_bytes(free_bytes)} is free beside the "
            "weights."
        )
    return asked


def wanted_context(settings: EngineSettings, max_positions: int) -> int:
    if settings.max_model_len and settings.max_model_len > max_positions:
        raise SetupError(f"--max-model-len is {settings.max_model_len}, but the model allows at most {max_positions}.")
    return settings.max_model_len or max_positions


def fitted_context(settings: EngineSettings, wanted: int, pool_tokens: int, token_bytes: int) -> int:
    """A context has to fit in the pool, or its sequence could never finish. Only the default is cut to fit."""
    if (needed := settings.max_model_len or 2) > pool_tokens:
        raise SetupError(
            f"A context of {needed} tokens needs {format_bytes(needed * token_bytes)} of KV cache, and there is room "
            f"for {pool_tokens} tokens ({format_bytes(pool_tokens * token_bytes)}). Lower --max-model-len, or give the "
            "cache more with --kv-cache-memory-bytes or --gpu-memory-fraction."
        )
    if pool_tokens < wanted:
        log.warning(
            "The context is cut from the model's %d tokens to %d, which is all that the KV cache holds (%s). The whole "
            "context needs %s: raise %s. --max-model-len fixes the context, whatever memory is free.",
            wanted,
            pool_tokens,
            format_bytes(pool_tokens * token_bytes),
            format_bytes(wanted * token_bytes),
            "--kv-cache-memory-bytes" + (" or --gpu-memory-fraction" if settings.device == "cuda" else ""),
        )
    return min(wanted, pool_tokens)
