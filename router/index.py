"""The cache index: who holds which blocks. Hashes are chained, so a flat map finds prefixes and no tree is needed."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from ..protocol.blocks import BlockHash
from .table import Column, Row


class BlockIndex:
    """Each block has a mask, with a bit for the row of each worker that holds it.

    So matching costs one lookup and one AND for each block of the prompt, however many workers share it, and
    forgetting a worker visits only that worker's blocks.
    """

    def __init__(self) -> None:
        self._masks: dict[BlockHash, int] = {}  # never 0
        self._bits: dict[Row, int] = {}  # 1 << row, made once and shared by all the blocks that have no other holder
        # Not sets, which are larger, and which the garbage collector would walk through while requests wait.
        self._held: defaultdict[Row, dict[BlockHash, None]] = defaultdict(dict)

    def __len__(self) -> int:
        """How many distinct blocks are held."""
        return len(self._masks)

    def add(self, row: Row, blocks: Sequence[BlockHash]) -> None:
        self._held[row] |= dict.fromkeys(blocks)
        masks, bit = self._masks, self._bits.setdefault(row, 1 << row)
        for block in blocks:
            mask = masks.get(block)
            masks[block] = mask | bit if mask else bit

    def remove(self, row: Row, blocks: Iterable[BlockHash]) -> None:
        held, bit = self._held[row], 1 << row
        for block in blocks:
            if block in held:
                del held[block]
                if mask := self._masks.pop(block) ^ bit:
                    self._masks[block] = mask

    def forget(self, row: Row) -> None:
        self.remove(row, list(self._held[row]))
        del self._held[row]

    def match(self, blocks: Sequence[BlockHash], rows: int) -> Column:
        """For each of the table's `rows`, how many of the leading `blocks` its worker has without a gap."""
        ending: dict[int, int] = {}  # for a length, the mask of the workers that have just that many
        unbroken = (1 << rows) - 1
        for length, block in enumerate(blocks):
            if (remaining := unbroken & self._masks.get(block, 0)) != unbroken:
                ending[length], unbroken = unbroken ^ remaining, remaining
                if not unbroken:
                    break
        ending[len(blocks)] = unbroken
        return _spread(ending, rows)


def _spread(masks: dict[int, int], rows: int) -> Column:
    """A column in which each row has the key of the one mask that has its bit."""
    width = rows // 8 + 1
    packed = np.frombuffer(b"".join([mask.to_bytes(width, "little") for mask in masks.values()]), np.uint8)
    mask_of, row_of = np.divmod(np.flatnonzero(np.unpackbits(packed, bitorder="little").view(bool)), 8 * width)
    column = np.empty(rows)
    column[row_of] = np.fromiter(masks, float)[mask_of]
    return column
