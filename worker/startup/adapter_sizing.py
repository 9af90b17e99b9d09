"""Decides how many adapters a worker holds, and of what rank. It needs no torch."""

from ..machine import MemoryShortage, format_bytes
from ..settings import EngineSettings

DEFAULT_SLOTS, DEFAULT_MAX_RANK = 16, 64

_FREE_PARTS = 8  # by default, the slots take at most one of this many parts of the memory that the weights leave


def max_lora_rank(settings: EngineSettings) -> int:
    return settings.max_lora_rank or DEFAULT_MAX_RANK


def fitted_slots(settings: EngineSettings, slot_bytes: int, free_bytes: int) -> int:
    """The number of slots. Raises `MemoryShortage` if they would not fit beside the KV cache, which is sized later."""
    slots = settings.max_loras or min(max(free_bytes // _FREE_PARTS // slot_bytes, 1), DEFAULT_SLOTS)
    # A CPU's memory is taken only as it is used, so its KV cache is sized as if the slots took none: to half at most.
    kv_bytes = settings.kv_cache_memory_bytes or (free_bytes // 2 if settings.device == "cpu" else 0)
    held = slots + (host_adapters(settings, slots) if settings.device == "cpu" else 0)
    if kv_bytes <= free_bytes and (missing := held * slot_bytes + kv_bytes - free_bytes) > 0:
        raise MemoryShortage(
            f"{held} adapters of rank {max_lora_rank(settings)} need {format_bytes(held * slot_bytes)}, and "
            f"{format_bytes(free_bytes - kv_bytes)} is free for them. Lower --max-loras or --max-lora-rank.",
            missing,
        )
    return slots


def host_adapters(settings: EngineSettings, slots: int) -> int:
    """How many adapters to keep in host memory, apart from the slots. A CPU's slots are there already."""
    if settings.device == "cpu":
        return max((settings.max_cpu_loras or 0) - slots, 0)
    return 2 * slots if settings.max_cpu_loras is None else settings.max_cpu_loras
