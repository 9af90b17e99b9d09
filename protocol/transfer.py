"""The messages between workers. Hashes start from a card's `kv_key`, so a peer with another model has no match."""

from msgspec import Struct

from .blocks import BlockHash


class Fetch(Struct, frozen=True, tag=True):
    """Asks a peer for the KV of some consecutive blocks."""

    number: int  # repeated in the reply
    hashes: list[BlockHash]  # of consecutive blocks


class Blocks(Struct, frozen=True, tag=True):
    """The reply to a `Fetch`: the KV of as many of the leading blocks as the peer has, which may be none."""

    number: int
    contents: memoryview


class Offer(Struct, frozen=True, tag=True):
    """Tells a decode worker that the start of a prompt is written, while the rest is computed. There is no reply."""

    address: str  # where to fetch it
    hashes: list[BlockHash]  # from the prompt's first block, so that a later offer makes up for a lost one
