"""Opens the tiers that a worker's settings ask for, or says why it cannot."""

from pathlib import Path

from ...protocol.errors import SetupError
from ..engine.engine import Engine
from ..engine.loop import AnyEngine
from ..machine import available_bytes, format_bytes
from ..runner.simulated import modelled_block_bytes
from ..settings import EngineSettings
from .disk_folder import DiskFolder
from .disk_tier import DiskTier, file_space
from .host_tier import HostTier
from .tier import TierStore


def open_tiers(settings: EngineSettings, engine: AnyEngine) -> list[TierStore]:
    """Opens a worker's tiers, the quickest first. A simulated engine's are sized as for the KV that it stands for."""
    if not (settings.kv_offloading_bytes or settings.kv_disk_path):
        return []
    if not isinstance(engine, Engine) or not engine.card.shares_blocks:
        flag = "--kv-offloading-size" if settings.kv_offloading_bytes else "--kv-disk-path"
        raise SetupError(
            f"{flag} keeps the blocks of a prefix cache, and {settings.folder} runs without one. Leave it out."
        )
    tiers: list[TierStore] = []
    if settings.kv_offloading_bytes:
        tiers.append(_open_host(settings, engine))
    if settings.kv_disk_path:
        tiers.append(_open_disk(settings, engine, Path(settings.kv_disk_path)))
    return tiers


def _open_host(settings: EngineSettings, engine: Engine) -> HostTier:
    size, block_bytes = settings.kv_offloading_bytes, modelled_block_bytes(engine)
    capacity_bytes = size // block_bytes * engine.block_bytes
    _check_size("--kv-offloading-size", size, capacity_bytes, engine)
    if settings.kind != "simulated" and size > (free := available_bytes()):
        raise SetupError(f"--kv-offloading-size is {format_bytes(size)}, and {format_bytes(free)} of memory is free.")
    return HostTier(capacity_bytes, engine.wire_sizes)


def _open_disk(settings: EngineSettings, engine: Engine, path: Path) -> DiskTier:
    size, block_bytes = settings.kv_disk_bytes, modelled_block_bytes(engine)
    if settings.kind == "simulated":  # in a folder of its own, where its small limit evicts no real block
        limit_bytes = size // block_bytes * file_space(engine.block_bytes)
        folder, key = DiskFolder(path / "simulated", limit_bytes), engine.card.kv_key
    else:
        from ..startup.identity import tier_key

        folder, key = DiskFolder(path, size), tier_key(engine.card, settings)
    try:
        tier = DiskTier(folder, key, engine.wire_sizes)
    except OSError as error:
        raise SetupError(f"--kv-disk-path {settings.kv_disk_path} cannot be used: {error}.") from error
    _check_size("--kv-disk-size", size, tier.capacity_bytes, engine)
    return tier


def _check_size(flag: str, size: int, capacity_bytes: int, engine: Engine) -> None:
    """Refuses a tier that could never give a sequence anything to resume from."""
    what, least_bytes = "a block", engine.block_bytes
    if engine.card.has_state:
        what, least_bytes = "a recurrent state", engine.wire_sizes.by_group[-1]
    if capacity_bytes < least_bytes:
        needed = format_bytes(least_bytes * modelled_block_bytes(engine) // engine.block_bytes)
        raise SetupError(f"{flag} is {format_bytes(size)}, too little to keep {what} of {needed}.")
