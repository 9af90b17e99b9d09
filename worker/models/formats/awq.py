"""`awq`: 4-bit weights with zero points, stored as [inputs, outputs] and packed along the outputs."""

import torch
from torch import Tensor

from .base import CheckpointFormat, is_listed
from .matrix import HostWeight, StoredMatrix
from .packing import WORD, unpack, word_count, words_with
from .scales import Block, held_weight

_NIBBLE_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]  # within a word
_LOW_HALVES = 0x0F0F0F0F  # of a word's bytes
_PIECE_WORDS = 1 << 16  # rearranged at a time, so that the copies stay in the cache


class Awq(CheckpointFormat, frozen=True, kw_only=True):
    """4-bit weights in the version `gemm`, with a scale and a zero point for each group or output."""

    bits: int = 4
    group_size: int = 128
    zero_point: bool = True
    version: str | None = None
    format: str = "gemm"  # the newer name of `version`
    backend: str | None = None
    modules_to_not_convert: list[str] | None = None

    def unsupported(self) -> str | None:
        if self.bits != 4:
            return f"{self.bits} bits"
        if (version := self.version or self.format).lower() != "gemm":
            return f"the version {version!r}"
        if self.backend == "llm-awq":  # which packs its weights otherwise
            return f"the backend {self.backend!r}"
        return Block.of_group(self.group_size).unsupported() if self.zero_point else "no zero points"

    def excludes(self, module: str) -> bool:
        return is_listed(module, self.modules_to_not_convert)

    def is_quantized(self, matrix: StoredMatrix) -> bool:
        return f"{matrix.module}.qweight" in matrix.checkpoint

    def read(self, matrix: StoredMatrix) -> HostWeight:
        module, (outputs, inputs), rows = matrix.module, matrix.shape, matrix.rows
        block = Block.of_group(self.group_size)
        groups, words = block.grid(matrix)[1], word_count(outputs, 4)
        packed = matrix.read(f"{module}.qweight", (inputs, words), WORD, matrix.inputs.held, words_with(rows, 4))
        values = _by_output(packed)[rows.start % 8 :][: len(rows)]
        zero_points = unpack(matrix.read(f"{module}.qzeros", (groups, words), WORD), 4)
        zero_points = zero_points.view(groups, words, 8)[:, :, _NIBBLE_OF_OUTPUT].flatten(1)
        scales = matrix.read(f"{module}.scales", (groups, outputs))
        return HostWeight(held_weight(matrix, "int4", values, scales.T, block, zero_points.T))


def _by_output(packed: Tensor) -> Tensor:
    """int32 [inputs, outputs / 8] -> uint8 [outputs, inputs / 2], with no copy that has a byte for each weight."""
    pairs, words = len(packed) // 2, packed.shape[1]
    values = packed.new_empty((words, 8, pairs), dtype=torch.uint8)
    # Whole words are transposed, since torch takes as long over a byte as over a word.
    by_word = packed[: 2 * pairs].reshape(pairs, 2 * words).T.contiguous().view(2, words, pairs)
    step = max(_PIECE_WORDS // max(pairs, 1), 1)
    for first in () if packed.is_meta else range(0, words, step):
        (even, odd), target = by_word[:, first : first + step], values[first : first + step]
        halves = even & _LOW_HALVES | (odd & _LOW_HALVES) << 4, even >> 4 & _LOW_HALVES | odd & ~_LOW_HALVES
        for output, nibble in enumerate(_NIBBLE_OF_OUTPUT):
            target[:, output] = halves[nibble % 2] >> nibble // 2 * 8  # of which the lowest byte is kept
    return values.flatten(0, 1)
