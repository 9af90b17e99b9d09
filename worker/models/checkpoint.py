"""Reads tensors, or slices of them, from a folder's safetensors files, and reports those that nothing reads."""

import contextlib
import copy
import functools
import itertools
import logging
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...protocol.errors import SetupError
from .tensor_reader import OutlineReader, Part, TensorReader
from .weight_file import DOWNLOAD_AGAIN, FLOATS, StoredTensor, WeightFile, unreadable
from .weight_paths import weight_files

log = logging.getLogger(__name__)

_ALL = slice(None)
_BASE_PREFIX = "model."  # transformers accepts a tensor's name that lacks this prefix, or has it once more
_STALE_BUFFER = "rotary_emb.inv_freq"  # older versions of transformers saved it, and newer ones compute it
_WEIGHT_ENDINGS = ("weight", "weight_packed", "_proj", "_blocks")  # of a matrix's name, in any format
_LAYER_NUMBER = re.compile(r"(?<=\.)[0-9]+(?=\.)")
_NAMES_SHOWN = 8


class Selection(NamedTuple):
    """Some rows and columns of the tensor that has this name, and should have this shape and such a type."""

    name: str
    shape: tuple[int, ...]
    rows: slice = _ALL
    columns: slice = _ALL
    dtypes: Collection[torch.dtype] = FLOATS


