"""The messages between workers. Hashes start from a card's `kv_key`, so a peer with another model has no match."""

from msgspec import Struct

from .blocks import BlockHash


class Fetch(Struct, frozen=True, tag=True):
    number: int  # names the reply
    hashes: list[BlockHash]  # of consecutive blocks


class Blocks(Struct, frozen=True, tag=True):
    """The KV of as many of the leading blocks as the worker has, which may be none."""

    number: int
    contents: memoryview
    queued_s: float = 0.0  # how long the fetch waited there for a step to end
