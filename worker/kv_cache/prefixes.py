"""Which blocks a sequence needs to resume after a prefix, and the longest prefix for which those are at hand."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from ...protocol.blocks import (
    SLACK_BLOCKS,
    SNAPSHOT_BLOCKS,
    BlockHash,
    BlockKey,
    Windows,
    first_needed,
    key_prefix,
    last_snapshot,
)

Holds: TypeAlias = Callable[[BlockKey], bool]


class PrefixRules:
    """Says what a prefix needs in each of a model's cache groups. A prefix is its hashes, and lengths count blocks."""

    def __init__(self, windows: Windows, block_size: int, has_state: bool = False) -> None:
        self.windows, self.has_state = windows, has_state
        self.full_groups = [group for group, window in enumerate(windows) if window is None]
        self.window_groups = [group for group, window in enumerate(windows) if window is not None]
        self._block_size = block_size
        self._state_prefix = key_prefix(len(windows))

    def first_needed(self, group: int, length: int) -> int:
        """The place of the first block that a group needs to resume after `length` blocks."""
        return first_needed(self.windows[group], length, self._block_size)

    def first_kept(self, group: int, length: int) -> int:
        """The place of the first block to keep in a group, if a prefix of about this length is likely to come again."""
        return self.first_needed(group, length - SLACK_BLOCKS)

    def snapshot_before(self, num_tokens: int) -> int:
        """The length at which the state of a sequence of this many tokens is kept."""
        return last_snapshot(num_tokens // self._block_size)

    def snapshot_key(self, hashes: Sequence[BlockHash], length: int | None = None) -> BlockKey:
        """The key of the state after `length` of these blocks, or after all."""
        return self._state_prefix + hashes[-1 if length is None else length - 1]

    def all_keys(self, hashes: Sequence[BlockHash]) -> list[BlockKey]:
        """Every key that this prefix or a shorter one could need."""
        keys = [key for group in range(len(self.windows)) for key in keys_of(group, hashes)]
        if self.has_state:
            keys += keys_of(len(self.windows), hashes[SNAPSHOT_BLOCKS - 1 :: SNAPSHOT_BLOCKS])
        return keys

    def full_match(self, hashes: Sequence[BlockHash], holds: Holds) -> int:
        """How many of the leading blocks are held in every group that has no window."""
        length = len(hashes)
        for start in map(key_prefix, self.full_groups):
            length = next((place for place in range(length) if not holds(start + hashes[place])), length)
        return length

    def longest_hit(self, hashes: Sequence[BlockHash], holds: Holds) -> int:
        """The length of the longest prefix at which every group can resume."""
        length, before = self.full_match(hashes, holds), None
        while length != before:
            before = length
            for group in self.window_groups:
                length = self._window_hit(group, hashes, length, holds)
            if self.has_state:
                lengths = range(length - length % SNAPSHOT_BLOCKS, 0, -SNAPSHOT_BLOCKS)
                length = next((each for each in lengths if holds(self.snapshot_key(hashes, each))), 0)
        return length

    def _window_hit(self, group: int, hashes: Sequence[BlockHash], length: int, holds: Holds) -> int:
        start, first = key_prefix(group), self.first_needed(group, length)
        for place in reversed(range(length)):
            if place < first:
                break
            if not holds(start + hashes[place]):  # which every longer prefix needs
                length, first = place, self.first_needed(group, place)
        return length


def keys_of(group: int, hashes: Sequence[BlockHash]) -> list[BlockKey]:
    start = key_prefix(group)
    return [start + each for each in hashes] if start else list(hashes)
