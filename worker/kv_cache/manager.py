"""Owns every block id and hash of a worker's KV cache. It deals in hashes and token counts, and knows no sequence."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple, Protocol, TypeAlias

from ...protocol.blocks import BlockHash
from .block_pool import BlockId, BlockPool

ReqIndex: TypeAlias = int
"""A running request's place in the batch: its row in the block tables and in the runner's other per-request state."""

BlockIds: TypeAlias = list[list[BlockId]]
"""For each cache group, the blocks of one run of tokens."""


class NewBlocks(NamedTuple):
    """Entries to write into one request's block tables."""

    req_index: ReqIndex
    first_place: int
    block_ids: BlockIds


@dataclass(frozen=True, eq=False)
class Lease:
    """Pins some blocks while they are copied, so that they are given to no other request."""

    block_ids: BlockIds
    expires_s: float


class TokenRange(Protocol):
    """Consecutive tokens of one request."""

    @property
    def req_index(self) -> ReqIndex: ...

    @property
    def start(self) -> int: ...

    @property
    def end(self) -> int: ...


@dataclass(slots=True)
class _Allocation:
    block_tables: BlockIds
    num_tokens: int  # that the tables have room for
    num_hashed_blocks: int  # the leading blocks that have been offered for reuse
    steps_before: int  # how many steps had been launched when it was made


class _Step(NamedTuple):
    """A step in flight. Which blocks it writes is worked out only if a transfer or a failure needs to know."""

    writes: Sequence[TokenRange]
    allocations: dict[ReqIndex, _Allocation]  # as at its launch, since a request's index may pass to another


