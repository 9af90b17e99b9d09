"""Blocks, the unit in which KV is cached, routed and transferred. `prompt.block_hashes` names them."""

from typing import TypeAlias

BlockHash: TypeAlias = bytes

HASH_BYTES = 16

BLOCK_SIZE = 16
"""Tokens in a block of KV."""
