"""The blocks that one running request holds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

from ...protocol.blocks import BlockHash, BlockKey
from .block_pool import BlockId
from .states import RequestState

BlockIds: TypeAlias = list[list[BlockId]]
"""Some blocks of each cache group."""

ReqIndex: TypeAlias = int
"""A running request's place in the batch: its row in the block tables and in the runner's other per-request state."""


class TokenRange(Protocol):
    """Consecutive tokens of one request."""

    @property
    def req_index(self) -> ReqIndex: ...

    @property
    def start(self) -> int: ...

    @property
    def end(self) -> int: ...


@dataclass(slots=True)
class Allocation:
    """A request's block table in each cache group. Places and lengths count blocks from the start of the sequence.

    In a window group, the entries before `first_held` are stale or 0. No kernel reads their blocks.
    """

    block_tables: list[list[BlockId]]
    first_held: list[int]  # by group
    num_tokens: int  # that every table has room for
    hashes: Sequence[BlockHash]  # at least as many as `num_hashed_blocks`
    num_hashed_blocks: int  # the leading blocks that have been offered for reuse, or are to be loaded
    steps_before: int  # how many steps had been launched when it was made
    resume_points: set[int] = field(default_factory=set)  # the lengths of its prefixes that are likely to come again
    missing: dict[BlockKey, BlockId] = field(default_factory=dict)  # its empty blocks that a load is to fill
    state: RequestState | None = None  # if the model has recurrent layers
