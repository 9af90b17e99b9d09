"""Owns every block id and hash of a worker's KV cache. It deals in hashes and token counts, and knows no sequence."""

import math
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple, Protocol, TypeAlias

from ...protocol.blocks import ONE_FULL_GROUP, BlockHash, BlockKey, Windows, group_of, key_prefix
from .allocation import Allocation
from .block_pool import BlockId, BlockPool
from .prefixes import Holds, Prefixes, keys_of
from .spec import window_span
from .window_pool import WindowPool

ReqIndex: TypeAlias = int
"""A running request's place in the batch: its row in the block tables and in the runner's other per-request state."""

BlockIds: TypeAlias = list[list[BlockId]]
"""Some blocks of each cache group."""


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


class _Step(NamedTuple):
    """A step in flight. Which blocks it writes is worked out only if a transfer or a failure needs to know."""

    writes: Sequence[TokenRange]
    allocations: dict[ReqIndex, Allocation]  # as at its launch, since a request's index may pass to another


class KVCacheManager:
    """Gives each running request a block table in each cache group, and finds the cached blocks of a prefix.

    The scheduler runs ahead of the device, so a block may be *planned* but not yet *written*. Later steps may reuse a
    planned block, since they run after the one that writes it. A transfer is not ordered with the steps, so it may read
    only written blocks, and may write only blocks that no step in flight touches.

    A request holds all its blocks in a full group. In a window group it holds those that its next steps read or write,
    and releases the earlier ones to the cache.
    """

    def __init__(
        self,
        group_blocks: Sequence[int],
        block_size: int,
        windows: Windows = ONE_FULL_GROUP,
        step_tokens: int = 1,
        enable_caching: bool = True,
    ) -> None:
        """`group_blocks` has the size of each group's pool. A step has at most `step_tokens` of one request."""
        self.prefixes = Prefixes(windows, block_size)
        self.has_one_full_group = windows == ONE_FULL_GROUP
        self._block_size = block_size
        self._pools = [
            (BlockPool if window is None else WindowPool)(total, enable_caching)
            for window, total in zip(windows, group_blocks, strict=True)
        ]
        self._spans = {
            group: min(window_span(window, step_tokens, block_size), group_blocks[group])
            for group, window in enumerate(windows)
            if window is not None
        }
        self._key_prefixes = [key_prefix(group) for group in range(len(windows))]
        # Counts are given in the blocks of a full group, if there is one, since those limit a context.
        self.num_blocks = group_blocks[next(iter(self.prefixes.full_groups), 0)]
        self._allocations: dict[ReqIndex, Allocation] = {}
        self._new_blocks: list[NewBlocks] = []  # since the last step
        self._in_flight: deque[_Step] = deque()  # oldest first
        self.steps_launched = 0
        self._leases: set[Lease] = set()

    @property
    def num_used_blocks(self) -> int:
        """The share of the fullest group that requests hold, out of `num_blocks`."""
        return max([-(-pool.in_use * self.num_blocks // pool.total) for pool in self._pools])

    @property
    def num_cached_blocks(self) -> int:
        """The least share of any group that no request holds and whose KV can be reused, out of `num_blocks`."""
        return min([pool.cached * self.num_blocks // pool.total for pool in self._pools])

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

    def allocate(
        self,
        req_index: ReqIndex,
        prefix: Sequence[BlockHash],
        num_tokens: int,
        spare: int = 0,
        resume_points: Collection[int] = (),
    ) -> bool:
        """Makes the block tables of a request that resumes after `prefix`, with empty blocks up to `num_tokens`.

        Where the pool lacks a block that the prefix needs, an empty one is `missing`. A window group gets no more than
        its span. The windows before the `resume_points` are kept in the cache longer than the other blocks.

        Returns False, and changes nothing, if that would leave fewer than `spare` blocks available.
        """
        length, plans = self._blocks_for(num_tokens), []
        for group, pool in enumerate(self._pools):
            first = self.prefixes.first_needed(group, len(prefix))
            keys = keys_of(group, prefix[first:])
            found = list(map(pool.find, keys))
            reused = [block for block in found if block is not None]
            num_empty = min(length - first, self._spans.get(group, length)) - len(reused)
            if not pool.can_allocate(num_empty, reused, spare):
                return False
            plans.append((group, first, keys, found, reused, num_empty))
        allocation = Allocation([], [], 0, prefix, len(prefix), self.steps_launched, set(resume_points))
        windows_missing: dict[BlockKey, BlockId] = {}
        for group, first, keys, found, reused, num_empty in plans:
            blocks = self._pools[group].allocate(num_empty, reused)
            if len(reused) < len(found):
                empty = iter(blocks[len(reused) :])
                blocks = [next(empty) if block is None else block for block in found] + list(empty)
                missing = {key: block for key, block, old in zip(keys, blocks, found, strict=False) if old is None}
                (windows_missing if group in self._spans else allocation.missing).update(missing)
            allocation.block_tables.append([0] * first + blocks)
            allocation.first_held.append(first)
            self._new_blocks.append(NewBlocks(req_index, first, self.in_group(group, blocks)))
        allocation.missing = windows_missing | allocation.missing  # those first, since their source evicts them sooner
        allocation.num_tokens = min(map(len, allocation.block_tables)) * self._block_size
        self._allocations[req_index] = allocation
        return True

    def extend(self, req_index: ReqIndex, num_tokens: int, spare: int = 0) -> bool:
        """Makes room in a request's tables for `num_tokens` in all. Returns False as `allocate` does."""
        allocation = self._allocations[req_index]
        if num_tokens <= allocation.num_tokens:
            return True
        length, pools = self._blocks_for(num_tokens), self._pools
        for group, table in enumerate(allocation.block_tables):
            if len(table) < length and not pools[group].can_allocate(length - len(table), (), spare):
                return False
        for group, table in enumerate(allocation.block_tables):
            if (first := len(table)) < length:
                table += (blocks := pools[group].allocate(length - first))
                block_ids = [blocks] if self.has_one_full_group else self.in_group(group, blocks)
                self._new_blocks.append(NewBlocks(req_index, first, block_ids))
        allocation.num_tokens = length * self._block_size
        return True

    def extend_towards(self, req_index: ReqIndex, num_tokens: int) -> int:
        """Like `extend`, as far as there are blocks. Returns how many of the tokens there is then room for."""
        if num_tokens > (allocation := self._allocations[req_index]).num_tokens:
            tables = zip(allocation.block_tables, self._pools, strict=True)
            num_tokens = min(num_tokens, min(len(table) + pool.available for table, pool in tables) * self._block_size)
            self.extend(req_index, num_tokens)
        return num_tokens

    def release_passed(self, req_index: ReqIndex, hashes: Sequence[BlockHash], num_computed_tokens: int) -> int:
        """Takes back the blocks that a request's windows have passed. Returns the most that any group got back.

        A step in flight may still use them, as after `free`. The request keeps what it would need to resume after its
        last full block, so that a preemption or a move finds that whole.
        """
        allocation = self._allocations[req_index]
        length, most = num_computed_tokens // self._block_size, 0
        num_hashed = self.cache_blocks(req_index, hashes, num_computed_tokens)
        for group in self._spans:
            first, end = allocation.first_held[group], min(self.prefixes.first_needed(group, length), num_hashed)
            if first < end:
                self._give_back(allocation, group, end, kept_from=first)
                most = max(most, end - first)
        return most

    def block_ids(self, req_index: ReqIndex, start: int, end: int) -> BlockIds:
        """The blocks that hold a request's tokens from `start` to `end`."""
        return [self._part(table, start, end) for table in self._allocations[req_index].block_tables]

    def in_group(self, group: int, blocks: list[BlockId]) -> BlockIds:
        block_ids: BlockIds = [[] for _ in self._pools]
        block_ids[group] = blocks
        return block_ids

    def num_hashed_blocks(self, req_index: ReqIndex) -> int:
        return self._allocations[req_index].num_hashed_blocks

    def resume_points(self, req_index: ReqIndex) -> list[int]:
        return sorted(self._allocations[req_index].resume_points)

    def add_resume_point(self, req_index: ReqIndex, length: int) -> None:
        self._allocations[req_index].resume_points.add(length)

    def missing(self, req_index: ReqIndex) -> Mapping[BlockKey, BlockId]:
        """The blocks that must be loaded before the request can resume, each with its destination."""
        return self._allocations[req_index].missing

    def fill(self, req_index: ReqIndex, keys: list[BlockKey]) -> None:
        """Records that these `missing` blocks have been written, and offers them for reuse."""
        for key in keys:
            self._pools[group_of(key)].cache_block(self._allocations[req_index].missing.pop(key), key)

    def cache_blocks(self, req_index: ReqIndex, hashes: Sequence[BlockHash], num_computed_tokens: int) -> int:
        """Offers a request's full blocks for reuse, as far as their KV is planned and their `hashes` are known.

        Returns how many it has now offered in all.
        """
        allocation = self._allocations[req_index]
        for place in range(allocation.num_hashed_blocks, min(num_computed_tokens // self._block_size, len(hashes))):
            for group, table in enumerate(allocation.block_tables):
                self._pools[group].cache_block(table[place], self._key_prefixes[group] + hashes[place])
            allocation.hashes, allocation.num_hashed_blocks = hashes, place + 1
        return allocation.num_hashed_blocks

    def free(self, req_index: ReqIndex) -> None:
        """Takes back a request's blocks. Those that have a hash stay cached until their memory is needed."""
        allocation = self._allocations.pop(req_index)
        if self._new_blocks:
            self._new_blocks = [each for each in self._new_blocks if each.req_index != req_index]
        if self.has_one_full_group:
            self._pools[0].free(allocation.block_tables[0])
            return
        for group, table in enumerate(allocation.block_tables):
            self._give_back(allocation, group, len(table), kept_from=0)

    def begin_step(self, writes: Sequence[TokenRange]) -> list[NewBlocks]:
        """Records that a step is launched to write these tokens' KV. Returns what its runner's block tables lack."""
        self._in_flight.append(_Step(writes, self._allocations.copy()))
        self.steps_launched += 1
        new_blocks, self._new_blocks = self._new_blocks, []
        return new_blocks

    def end_step(self) -> None:
        """Records that the oldest step in flight has written its blocks."""
        self._in_flight.popleft()

    def discard_steps(self) -> None:
        """Forgets the steps in flight, and evicts the blocks that they were to write. No request may hold those."""
        for group, pool in enumerate(self._pools):
            pool.discard(self._unwritten(group))
        self._in_flight.clear()

    def written_blocks(self, keys: Sequence[BlockKey]) -> BlockIds:
        """The leading blocks of one group's `keys` that a transfer may read: up to one that is missing or planned."""
        group = group_of(keys[0]) if keys else 0
        unwritten = set(self._unwritten(group))
        return self.in_group(group, list(takewhile(lambda each: each not in unwritten, self._pools[group].match(keys))))

    def are_written(self, keys: Sequence[BlockKey]) -> list[bool]:
        """For each key, whether a transfer may read its block."""
        unreadable = [{None, *self._unwritten(group)} for group in range(len(self._pools))]
        return [self._pools[group_of(key)].find(key) not in unreadable[group_of(key)] for key in keys]

    def can_load(self, req_index: ReqIndex) -> bool:
        """Whether a transfer may write to a request's empty blocks.

        A step that was launched before they were allocated may still touch them, for the request that had them then.
        """
        return self.steps_ended >= self._allocations[req_index].steps_before

    def allocate_unowned(self, group: int, count: int, spare: int) -> BlockIds | None:
        """Empty blocks of a full group, for KV that no request has asked for yet. None if `spare` would not be left."""
        pool = self._pools[group]
        if group in self._spans or not pool.can_allocate(count, spare=spare):
            return None
        return self.in_group(group, pool.allocate(count))

    def is_touched(self, block_ids: BlockIds) -> bool:
        """Whether a step in flight may touch any of these unowned blocks, for a request that has since left."""
        return any(
            not set(blocks).isdisjoint(table)
            for step in self._in_flight
            for req_index, allocation in step.allocations.items()
            if self._allocations.get(req_index) is not allocation
            for blocks, table in zip(block_ids, allocation.block_tables, strict=True)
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

    def _give_back(self, allocation: Allocation, group: int, end: int, kept_from: int) -> None:
        """Frees a request's blocks before the place `end`. Its resume points' windows are kept, from `kept_from` on."""
        pool, first = self._pools[group], allocation.first_held[group]
        blocks, hashed_end = allocation.block_tables[group][first:end], min(end, allocation.num_hashed_blocks)
        # A request that missed for want of one block computes others again, and its copies stay private. So the cached
        # ones count as used with them, and any that has been evicted since is replaced.
        keys = keys_of(group, allocation.hashes[first:hashed_end])
        for block, key in zip(blocks, keys, strict=False):
            if key not in allocation.missing:
                pool.cache_block(block, key)
        if isinstance(pool, WindowPool):
            for point in sorted([each for each in allocation.resume_points if each > kept_from]):
                start = max(self.prefixes.first_kept(group, point), kept_from)
                pool.keep(keys_of(group, allocation.hashes[start : min(point, hashed_end)]))
        pool.free(blocks)
        pool.touch(keys)
        allocation.first_held[group] = end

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
