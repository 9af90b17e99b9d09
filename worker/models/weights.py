"""Reads tensors, or slices of them, from a folder's safetensors files."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from msgspec import Struct
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...protocol.checkpoint import read_json
from ...protocol.errors import SetupError

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_ALL = slice(None)


class _Index(Struct):
    weight_map: dict[str, str]


class _Entry(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    dtype: str


class Weights:
    """A file is mapped only while it is read, so that its pages do not stay in memory beside the loaded copy."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._entries: dict[str, _Entry] = {}
        for path in weight_files(folder):
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118
                    tensor = file.get_slice(name)
                    self._entries[name] = _Entry(path, tuple(tensor.get_shape()), tensor.get_dtype())
        if not self._entries:
            raise SetupError(f"The weights in {folder} hold no tensors.")
        for name in self._entries:
            if name.endswith("weight"):  # a quantised one, whether or not the config says so
                self._dtype(name)

    @property
    def parameters(self) -> int:
        return sum(torch.Size(entry.shape).numel() for entry in self._entries.values())

    @property
    def dtype(self) -> torch.dtype:
        """That of the largest tensor."""
        return self._dtype(max(self._entries, key=lambda name: torch.Size(self._entries[name].shape).numel()))

    def read(self, name: str, shape: tuple[int, ...], rows: slice = _ALL, columns: slice = _ALL) -> Tensor:
        """Part of a tensor, whose whole has to be of this `shape`."""
        if (entry := self._entries.get(name)) is None:
            raise SetupError(f"The weights in {self._folder} lack {name}.")
        if entry.shape != shape:
            raise SetupError(f"{name} in {entry.path} has the shape {entry.shape}, but config.json implies {shape}.")
        with _open(entry.path) as file:
            part: Tensor = file.get_slice(name)[(rows, columns)[: len(shape)]]
            return part.to(self._dtype(name), copy=True)

    def _dtype(self, name: str) -> torch.dtype:
        entry = self._entries[name]
        if entry.dtype not in _DTYPES:
            raise SetupError(f"{name} in {entry.path} is stored as {entry.dtype}. Supported: {', '.join(_DTYPES)}.")
        return _DTYPES[entry.dtype]


def weight_files(folder: Path) -> list[Path]:
    """In transformers' order of preference, so that it would load the same files. The identity covers these."""
    if (single := folder / "model.safetensors").exists():
        return [single]
    if (index := folder / "model.safetensors.index.json").exists():
        return [folder / name for name in sorted(set(read_json(index, _Index).weight_map.values()))]
    raise SetupError(f"{folder} has neither {single.name} nor {index.name}. Only safetensors weights are loaded.")


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise SetupError(f"{path} cannot be read; it may be an unfinished download: {error}.") from error
