"""Owns every block id and hash of a worker's KV cache. It deals in hashes and token counts, and knows no sequence."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, cast

from ...protocol.blocks import ONE_FULL_GROUP, BlockHash, BlockKey, Windows, group_of, key_prefix
from .allocation import Allocation, BlockIds, ReqIndex, TokenRange
from .block_pool import BlockId
from .pools import GroupPools, StepInFlight
from .prefixes import keys_of
from .spec import window_span
from .states import RequestState, StateManager, StateSlots
from .window_pool import WindowPool


class NewBlocks(NamedTuple):
    """Entries to write into one request's block tables."""

    req_index: ReqIndex
    first_place: int
    block_ids: BlockIds


class KVCacheManager(GroupPools):
    """Gives each running request a block table in each cache group, and finds the cached blocks of a prefix.

    A request holds all its blocks in a full group. In a window group it holds those that its next steps read or write,
    and releases the earlier ones to the cache. `StateManager` looks after its recurrent state, if it has one.
    """

    def __init__(
        self,
        group_blocks: Sequence[int],
        block_size: int,
        windows: Windows = ONE_FULL_GROUP,
        step_tokens: int = 1,
        enable_caching: bool = True,
        state_slots: int = 0,
    ) -> None:
        """`group_blocks` has the size of each group's pool. A step has at most `step_tokens` of one request."""
        super().__init__(group_blocks, block_size, windows, enable_caching, state_slots)
        self._spans = {
            group: min(window_span(window, step_tokens, block_size), group_blocks[group])
            for group, window in enumerate(windows)
            if window is not None
        }
        self._key_prefixes = [key_prefix(group) for group in range(len(windows))]
        self._states = StateManager(self._pools[-1], self.prefixes, block_size, enable_caching) if state_slots else None
        self._new_blocks: list[NewBlocks] = []  # since the last step

    @property
    def newest_state_slots(self) -> StateSlots | None:
        """The slots that the step of the latest `begin_step` reads and writes, if the model has recurrent layers."""
        return self._in_flight[-1].states

    @property
    def drafts_hold_slots(self) -> bool:
        """Whether some state slots are taken only until the next step, so that room may come with nothing freed."""
        return self._states is not None and self._states.has_drafts

    def note_arrival(self, hashes: Sequence[BlockHash], num_prompt_tokens: int, hit: int) -> None:
        """Notes a new request, so that running ones with the same prefix take a snapshot where it branches off."""
        if self._states:
            self._states.note_arrival(hashes, num_prompt_tokens, hit)

    def upcoming_snapshots(self) -> list[tuple[int, BlockHash]]:
        """The place and hash of the last block before each snapshot that a running request has yet to take."""
        return self._states.upcoming_snapshots() if self._states else []

    def allocate(
        self,
        req_index: ReqIndex,
        prefix: Sequence[BlockHash],
        num_tokens: int,
        spare: int = 0,
        hashes: Sequence[BlockHash] = (),
        num_prompt_tokens: int = 0,
    ) -> bool:
        """Makes the block tables of a request that resumes after `prefix`, with empty blocks up to `num_tokens`.

        Where the pool lacks a block that the prefix needs, an empty one is `missing`. A window group gets no more than
        its span. `hashes`, of all its tokens, and `num_prompt_tokens` tell where later requests may part from it.

        Returns False, and changes nothing, if that would leave fewer than `spare` blocks available.
        """
        if self._states and not self._states.can_start(prefix):
            return False
        length, plans = self._blocks_for(num_tokens), []
        for group, pool in enumerate(self._paged):
            first = self.prefixes.first_needed(group, len(prefix))
            keys = keys_of(group, prefix[first:])
            found = list(map(pool.find, keys))
            reused = [block for block in found if block is not None]
            num_empty = min(length - first, self._spans.get(group, length)) - len(reused)
            if not pool.can_allocate(num_empty, reused, spare):
                return False
            plans.append((group, first, keys, found, reused, num_empty))
        allocation = Allocation([], [], 0, prefix, len(prefix), self.steps_launched)
        if self._spans:
            allocation.resume_points = self._likely_resume_points(len(prefix), hashes, num_prompt_tokens)
        first_missing: dict[BlockKey, BlockId] = {}  # loaded first, since windows and snapshots are evicted sooner
        if self._states:
            allocation.state, first_missing = self._states.start(prefix, hashes, num_prompt_tokens, num_tokens)
        for group, first, keys, found, reused, num_empty in plans:
            blocks = self._pools[group].allocate(num_empty, reused)
            if len(reused) < len(found):
                empty = iter(blocks[len(reused) :])
                blocks = [next(empty) if block is None else block for block in found] + list(empty)
                missing = {key: block for key, block, old in zip(keys, blocks, found, strict=False) if old is None}
                (first_missing if group in self._spans else allocation.missing).update(missing)
            allocation.block_tables.append([0] * first + blocks)
            allocation.first_held.append(first)
            self._new_blocks.append(self._table_entries(req_index, group, first, blocks))
        allocation.missing = first_missing | allocation.missing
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
                self._new_blocks.append(self._table_entries(req_index, group, first, blocks))
        allocation.num_tokens = length * self._block_size
        return True

    def extend_towards(self, req_index: ReqIndex, num_tokens: int) -> int:
        """Like `extend`, as far as there are blocks. Returns how many of the tokens there is then room for."""
        if num_tokens > (allocation := self._allocations[req_index]).num_tokens:
            tables = zip(allocation.block_tables, self._paged, strict=True)
            num_tokens = min(num_tokens, min(len(table) + pool.available for table, pool in tables) * self._block_size)
            self.extend(req_index, num_tokens)
        return num_tokens

    def reserve_drafts(self, req_index: ReqIndex, start: int, end: int, spare: int) -> bool:
        """Like `extend`, for the next step's chunk, all of whose tokens after the one at `start` are draft tokens.

        A state is stored after each of them. The start of the request's next chunk tells which were accepted.
        """
        if not self._states or not (state := self._allocations[req_index].state):
            return self.extend(req_index, end, spare)
        if not self._states.can_reserve(state, start, end - start - 1) or not self.extend(req_index, end, spare):
            return False
        self._states.reserve(state, end - start - 1)
        return True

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
                self._release_blocks(allocation, group, end, kept_from=first)
                most = max(most, end - first)
        return most

    def block_ids(self, req_index: ReqIndex, start: int, end: int) -> BlockIds:
        """The blocks that hold a request's tokens from `start` to `end`."""
        return [self._part(table, start, end) for table in self._allocations[req_index].block_tables]

    def num_hashed_blocks(self, req_index: ReqIndex) -> int:
        return self._allocations[req_index].num_hashed_blocks

    def kept_keys(self, req_index: ReqIndex, hashes: Sequence[BlockHash]) -> list[list[BlockKey]]:
        """Each snapshot and each window that is kept within `hashes`, a prefix of the request's.

        A window is given from its end, so that its slack comes last.
        """
        allocation, kept = self._allocations[req_index], []
        if self._states and allocation.state:
            kept += [[key] for key in self._states.snapshots(allocation.state, len(hashes))]
        return kept + [
            keys_of(group, hashes[self.prefixes.first_kept(group, point) : point][::-1])
            for point in sorted(allocation.resume_points)
            if point <= len(hashes)
            for group in self._spans
        ]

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
        if allocation.state and self._states:
            self._states.cache_pending(allocation.state, hashes, allocation.num_hashed_blocks)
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
            self._release_blocks(allocation, group, len(table), kept_from=0)
        if self._states and allocation.state:
            self._states.free(allocation.state)

    def begin_step(self, writes: Sequence[TokenRange]) -> list[NewBlocks]:
        """Records that a step is launched to write these tokens' KV. Returns what its runner's block tables lack."""
        allocations, slots = self._allocations.copy(), None
        if self._states:
            states = ((allocations[each.req_index].state, each.start, each.end) for each in writes)
            slots = self._states.plan(cast(Iterable[tuple[RequestState, int, int]], states))
        self._in_flight.append(StepInFlight(writes, allocations, slots))
        self.steps_launched += 1
        new_blocks, self._new_blocks = self._new_blocks, []
        return new_blocks

    def can_load(self, req_index: ReqIndex) -> bool:
        """Whether a transfer may write to a request's empty blocks.

        A step that was launched before they were allocated may still touch them, for the request that had them then.
        """
        return self.steps_ended >= self._allocations[req_index].steps_before

    def _table_entries(self, req_index: ReqIndex, group: int, first_place: int, blocks: list[BlockId]) -> NewBlocks:
        block_ids = [blocks] if len(self._paged) == 1 else self.in_group(group, blocks)[: len(self._paged)]
        return NewBlocks(req_index, first_place, block_ids)

    def _likely_resume_points(self, hit: int, hashes: Sequence[BlockHash], num_prompt_tokens: int) -> set[int]:
        """Where later requests may part from one: at its hit, at its prompt's end, and where it parts from others.

        The full groups show the last, as after a system prompt, even when the window there has been evicted.
        """
        points = {hit, num_prompt_tokens // self._block_size}
        if self.prefixes.full_groups:
            points.add(self.prefixes.full_match(hashes, self.holds))
        return points

    def _release_blocks(self, allocation: Allocation, group: int, end: int, kept_from: int) -> None:
        """Frees a request's blocks before the place `end`. Its resume points' windows are kept, from `kept_from` on."""
        pool, first = self._pools[group], allocation.first_held[group]
        blocks, hashed_end = allocation.block_tables[group][first:end], min(end, allocation.num_hashed_blocks)
        # A request whose hit fell short recomputes blocks that are still cached, and its own copies get no hash. So its
        # copy replaces any cached block that has been evicted since, and the others are marked as just used.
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
