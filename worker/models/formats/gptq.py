"""`gptq`: weights of 4 or 8 bits, stored as [inputs, outputs] and packed along the inputs, perhaps in act-order."""

import re
from typing import Any

import msgspec
import torch
from torch import Tensor

from ....protocol.errors import SetupError
from .base import CheckpointFormat, check_patterns
from .matrix import HostWeight, StoredMatrix
from .packing import ELEMENTS, WORD, held_values, sort_by_group, unpack, word_count, words_with
from .scales import Block, held_weight

_ONES = {4: 0x11111111, 8: 0x01010101}  # a word with 1 in each place, by the number of bits


class Gptq(CheckpointFormat, frozen=True, kw_only=True):
    """4-bit or symmetric 8-bit weights, also with `gptq_v2`, `desc_act` and `dynamic`."""

    bits: int
    group_size: int = 128
    sym: bool = True
    desc_act: bool = False
    static_groups: bool = False  # if set, the inputs are stored in order even under `desc_act`
    checkpoint_format: str | None = None
    format: str = "gptq"  # the newer name of `checkpoint_format`
    is_marlin_format: bool = False
    pack_dtype: str = "int32"
    rotation: Any = None
    adapter: Any = None
    meta: dict[str, Any] | None = None
    dynamic: dict[str, dict[str, Any]] | None = None  # other values for the modules that match; `-:` excludes them

    def __post_init__(self) -> None:
        check_patterns(map(_regex, self.dynamic or ()))
        self._variants()  # so that a malformed override is found now

    @property
    def reorders_inputs(self) -> bool:
        is_static = self.static_groups or (self.meta or {}).get("static_groups")
        own = self.desc_act and self.group_size != -1 and not is_static
        return own or any(each.reorders_inputs for each in self._variants())

    def unsupported(self) -> str | None:
        if self.bits not in ELEMENTS:
            return f"{self.bits} bits"
        if self.bits == 8 and not self.sym:
            return "8 bits and zero points"
        if self._layout not in ("gptq", "gptq_v2"):
            return f"the checkpoint_format {self._layout!r}"
        if self.pack_dtype != "int32":
            return f"the pack_dtype {self.pack_dtype!r}"
        if self.rotation or self.adapter:
            return "a rotation" if self.rotation else "an adapter"
        reasons = Block.of_group(self.group_size).unsupported(), *(each.unsupported() for each in self._variants())
        return next(filter(None, reasons), None)

    def excludes(self, module: str) -> bool:
        return (self._pattern_for(module) or "").startswith("-:")

    def is_quantized(self, matrix: StoredMatrix) -> bool:
        return f"{matrix.module}.qweight" in matrix.checkpoint

    def read(self, matrix: StoredMatrix) -> HostWeight:
        module, (outputs, inputs), bits = matrix.module, matrix.shape, self.bits
        if pattern := self._pattern_for(module):
            return self._variant(pattern).read(matrix)
        block, shape = Block.of_group(self.group_size), (word_count(inputs, bits), outputs)
        words = matrix.read(f"{module}.qweight", shape, WORD, words_with(matrix.columns, bits), matrix.outputs.held)
        scales = matrix.read(f"{module}.scales", (block.grid(matrix)[1], outputs))
        values, zero_points = held_values(words.T, bits, matrix.columns), self._zero_points(matrix, len(scales))
        weight = held_weight(matrix, ELEMENTS[bits], values, scales.T, block, zero_points)
        if not self.desc_act and f"{module}.g_idx" not in matrix.checkpoint:
            return HostWeight(weight)
        groups = matrix.read(f"{module}.g_idx", (inputs,), [torch.int32, torch.int64])
        return sort_by_group(matrix, weight, groups, block.inputs or inputs)

    @property
    def _layout(self) -> str:
        return "marlin" if self.is_marlin_format else (self.checkpoint_format or self.format).lower()

    def _zero_points(self, matrix: StoredMatrix, groups: int) -> Tensor | None:
        """[outputs, groups], or None for symmetric weights, whose zero is the middle of their range."""
        name, outputs = f"{matrix.module}.qzeros", matrix.outputs.size
        words = matrix.read(name, (groups, word_count(outputs, self.bits)), WORD)
        if not self.sym:
            # The `gptq` layout stores each zero point minus 1. GPTQModel subtracts from whole words, so a 0 borrows
            # from its neighbour, and the 1s have to be added back to whole words too.
            return unpack(words + _ONES[self.bits] * (self._layout == "gptq"), self.bits)[:, :outputs].T
        stored, middle = unpack(words, self.bits)[:, :outputs], 1 << (self.bits - 1)
        if not stored.is_meta and not any((stored == zero).all() for zero in (middle, middle - 1)):  # in either format
            raise SetupError(
                f"{name} in {matrix.checkpoint.folder} has zero points, but config.json says symmetric. To use them, "
                """pass --hf-overrides '{"quantization_config": {"sym": false}}'."""
            )
        return None

    def _pattern_for(self, module: str) -> str | None:
        return next((pattern for pattern in self.dynamic or () if re.match(_regex(pattern), module)), None)

    def _variant(self, pattern: str) -> "Gptq":
        """The format of the modules that match one of the patterns in `dynamic`."""
        assert self.dynamic
        return msgspec.convert(msgspec.structs.asdict(self) | self.dynamic[pattern] | {"dynamic": None}, Gptq)

    def _variants(self) -> list["Gptq"]:
        return [self._variant(pattern) for pattern in self.dynamic or () if not pattern.startswith("-:")]


def _regex(pattern: str) -> str:
    return pattern[2:] if pattern.startswith(("+:", "-:")) else pattern
