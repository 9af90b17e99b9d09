"""Finds where a prompt branches off from earlier ones, as after a shared system prompt.

The next prompt is likely to branch there too, so a recurrent model keeps a snapshot of its state at that point.
"""

from collections import OrderedDict
from collections.abc import Sequence

from ...protocol.blocks import SNAPSHOT_BLOCKS, BlockHash

MAX_REMEMBERED = 1 << 16
"""How many places in recent prompts are remembered, which is about four million tokens of them."""


class BranchPoints:
    """Remembers the hashes of recent prompts wherever a snapshot could be taken. Lengths count blocks.

    The pool's cached blocks would not do, since requests that arrive together branch before any of them is computed.
    """

    def __init__(self) -> None:
        self._is_wanted: OrderedDict[BlockHash, bool] = OrderedDict()  # least recently seen first

    def add(self, hashes: Sequence[BlockHash], hit: int) -> int:
        """Notes a prompt, and returns the longest prefix beyond its cache `hit` that an earlier one shares, or 0.

        A snapshot is from then on `wanted` at the end of that prefix.
        """
        seen, branch = self._is_wanted, 0
        for length in reversed(_snapshot_lengths(hashes)):  # so that a prompt is forgotten from its end
            if (block_hash := hashes[length - 1]) not in seen:
                seen[block_hash] = False
            elif not branch and length > hit:
                seen[block_hash], branch = True, length
            seen.move_to_end(block_hash)
        while len(seen) > MAX_REMEMBERED:
            seen.popitem(last=False)
        return branch

    def wanted(self, hashes: Sequence[BlockHash]) -> list[int]:
        """The lengths in a prompt at which a snapshot is wanted."""
        return [length for length in _snapshot_lengths(hashes) if self._is_wanted.get(hashes[length - 1])]

    def note_snapshot(self, block_hash: BlockHash) -> None:
        """Notes that the snapshot after this block has been taken."""
        if block_hash in self._is_wanted:
            self._is_wanted[block_hash] = False


def _snapshot_lengths(hashes: Sequence[BlockHash]) -> range:
    return range(SNAPSHOT_BLOCKS, len(hashes) + 1, SNAPSHOT_BLOCKS)