class KVCacheManager:
    """Gives each running request a block table in each cache group, and finds the cached blocks of a prefix.

    The scheduler runs ahead of the device, so a block may be *planned* but not yet *written*. Later steps may reuse a
    planned block, since they run after the one that writes it. A transfer is not ordered with the steps, so it may read
    only written blocks, and may write only blocks that no step in flight touches.
    """

    def __init__(self, num_blocks: int, block_size: int, num_groups: int = 1, enable_caching: bool = True) -> None:
        """Each group has `num_blocks` blocks."""
        self.num_blocks = num_blocks
        self._block_size = block_size
        self._pools = [BlockPool(num_blocks, enable_caching) for _ in range(num_groups)]
        self._allocations: dict[ReqIndex, _Allocation] = {}
        self._first_new_places: dict[ReqIndex, int] = {}  # of the tables that have grown since the last step
        self._in_flight: deque[_Step] = deque()  # oldest first
        self.steps_launched = 0
        self._leases: set[Lease] = set()

    @property
    def num_used_blocks(self) -> int:
        """The blocks that requests hold, in the fullest group."""
        return max(pool.in_use for pool in self._pools)

    @property
    def num_cached_blocks(self) -> int:
        """The blocks that no request holds, and whose KV can be reused."""
        return min(pool.cached for pool in self._pools)

    @property
    def num_pinned_blocks(self) -> int:
        return max(pool.pinned for pool in self._pools)

    @property
    def steps_ended(self) -> int:
        return self.steps_launched - len(self._in_flight)

    def longest_hit(self, hashes: Sequence[BlockHash]) -> int:
        """How many of the leading blocks every group has, planned or written."""
        return min(len(pool.match(hashes)) for pool in self._pools)

    def allocate(self, req_index: ReqIndex, hit: Sequence[BlockHash], num_tokens: int, spare: int = 0) -> bool:
        """Makes a request's block tables: the cached blocks that `hit` names, and then empty ones up to `num_tokens`.

        Returns False, and changes nothing, if that would leave fewer than `spare` blocks available.
        """
        count = self._blocks_for(num_tokens)
        reused = [(pool, pool.match(hit)) for pool in self._pools]
        if not all(pool.can_allocate(count - len(hit), blocks, spare) for pool, blocks in reused):
            return False
        tables = [pool.allocate(count - len(hit), blocks) for pool, blocks in reused]
        self._allocations[req_index] = _Allocation(tables, count * self._block_size, len(hit), self.steps_launched)
        self._first_new_places[req_index] = 0
        return True

    def extend(self, req_index: ReqIndex, num_tokens: int, spare: int = 0) -> bool:
        """Makes room in a request's tables for `num_tokens` in all. Returns False as `allocate` does."""
        allocation = self._allocations[req_index]
        if num_tokens <= allocation.num_tokens:
            return True
        count = self._blocks_for(num_tokens - allocation.num_tokens)
        for pool in self._pools:
            if not pool.can_allocate(count, (), spare):
                return False
        for group, table in enumerate(allocation.block_tables):
            table += self._pools[group].allocate(count)
        self._first_new_places.setdefault(req_index, allocation.num_tokens // self._block_size)
        allocation.num_tokens += count * self._block_size
        return True

    def block_ids(self, req_index: ReqIndex, start: int, end: int) -> BlockIds:
        """The blocks that hold a request's tokens from `start` to `end`."""
        return [self._part(table, start, end) for table in self._allocations[req_index].block_tables]

    def cache_blocks(self, req_index: ReqIndex, hashes: Sequence[BlockHash], num_computed_tokens: int) -> int:
        """Offers a request's full blocks for reuse, as far as their KV is planned and their `hashes` are known.

        Returns how many it has now offered in all.
        """
        allocation = self._allocations[req_index]
        for place in range(allocation.num_hashed_blocks, min(num_computed_tokens // self._block_size, len(hashes))):
            for group, table in enumerate(allocation.block_tables):
                self._pools[group].cache_block(table[place], hashes[place])
            allocation.num_hashed_blocks = place + 1
        return allocation.num_hashed_blocks

    def free(self, req_index: ReqIndex) -> None:
        """Takes back a request's blocks. Those that have a hash stay cached until their memory is needed."""
        for pool, table in zip(self._pools, self._allocations.pop(req_index).block_tables, strict=True):
            pool.free(table)
        self._first_new_places.pop(req_index, None)

    def begin_step(self, writes: Sequence[TokenRange]) -> list[NewBlocks]:
        """Records that a step is launched to write these tokens' KV. Returns what its runner's block tables lack."""
        self._in_flight.append(_Step(writes, self._allocations.copy()))
        self.steps_launched += 1
        first_places, self._first_new_places = self._first_new_places, {}
        return [
            NewBlocks(req_index, first, [table[first:] for table in self._allocations[req_index].block_tables])
            for req_index, first in first_places.items()
        ]

    def end_step(self) -> None:
        """Records that the oldest step in flight has written its blocks."""
        self._in_flight.popleft()

    def discard_steps(self) -> None:
        """Forgets the steps in flight, and evicts the blocks that they were to write. No request may hold those."""
        for group, pool in enumerate(self._pools):
            pool.discard(self._unwritten(group))
        self._in_flight.clear()

    def written_blocks(self, hashes: Sequence[BlockHash]) -> BlockIds:
        """The blocks with the leading `hashes` that a transfer may read: up to the first that is missing or planned."""
        tables = [self._written(group, hashes) for group in range(len(self._pools))]
        count = min(map(len, tables))
        return [table[:count] for table in tables]

    def can_load(self, req_index: ReqIndex) -> bool:
        """Whether a transfer may write to a request's empty blocks.

        A step that was launched before they were allocated may still touch them, for the request that had them then.
        """
        return self.steps_ended >= self._allocations[req_index].steps_before

    def allocate_unowned(self, count: int, spare: int) -> BlockIds | None:
        """Empty blocks for KV that no request has asked for yet, or None if that would not leave `spare`."""
        if all(pool.can_allocate(count, spare=spare) for pool in self._pools):
            return [pool.allocate(count) for pool in self._pools]
        return None

    def is_touched(self, block_ids: BlockIds) -> bool:
        """Whether a step in flight may touch any of these unowned blocks, for a request that has since left."""
        return any(
            not set(blocks).isdisjoint(table)
            for step in self._in_flight
            for req_index, allocation in step.allocations.items()
            if self._allocations.get(req_index) is not allocation
            for blocks, table in zip(block_ids, allocation.block_tables, strict=True)
        )

    def free_unowned(self, block_ids: BlockIds, hashes: Sequence[BlockHash]) -> None:
        """Caches the blocks under `hashes`, or with none frees them."""
        for pool, blocks in zip(self._pools, block_ids, strict=True):
            for block, block_hash in zip(blocks, hashes, strict=False):
                pool.cache_block(block, block_hash)
            pool.free(blocks)

    def pin(self, block_ids: BlockIds, expires_s: float = math.inf) -> Lease:
        """Pins blocks until `unpin`, or until `expires_s`. A write's lease must not expire, since it may yet land."""
        for pool, blocks in zip(self._pools, block_ids, strict=True):
            pool.pin(blocks)
        self._leases.add(lease := Lease(block_ids, expires_s))
        return lease

    def unpin(self, lease: Lease) -> bool:
        """Ends a lease. Returns False if it had expired, in which case what was read under it cannot be trusted."""
        if lease not in self._leases:
            return False
        self._leases.remove(lease)
        for pool, blocks in zip(self._pools, lease.block_ids, strict=True):
            pool.unpin(blocks)
        return True

    def expired_leases(self, now_s: float) -> list[Lease]:
        return [lease for lease in self._leases if lease.expires_s <= now_s]

    def take_changes(self) -> tuple[list[BlockHash], list[BlockHash]]:
        """The hashes that have been stored and removed since the last call, for the router."""
        # Every group keeps every token, so all of them store and remove the same hashes.
        first, *_ = [pool.take_changes() for pool in self._pools]
        return first

    def _written(self, group: int, hashes: Sequence[BlockHash]) -> list[BlockId]:
        unwritten = set(self._unwritten(group))
        return list(takewhile(lambda block: block not in unwritten, self._pools[group].match(hashes)))

    def _unwritten(self, group: int) -> list[BlockId]:
        return [
            block
            for writes, allocations in self._in_flight
            for each in writes
            for block in self._part(allocations[each.req_index].block_tables[group], each.start, each.end)
        ]

    def _part(self, table: list[BlockId], start: int, end: int) -> list[BlockId]:
        return table[start // self._block_size : self._blocks_for(end)]

    def _blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self._block_size)
