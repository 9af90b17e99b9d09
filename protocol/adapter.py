"""A LoRA adapter in the form that the fleet copies between machines: one string of bytes, whose digest is its id.

The bytes are the length of a header, the header, and each module's A and B. They hold only what decides the adapter's
arithmetic, so copies of a folder agree, whatever paths and training settings their configs name.

Workers read adapters from their node's *store*, a folder in which each packed adapter is a file named by its id.
"""

import hashlib
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal, NamedTuple, Self, TypeAlias

from msgspec import Struct, msgpack

from .errors import SetupError

AdapterId: TypeAlias = str
"""128 bits of the SHA-256 of a packed adapter."""

FactorType: TypeAlias = Literal["F32", "F16", "BF16"]
Shape: TypeAlias = tuple[int, int]
"""A module's outputs and inputs. An embedding's inputs are its vocabulary."""

_LENGTH_BYTES = 8
_ALIGNMENT = 8  # of the factors, so that they can be viewed in place
_LAYER = re.compile(r"layers\.(\d+)\.(.+)")


class LoraModule(Struct, frozen=True, array_like=True):
    """What an adapter does to one module, whose output gains `scale * B @ A @ x`."""

    name: str  # within the language model: `layers.0.mlp.up_proj`, `embed_tokens` or `lm_head`
    shape: Shape
    rank: int
    scale: float
    dtype: FactorType
    base_digest: str | None = None  # the `values_digest` of the module's own weight, if peft saved a copy of that

    @property
    def factor_bytes(self) -> tuple[int, int]:
        """The sizes of A, which is [rank, inputs], and of B, which is [outputs, rank]."""
        row_bytes = self.rank * (4 if self.dtype == "F32" else 2)
        return row_bytes * self.shape[1], row_bytes * self.shape[0]


class Factors(NamedTuple):
    module: LoraModule
    a: memoryview
    b: memoryview


class _Header(Struct, frozen=True):
    version: Literal[1]
    modules: list[LoraModule]


class Adapter(Struct, frozen=True):
    """A packed adapter. `peft.read_adapter` makes one from a folder."""

    id: AdapterId
    modules: list[LoraModule]
    packed: bytes

    @classmethod
    def pack(cls, factors: Iterable[Factors]) -> Self:
        ordered = sorted(factors, key=lambda each: (each.module.dtype != "F32", each.module.name))  # keeps alignment
        header = msgpack.encode(_Header(1, [each.module for each in ordered]))
        start = [len(header).to_bytes(_LENGTH_BYTES, "little"), header, bytes(-len(header) % _ALIGNMENT)]
        packed = b"".join([*start, *(factor for each in ordered for factor in (each.a, each.b))])
        return cls(adapter_id(packed), [each.module for each in ordered], packed)

    @classmethod
    def from_store(cls, store: Path, wanted: AdapterId) -> Self:
        """Raises `SetupError` if the file is missing or damaged. The message names no path, so a client may see it."""
        try:
            packed = (store / wanted).read_bytes() if wanted.isalnum() else b""
        except OSError as error:
            raise SetupError(f"The worker cannot read its copy of the adapter: {error.strerror}.") from error
        if adapter_id(packed) != wanted:
            raise SetupError("The worker's copy of the adapter is damaged.")
        length = int.from_bytes(packed[:_LENGTH_BYTES], "little")
        header = msgpack.decode(packed[_LENGTH_BYTES : _LENGTH_BYTES + length], type=_Header)
        return cls(wanted, header.modules, packed)

    def factors(self) -> list[Factors]:
        """Each module, with views of its A and B."""
        view, found = memoryview(self.packed), []
        start = len(view) - sum(sum(module.factor_bytes) for module in self.modules)
        for module in self.modules:
            a_bytes, b_bytes = module.factor_bytes
            found.append(Factors(module, view[start : start + a_bytes], view[start + a_bytes :][:b_bytes]))
            start += a_bytes + b_bytes
        return found


def stored_modules(path: Path) -> list[LoraModule]:
    """The modules of the packed adapter in a file, of which it reads only the header. Raises `SetupError`."""
    try:
        with path.open("rb") as file:
            length = min(int.from_bytes(file.read(_LENGTH_BYTES), "little"), path.stat().st_size)
            return msgpack.decode(file.read(length), type=_Header).modules
    except (OSError, ValueError) as error:
        raise SetupError(f"Cannot read the copy of an adapter in {path}: {error}.") from error


def adapter_id(packed: bytes) -> AdapterId:
    return hashlib.sha256(packed).hexdigest()[:32]


class LoraTarget(Struct, frozen=True, array_like=True):
    """Modules of one name and shape that an adapter may change."""

    name: str  # without the prefix `layers.N.`
    shape: Shape
    layers: tuple[int, ...]  # empty for a module outside the layers


class LoraSupport(Struct, frozen=True):
    """Which adapters a worker can run."""

    slots: int  # how many different adapters a batch may hold
    max_rank: int
    targets: tuple[LoraTarget, ...] | None = None  # None for a simulated engine, which suits any modules

    @classmethod
    def of(cls, slots: int, max_rank: int, shapes: Mapping[str, Shape]) -> Self:
        """`shapes` has every module that can be adapted, by its `LoraModule.name`."""
        layers: dict[tuple[str, Shape], list[int]] = {}
        for name, shape in shapes.items():
            found = _LAYER.fullmatch(name)
            layers.setdefault((found[2] if found else name, shape), []).extend([int(found[1])] if found else [])
        return cls(slots, max_rank, tuple(LoraTarget(*key, tuple(each)) for key, each in layers.items()))

    def problem_with(self, modules: Iterable[LoraModule]) -> str | None:
        """Why an adapter of these modules cannot be run, or None if it can."""
        shapes = {
            name: target.shape
            for target in self.targets or ()
            for name in [f"layers.{layer}.{target.name}" for layer in target.layers] or [target.name]
        }
        for module in modules:
            if module.rank > self.max_rank:
                return (
                    f"The adapter has rank {module.rank} at {module.name}, and the limit is {self.max_rank}. "
                    "Raise --max-lora-rank."
                )
            if self.targets is None:
                continue
            if module.name not in shapes:
                known = ", ".join(sorted({target.name for target in self.targets}))
                return f"The adapter changes {module.name}, which cannot be adapted in this model. These can: {known}."
            if module.shape != shapes[module.name]:
                return (
                    f"The adapter's {module.name} is {module.shape}, and the model's is {shapes[module.name]}. "
                    "It was trained for another model."
                )
        return None
