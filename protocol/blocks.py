"""Blocks, the unit in which KV is cached, routed and transferred. `prompt.block_hashes` names them."""

from typing import TypeAlias

BlockHash: TypeAlias = bytes

HASH_BYTES = 16

BLOCK_SIZE = 16
"""Tokens in a block of KV."""

SNAPSHOT_BLOCKS = 4
"""A recurrent state is kept only after a multiple of this many blocks."""

SLACK_BLOCKS = 2
"""A sequence's cached KV can also resume a prefix this many blocks shorter, as templates may rewrite a turn's end."""

BlockKey: TypeAlias = bytes
"""Names a block of one cache group: the group's `key_prefix`, and then the hash of the block's tokens.

The snapshots of a recurrent state are the last group. Each has the hash of the last block before it.
"""

Windows: TypeAlias = tuple[int | None, ...]
"""For each cache group that has block tables, how many positions a token attends to, or None if it attends to all."""

ONE_FULL_GROUP: Windows = (None,)


def key_prefix(group: int) -> bytes:
    """The bytes before the hash in a group's `BlockKey`s. Group 0 has none, so its keys are plain hashes."""
    return bytes([group]) if group else b""


def group_of(key: BlockKey) -> int:
    return key[0] if len(key) > HASH_BYTES else 0


def first_needed(window: int | None, num_blocks: int, block_size: int) -> int:
    """The index of the first block that tokens after a prefix of `num_blocks` blocks still attend to."""
    return 0 if window is None else max(num_blocks * block_size + 1 - window, 0) // block_size


def last_snapshot(num_blocks: int) -> int:
    """The length, in blocks, of the prefix at which a sequence of `num_blocks` keeps a snapshot of its state."""
    length = max(num_blocks - SLACK_BLOCKS, 0)
    return length - length % SNAPSHOT_BLOCKS
