"""Integers of 4 or 8 bits that are packed into int32 words, lowest bits first, and their act-order."""

import torch
from torch import Tensor

from ....protocol.errors import SetupError
from ...ops.quantization import Element, QuantizedWeight, nibbles
from .matrix import HostWeight, StoredMatrix

WORD = (torch.int32,)
"""The type of a packed tensor."""

ELEMENTS: dict[int, Element] = {4: "int4", 8: "int8"}
"""By the number of bits."""

_PIECE_ROWS = 256  # reordered at a time, so that the unpacked copies stay small


def word_count(numbers: int, bits: int) -> int:
    return -(-numbers * bits // 32)


def words_with(held: range, bits: int) -> slice:
    """The words that hold these numbers."""
    return slice(held.start * bits // 32, word_count(held.stop, bits))


def as_bytes(words: Tensor) -> Tensor:
    """int32 [rows, words] -> uint8 [rows, 4 * words]"""
    return words.contiguous().flatten().view(torch.uint8).view(len(words), 4 * words.shape[1])


def unpack(words: Tensor, bits: int) -> Tensor:
    """int32 [rows, words] -> uint8 [rows, numbers]"""
    return nibbles(as_bytes(words)) if bits == 4 else as_bytes(words)


def held_values(words: Tensor, bits: int, columns: range) -> Tensor:
    """Cuts `QuantizedWeight.values` for these columns out of the words that `words_with` selected.

    Checkpoints store 8-bit numbers plus 128, which is taken off here. 4-bit numbers stay as they are stored.
    """
    first = columns.start * bits % 32 // 8
    values = as_bytes(words)[:, first : first + len(columns) * bits // 8]
    return values if bits == 4 else (values ^ 128).view(torch.int8)


def sort_by_group(matrix: StoredMatrix, weight: QuantizedWeight, groups: Tensor, group_size: int) -> HostWeight:
    """Undoes act-order: sorts the columns in place by their group. groups: [inputs], the checkpoint's `g_idx`."""
    in_order = torch.arange(len(groups)) // group_size
    if torch.equal(groups.long(), in_order):
        return HostWeight(weight)
    sorted_groups, order = groups.long().sort(stable=True)
    if not torch.equal(sorted_groups, in_order):
        raise SetupError(
            f"The g_idx of {matrix.module} does not put its inputs in groups of {group_size}, as config.json implies."
        )
    if not matrix.has_all_inputs:
        raise SetupError(
            f"{matrix.module} is quantised in act-order, but config.json does not say so. Set its desc_act or actorder."
        )
    for piece in () if weight.values.is_meta else torch.split(weight.values.view(torch.uint8), _PIECE_ROWS):
        if weight.element == "int4":
            codes = nibbles(piece)
            piece.copy_(codes[:, order[0::2]] | codes[:, order[1::2]] << 4)
        else:
            piece.copy_(piece[:, order])
    return HostWeight(weight, order)