class Checkpoint:
    """The tensors in a model's folder. It gives out only copies, so no later change to a file reaches a model."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._paths = weight_files(folder)
        self._stored = [entry for path in self._paths for entry in WeightFile(path).tensors()]
        self._entries = {entry.name: entry for entry in self._stored}  # as in transformers, the last shard wins
        self._read: set[StoredTensor] = set()
        self._left_modules: set[str] = set()
        self._reader = TensorReader()
        if not self._entries:
            raise SetupError(f"The weights in {folder} hold no tensors.")

    def __contains__(self, name: str) -> bool:
        return self._find(name) is not None

    @property
    def tensors(self) -> list[StoredTensor]:
        return list(self._entries.values())

    @property
    def parameters(self) -> int:
        return sum(torch.Size(entry.shape).numel() for entry in self._entries.values())

    @property
    def dtype(self) -> torch.dtype:
        """The type of the largest tensor that is not quantised, nor a scale. It is the one that the model ran in."""
        floats = [entry for entry in self._entries.values() if entry.is_float and not entry.is_scale]
        return max(floats, key=lambda entry: torch.Size(entry.shape).numel()).dtype if floats else torch.float32

    def exact_dtype(self, endings: tuple[str, ...]) -> torch.dtype:
        """The narrowest type that holds, with no rounding, each unquantised matrix with one of these endings."""
        matrices = (each for each in self._entries.values() if each.name.endswith(endings) and len(each.shape) > 1)
        return functools.reduce(torch.promote_types, {each.dtype for each in matrices if each.is_float} or {self.dtype})

    def stored(self, name: str) -> StoredTensor:
        """Raises `SetupError` if there is no such tensor."""
        if (entry := self._find(name)) is None:
            raise SetupError(f"The weights in {self.folder} lack {name}. {DOWNLOAD_AGAIN}")
        return entry

    def check_quantization(self, quant_method: str | None) -> None:
        """Raises `SetupError` if the config and the tensors disagree on whether the weights are quantised."""
        packed = next(
            (each for each in self.tensors if each.name.endswith(_WEIGHT_ENDINGS) and not each.is_float), None
        )
        if packed and not quant_method:
            raise SetupError(
                f"{packed.name} in {packed.path} is stored as {packed.type_name}, and config.json has no "
                "quantization_config. Weights that are not quantised have to be BF16, F16 or F32. For an early GPTQ "
                'checkpoint, copy quantize_config.json into that key, and add "quant_method": "gptq".'
            )
        if quant_method and not packed:
            raise SetupError(
                f"No weight in {self.folder} is quantised, but config.json says {quant_method}. If they have been "
                """dequantised, pass --hf-overrides '{"quantization_config": null}'."""
            )

    def read(
        self,
        name: str,
        shape: tuple[int, ...],
        rows: slice = _ALL,
        columns: slice = _ALL,
        dtypes: Collection[torch.dtype] = FLOATS,
    ) -> Tensor:
        """Copies some rows and columns of a tensor. Raises `SetupError` unless it has this `shape` and such a type."""
        return self.read_stacked([Selection(name, shape, rows, columns, dtypes)])

    def read_stacked(self, selections: Sequence[Selection]) -> Tensor:
        """Like `read`, for several tensors that are copied one under another.

        A model's layers are alike and are read in order, so this also starts on the same parts of the next layer.
        """
        stack = tuple(map(self._select, selections))
        if len({part.tensor.dtype for part in stack}) > 1:
            return torch.cat([self._reader.read((part,)) for part in stack])
        upcoming = tuple(filter(None, map(self._in_next_layer, stack)))
        return self._reader.read(stack, upcoming if len(upcoming) == len(stack) else None)

    def outline(self) -> "Checkpoint":
        """The same checkpoint, but its tensors of two or more dimensions come on the `meta` device, with no values."""
        outline = copy.copy(self)
        outline._entries, outline._read, outline._reader = dict(self._entries), set(), OutlineReader()
        return outline

    def skip(self, prefixes: tuple[str, ...]) -> None:
        """Forgets the tensors whose names start with one of these, with or without the base model's prefix."""
        starts = tuple(spelling for prefix in prefixes for spelling in _spellings(prefix))
        self.skip_where(lambda name: name.startswith(starts))

    def skip_where(self, is_skipped: Callable[[str], bool]) -> list[str]:
        """Forgets the tensors whose names pass this test, and returns their names."""
        skipped = list(filter(is_skipped, self._entries))
        self._stored = [entry for entry in self._stored if not is_skipped(entry.name)]
        self._entries = {name: entry for name, entry in self._entries.items() if not is_skipped(name)}
        return skipped

    def leave_unread(self, modules: Iterable[str]) -> None:
        """Keeps the tensors of these modules, and of those within them, out of `report_unread`."""
        self._left_modules.update(spelling for module in modules for spelling in _spellings(module))

    def rename(self, name: str, new_name: str) -> None:
        """Makes a tensor readable under another name, in place of its own."""
        if entry := self._find(name):
            self._entries[new_name] = self._entries.pop(entry.name)

    @contextlib.contextmanager
    def state_dict(self) -> Iterator[dict[str, Any]]:
        """Every tensor by name, for transformers to load. Each is read only when it is asked for, and never mapped."""
        with contextlib.ExitStack() as stack:
            files = {path: stack.enter_context(_open(path)) for path in self._paths}
            self._read.update(self._entries.values())
            yield {name: files[entry.path].get_slice(entry.name) for name, entry in self._entries.items()}

    def report_unread(self, unused: Collection[str] = ()) -> None:
        """Warns of the tensors and files that nothing has read. Call it once the model is built.

        `unused` names the tensors of the `state_dict` that transformers' module had no place for.
        """
        unread = [each for each in self._stored if each not in self._read and not self._is_unneeded(each)]
        if names := sorted([*unused, *(f"{each.name} ({each.path.name})" for each in unread)]):
            log.warning(
                "Nothing reads these tensors in %s: %s. If the model needs them, its config.json does not describe it.",
                self.folder,
                _listed(names),
            )
        if others := sorted(path.name for path in self.folder.glob("*.safetensors") if path not in self._paths):
            loaded = _listed([path.name for path in self._paths])
            log.warning("Nothing reads %s in %s. The weights come from %s.", _listed(others), self.folder, loaded)

    def _is_unneeded(self, entry: StoredTensor) -> bool:
        modules = itertools.accumulate(entry.name.split("."), "{}.{}".format)
        if entry.name.endswith(_STALE_BUFFER) or not self._left_modules.isdisjoint(modules):
            return True
        is_bias = entry.name.endswith(".bias") and entry.is_float and len(entry.shape) == 1
        return is_bias and not self._reader.read((Part.of(entry, _ALL, _ALL),)).any()  # AutoGPTQ saves zeros for none

    def _select(self, selection: Selection) -> Part:
        """Finds a selection's tensor, and notes it as read."""
        name, shape, rows, columns, dtypes = selection
        (entry := self.stored(name)).check_type(dtypes)
        if entry.shape != shape:
            raise SetupError(
                f"{entry.name} in {entry.path} has the shape {entry.shape}, but config.json implies {shape}. "
                f"{DOWNLOAD_AGAIN}"
            )
        self._read.add(entry)
        return Part.of(entry, rows, columns)

    def _in_next_layer(self, part: Part) -> Part | None:
        """The same part of the next layer's tensor, if that has the same shape and type and has not been read."""
        entry = part.tensor
        other = self._entries.get(_LAYER_NUMBER.sub(lambda number: str(int(number[0]) + 1), entry.name, count=1))
        if other is None or other in self._read or (other.shape, other.type_name) != (entry.shape, entry.type_name):
            return None
        return part._replace(tensor=other)

    def _find(self, name: str) -> StoredTensor | None:
        """The tensor of this name, with or without the base model's prefix, or None."""
        if len(found := sorted(_spellings(name) & self._entries.keys())) > 1:
            raise SetupError(f"The weights in {self.folder} have {' and '.join(found)}, for one tensor. Keep one.")
        return self._entries[found[0]] if found else None


def _spellings(name: str) -> set[str]:
    return {name, name.removeprefix(_BASE_PREFIX), _BASE_PREFIX + name}


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt", backend="pread")
    except (OSError, SafetensorError) as error:
        raise unreadable(path, error) from error
