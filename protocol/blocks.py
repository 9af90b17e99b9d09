"""Names for blocks of KV. A block's hash covers every token up to its end, so equal hashes mean equal prefixes."""

import functools
import hashlib
import struct
from collections.abc import Sequence
from typing import TypeAlias

BlockHash: TypeAlias = bytes

HASH_BYTES = 16

BLOCK_SIZE = 16
"""Tokens in a block of KV."""


@functools.lru_cache(maxsize=1024)
def root_hash(kv_key: str, cache_salt: str) -> BlockHash:
    """The parent of a sequence's first block, from a card's `kv_key`. Sequences with different roots share nothing."""
    return _digest(_digest(kv_key.encode()) + _digest(cache_salt.encode()))


def hash_blocks(parent: BlockHash, tokens: Sequence[int], block_size: int) -> list[BlockHash]:
    """The hashes of the whole blocks in `tokens`, which follow the block `parent`."""
    hashes, packed, width = [], struct.pack(f"<{len(tokens)}I", *tokens), 4 * block_size
    for end in range(width, len(packed) + 1, width):
        parent = _digest(parent + packed[end - width : end])
        hashes.append(parent)
    return hashes


def _digest(data: bytes) -> BlockHash:
    # With a weak hash, one user could craft a prompt that plants KV in another's prefix.
    return hashlib.blake2b(data, digest_size=HASH_BYTES).digest()
