"""Works out which model a worker has loaded, from every byte of the files that it was loaded from."""

import hashlib
import os
import platform
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import torch
from llvmlite.binding import get_host_cpu_name
from msgspec import Struct

from ...protocol.checkpoint import config_path, read_json
from ...protocol.errors import SetupError
from ...protocol.identity import changed_while_loading, digest_of, text_files, tokenizer_digest
from ...protocol.model import ModelCard
from ..machine import usable_cores
from ..models.tensor_parallel import TPGroup
from ..models.weight_paths import weight_files
from ..ops import Ops
from ..ops.dtypes import type_name
from ..settings import EngineSettings
from .digests import Stamp, file_digest

_LIBRARIES = "torch", "numba", "pillow"  # torch's version decides Triton's, and Pillow resizes images


class _Module(Struct):
    """An entry of sentence-transformers' `modules.json`."""

    path: str


class ModelFiles:
    """Notes the versions of a model's files. Make it before any file is read, and ask for `identity` after the last.

    `identity` then fails if a file has changed meanwhile. Each rank does this, and all load at once, so no two ranks
    can have read different versions of a file.
    """

    def __init__(self, folder: Path, hf_overrides: Mapping[str, object] | None = None) -> None:
        self._folder = folder
        self._overrides = {"hf_overrides": hf_overrides} if hf_overrides else {}
        self._stamps = self._take_stamps()
        for stamp in filter(None, self._stamps.values()):
            stamp.wait_for_next_tick()
        self.tokenizer = tokenizer_digest(folder)

    def identity(self, *weight_dtypes: torch.dtype) -> str:
        """A digest of the weights, the types in which they are held, the config, its overrides and the tokenizer.

        The config has the format of a quantised checkpoint.
        """
        paths = _weights_and_configs(self._folder)
        try:
            with ThreadPoolExecutor(usable_cores()) as threads:
                digests = dict(zip(map(self._name, paths), threads.map(file_digest, paths), strict=True))
        except OSError as error:
            raise SetupError(f"Cannot read {error.filename or self._folder}: {error.strerror}.") from error
        stamps = self._take_stamps()
        for path in stamps | self._stamps:
            if stamps.get(path) != self._stamps.get(path):
                raise changed_while_loading(path)
        parts = {"files": digests, "tokenizer": self.tokenizer, "format": " ".join(map(type_name, weight_dtypes))}
        return digest_of({**parts, **self._overrides})

    def _take_stamps(self) -> dict[Path, Stamp | None]:
        paths = _weights_and_configs(self._folder) + text_files(self._folder)
        return {path: _stamp(path) for path in paths}

    def _name(self, path: Path) -> str:
        return os.path.relpath(path, self._folder)


def numerics_key(ops: Ops, tp: TPGroup) -> str:
    """What two workers of one identity must also share to exchange KV.

    Their parallel sizes may differ, unless the KV is to have the very bits that the receiver would have computed.
    """
    return f"{ops.numerics} {tp.tp_size} ranks" if tp.reproducible and tp.tp_size > 1 else ops.numerics


def tier_key(card: ModelCard, settings: EngineSettings) -> str:
    """All that decides the bits of a worker's KV. A disk keeps blocks under it, since they outlive the worker."""
    worker = Path(__file__).parent.parent
    sources = [path for package in ("ops", "models") for path in sorted((worker / package).rglob("*.py"))]
    on_gpu = settings.device == "cuda"
    return digest_of(
        {
            "kv_key": card.kv_key,
            "device": torch.cuda.get_device_name() if on_gpu else f"{platform.machine()} {get_host_cpu_name()}",
            "ranks": settings.tensor_parallel,
            "arithmetic": [settings.dtype, settings.kernels, *card.fallbacks],
            "code": hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest(),
            "libraries": list(map(version, _LIBRARIES)),
        }
    )


def _stamp(path: Path) -> Stamp | None:
    """A file's stamp, or None if it is missing. Whatever reads the file reports that."""
    try:
        return Stamp.of(path.stat())
    except OSError:
        return None


def _weights_and_configs(folder: Path) -> list[Path]:
    """The config and the weights, with those of an embedder's pooling and dense modules."""
    paths = [config_path(folder), *weight_files(folder)]
    if (modules := folder / "modules.json").exists():
        paths.append(modules)
        for module in read_json(modules, list[_Module]):
            if module.path:
                paths += [*(folder / module.path).glob("*.json"), *(folder / module.path).glob("*.safetensors")]
    return paths
