"""The block pools of all cache groups, and which of their blocks the steps in flight and the copies of KV may use."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from ...protocol.blocks import ONE_FULL_GROUP, BlockHash, BlockKey, Windows, group_of
from .allocation import Allocation, BlockIds, ReqIndex, TokenRange
from .block_pool import BlockId, BlockPool
from .prefixes import Holds, PrefixRules
from .states import StateSlots
from .window_pool import WindowPool


@dataclass(frozen=True, eq=False)
class Lease:
    """Pins some blocks while they are copied, so that they are given to no other request."""

    block_ids: BlockIds
    expires_s: float


class StepInFlight(NamedTuple):
    """A launched step. Which blocks it writes is worked out only if a transfer or a failure needs to know."""

    writes: Sequence[TokenRange]
    allocations: dict[ReqIndex, Allocation]  # as at its launch, since a request's index may pass to another
    states: StateSlots | None


class GroupPools:
    """The half of `KVCacheManager` that deals in single blocks: it finds, pins and counts them.

    It has a pool for each cache group, and a last one for the state slots if the model has recurrent layers.

    The scheduler runs ahead of the device, so a block may be *planned* but not yet *written*. Later steps may reuse a
    planned block, since they run after the one that writes it. A transfer is not ordered with the steps, so it may read
    only written blocks, and may write only blocks that no step in flight touches.
    """

    def __init__(
        self, group_blocks: Sequence[int], block_size: int, windows: Windows, enable_caching: bool, state_slots: int
    ) -> None:
        self.prefixes = PrefixRules(windows, block_size, has_state=state_slots > 0)
        self.has_one_full_group = windows == ONE_FULL_GROUP and not state_slots
        self._block_size = block_size
        self._paged = [  # the pools of the groups that have block tables
            (BlockPool if window is None else WindowPool)(total, enable_caching)
            for window, total in zip(windows, group_blocks, strict=True)
        ]
        self._pools = [*self._paged, BlockPool(state_slots, enable_caching)] if state_slots else self._paged
        # Counts are given in the blocks of a full group, if there is one, since those limit a context.
        self.num_blocks = group_blocks[next(iter(self.prefixes.full_groups), 0)]
        self._allocations: dict[ReqIndex, Allocation] = {}
        self._in_flight: deque[StepInFlight] = deque()  # oldest first
        self.steps_launched = 0
        self._leases: set[Lease] = set()

    @property
    def num_used_blocks(self) -> int:
        """The share of the fullest group that requests hold, out of `num_blocks`."""
        return max([-(-pool.in_use * self.num_blocks // pool.total) for pool in self._paged])

    @property
    def num_cached_blocks(self) -> int:
        """The least share of any group that no request holds and whose KV can be reused, out of `num_blocks`."""
        return min([pool.cached * self.num_blocks // pool.total for pool in self._paged])

    @property
    def num_pinned_blocks(self) -> int:
        return sum([pool.pinned for pool in self._pools])

    @property
    def steps_ended(self) -> int:
        return self.steps_launched - len(self._in_flight)

    def holds(self, key: BlockKey) -> bool:
        """Whether a block is in the pool, planned or written."""
        return self._pools[group_of(key)].find(key) is not None

    def longest_hit(self, hashes: Sequence[BlockHash], elsewhere: Holds | None = None) -> int:
        """How many of the leading blocks a request can resume after, with those in the pool and those `elsewhere`."""
        if elsewhere:
            return self.prefixes.longest_hit(hashes, lambda key: self.holds(key) or elsewhere(key))
        if self.has_one_full_group:
            return len(self._pools[0].match(hashes))
        return self.prefixes.longest_hit(hashes, self.holds)

    def in_group(self, group: int, blocks: list[BlockId]) -> BlockIds:
        block_ids: BlockIds = [[] for _ in self._pools]
        block_ids[group] = blocks
        return block_ids

    def end_step(self) -> None:
        """Records that the oldest step in flight has written its blocks."""
        self._in_flight.popleft()

    def discard_steps(self) -> None:
        """Forgets the steps in flight, and evicts the blocks that they were to write. No request may hold those."""
        for group, pool in enumerate(self._pools):
            pool.discard(self._unwritten(group))
        self._in_flight.clear()

    def evict(self, hashes: Sequence[BlockHash]) -> None:
        """Evicts a prefix's blocks and snapshots, but for those that a request holds."""
        for key in self.prefixes.all_keys(hashes):
            if (block := (pool := self._pools[group_of(key)]).find(key)) is not None:
                pool.discard([block])

    def written_blocks(self, keys: Sequence[BlockKey]) -> BlockIds:
        """The leading blocks of one group's `keys` that a transfer may read: up to one that is missing or planned."""
        group = group_of(keys[0]) if keys else 0
        unwritten = set(self._unwritten(group))
        return self.in_group(group, list(takewhile(lambda each: each not in unwritten, self._pools[group].match(keys))))

    def are_written(self, keys: Sequence[BlockKey]) -> list[bool]:
        """For each key, whether a transfer may read its block."""
        unreadable = [{None, *self._unwritten(group)} for group in range(len(self._pools))]
        return [self._pools[group_of(key)].find(key) not in unreadable[group_of(key)] for key in keys]

    def allocate_unowned(self, group: int, count: int, spare: int) -> BlockIds | None:
        """Empty blocks or state slots, for KV that no request has asked for yet. None if `spare` would not be left."""
        pool = self._pools[group]
        if group in self.prefixes.window_groups or not pool.can_allocate(count, spare=spare):
            return None
        return self.in_group(group, pool.allocate(count))

    def is_touched(self, block_ids: BlockIds) -> bool:
        """Whether a step in flight may touch any of these unowned blocks, for a request that has since let them go."""
        for step in self._in_flight:
            if step.states and not set(block_ids[-1]).isdisjoint([*step.states.sources, *step.states.targets]):
                return True
        return any(
            not set(blocks).isdisjoint(table)
            for step in self._in_flight
            for req_index, allocation in step.allocations.items()
            if self._allocations.get(req_index) is not allocation
            for blocks, table in zip(block_ids, allocation.block_tables, strict=False)
        )

    def free_unowned(self, block_ids: BlockIds, keys: Sequence[BlockKey]) -> None:
        """Caches the blocks under `keys`, or with none frees them."""
        for pool, blocks in zip(self._pools, block_ids, strict=True):
            for block, key in zip(blocks, keys, strict=False):
                pool.cache_block(block, key)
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

    def take_changes(self) -> tuple[list[BlockKey], list[BlockKey]]:
        """The keys that have been stored and removed since the last call, for the router."""
        stored, removed = self._pools[0].take_changes()
        for pool in self._pools[1:]:
            also_stored, also_removed = pool.take_changes()
            stored += also_stored
            removed += also_removed
        return stored, removed

    def _unwritten(self, group: int) -> list[BlockId]:
        if group == len(self._paged):
            return [slot for step in self._in_flight if step.states for slot in step.states.targets]
        return [
            block
            for writes, allocations, _ in self._in_flight
            for each in writes
            for block in self._part(allocations[each.req_index].block_tables[group], each.start, each.end)
        ]

    def _part(self, table: list[BlockId], start: int, end: int) -> list[BlockId]:
        return table[start // self._block_size : self._blocks_for(end)]

    def _blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self._block_size)
