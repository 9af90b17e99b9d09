"""The messages between workers. Hashes start from a card's `kv_key`, so a peer with another model has no match."""

from msgspec import Struct

from .blocks import BlockHash


class Reach(Struct, frozen=True):
    """Which peers a worker's NIXL agent can reach."""

    machine: str  # workers with the same one can share memory
    rdma: bool


class Fetch(Struct, frozen=True, tag=True):
    """Asks a peer for the KV of some consecutive blocks."""

    number: int  # repeated in the reply
    hashes: list[BlockHash]  # of consecutive blocks
    reach: Reach | None = None  # set if a `Loan` will do as the reply


class Blocks(Struct, frozen=True, tag=True):
    """The reply to a `Fetch`: the KV of as many of the leading blocks as the peer has, which may be none."""

    number: int
    contents: memoryview


class Loan(Struct, frozen=True, tag=True):
    """A reply to a `Fetch` that says where NIXL can read the contents of `Blocks`, for as long as a lease lasts."""

    number: int
    agent: str  # the name of the lender's NIXL agent
    metadata: bytes  # with which NIXL connects to that agent
    reach: Reach
    address: int  # in the lender's memory
    length: int


class Return(Struct, frozen=True, tag=True):
    """Ends a `Loan`."""

    number: int  # repeated in the reply
    loan: int  # its `number`


class Returned(Struct, frozen=True, tag=True):
    """The reply to a `Return`."""

    number: int
    in_time: bool  # if not, the lender may have reused the memory while it was read


class Lookup(Struct, frozen=True, tag=True):
    """Asks a peer which of some blocks it has, in its pool or its tiers."""

    number: int  # repeated in the reply
    hashes: list[BlockHash]


class Held(Struct, frozen=True, tag=True):
    """The reply to a `Lookup`: those of its blocks that the peer has."""

    number: int
    hashes: list[BlockHash]


class Offer(Struct, frozen=True, tag=True):
    """Tells a decode worker that the start of a prompt is written, while the rest is computed. There is no reply."""

    address: str  # where to fetch it
    hashes: list[BlockHash]  # from the prompt's first block, so that a later offer makes up for a lost one
