"""Gives each running request a slot for its recurrent state, and keeps snapshots from which others can resume.

The slots are the blocks of a `BlockPool`. A snapshot is a slot that is cached under the hash of the last block before
it, and is never written again. Lengths count blocks, and positions count tokens.
"""

import math
from bisect import insort
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...protocol.blocks import SLACK_BLOCKS, SNAPSHOT_BLOCKS, BlockHash, BlockKey
from .block_pool import BlockId, BlockPool
from .branch_points import BranchPoints
from .prefixes import PrefixRules

SNAPSHOTS_PER_REQUEST = 3
"""Draft tokens leave this many slots for each running request: for its prompt's snapshot, and two of its answer's."""


class StateSlots(NamedTuple):
    """Which state slots a step reads and writes. They obey the rules in the docstring of `StateMetadata`."""

    sources: list[BlockId | None]  # by chunk: the slot with the state before its first token, or None for zeros
    rows: list[int]  # the step's rows, in rising order, after which a state is stored
    targets: list[BlockId]  # the slot for each of those


@dataclass(slots=True, eq=False)
class RequestState:
    """The slots that one running request holds, and its snapshots.

    Snapshots within the tokens known at its admission are planned in `to_take`. Later ones are taken at intervals as it
    generates. Each of those is first `pending`, and is cached once the answer is `SLACK_BLOCKS` longer. It is then the
    `latest`, and the one before it is `outdated`.
    """

    hashes: Sequence[BlockHash]  # of its tokens, as far as they were known at its admission
    working: BlockId  # the slot that its steps update in place
    current: BlockId | None  # the slot with its state now, or None for zeros; a snapshot there is held, not copied
    position: int  # the number of tokens in that state
    to_take: list[int]  # the lengths of the planned snapshots that it has yet to take, in rising order
    kept: list[int]  # the lengths of all its planned snapshots, of the one it resumed from, and of its prompt's last
    next_pending: float  # the position of the next snapshot in its answer
    pending: tuple[int, BlockId] | None = None  # the snapshot's length and slot
    latest: BlockKey | None = None
    outdated: BlockKey | None = None  # stays until the next `pending`, since a peer may be about to fetch it
    reserved: list[BlockId] = field(default_factory=list)  # for the draft tokens of the step being planned
    verified: dict[int, BlockId] = field(default_factory=dict)  # the slots that its step with drafts wrote, by position


class StateManager:
    """Plans which slots each step reads and writes. A snapshot for which no slot is available is not taken."""

    def __init__(self, pool: BlockPool, prefixes: PrefixRules, block_size: int, enable_caching: bool) -> None:
        self._pool, self._prefixes, self._block_size = pool, prefixes, block_size
        self._enable_caching = enable_caching
        self._interval = SNAPSHOT_BLOCKS * block_size
        self._branch_points = BranchPoints()
        self._prefilling: dict[RequestState, None] = {}  # the requests that have snapshots `to_take`
        self._running: set[RequestState] = set()
        self._disposable: set[BlockKey] = set()  # the snapshots of running answers that no other request has wanted

    def note_arrival(self, hashes: Sequence[BlockHash], num_prompt_tokens: int, hit: int) -> None:
        """Notes a new request. If it branches off an earlier prompt beyond its `hit`, a snapshot is wanted there."""
        if not self._enable_caching:
            return
        if not (branch := self._branch_points.add(hashes[: self._prefixes.snapshot_before(num_prompt_tokens)], hit)):
            return
        for state in self._running:
            is_ahead = state.position < branch * self._block_size and branch <= max(state.kept, default=0)
            if is_ahead and branch not in state.kept and state.hashes[branch - 1] == hashes[branch - 1]:
                insort(state.to_take, branch)
                state.kept.append(branch)
                self._prefilling[state] = None

    def upcoming_snapshots(self) -> list[tuple[int, BlockHash]]:
        """The place and hash of the last block before each snapshot that a running request has yet to take."""
        return [(length - 1, state.hashes[length - 1]) for state in self._prefilling for length in state.to_take]

    def can_start(self, prefix: Sequence[BlockHash]) -> bool:
        """Whether there is a slot to work in, and one for the snapshot after `prefix` if that has to be loaded."""
        if prefix and (found := self._pool.find(self._prefixes.snapshot_key(prefix))) is not None:
            return self._pool.can_allocate(1, [found])
        return self._pool.can_allocate(2 if prefix else 1)

    def start(
        self, prefix: Sequence[BlockHash], hashes: Sequence[BlockHash], num_prompt_tokens: int, num_tokens: int
    ) -> tuple[RequestState, dict[BlockKey, BlockId]]:
        """Takes slots for a request that resumes after `prefix`. Also returns the slot that a load must fill."""
        pool, source, missing = self._pool, None, {}
        if prefix:
            self._disposable.discard(key := self._prefixes.snapshot_key(prefix))
            source = pool.find(key)
            [source] = pool.allocate(1) if source is None else pool.allocate(0, [source])
            missing = {key: source} if pool.find(key) is None else {}
        kept, to_take, next_pending = [], [], math.inf
        if self._enable_caching:
            ends = [self._prefixes.snapshot_before(each) for each in (num_prompt_tokens, num_tokens)]
            wanted = {*ends, *self._branch_points.wanted(hashes[: ends[0]])}
            to_take = sorted(each for each in wanted if len(prefix) < each <= len(hashes))
            kept = list({min(ends[0], len(prefix)), len(prefix), *to_take} - {0})
            next_pending = max(len(prefix), *ends) * self._block_size + self._interval
        [working] = pool.allocate(1)
        state = RequestState(hashes, working, source, len(prefix) * self._block_size, to_take, kept, next_pending)
        self._running.add(state)
        if to_take:
            self._prefilling[state] = None
        return state, missing

    def can_reserve(self, state: RequestState, start: int, count: int) -> bool:
        """Whether `count` draft tokens after the token at `start` can each have a slot."""
        self._resolve_drafts(state, start)
        spare = SNAPSHOTS_PER_REQUEST * len(self._running) if self._enable_caching else 1  # for a newcomer
        return self._pool.can_allocate(count, spare=spare)

    @property
    def has_drafts(self) -> bool:
        """Whether draft tokens hold slots, which their request's next step gives back."""
        return any(state.verified for state in self._running)

    def reserve(self, state: RequestState, count: int) -> None:
        state.reserved = self._pool.allocate(count)

    def plan(self, chunks: Iterable[tuple[RequestState, int, int]]) -> StateSlots:
        """The slots of a step. Each chunk is a request's state, and the positions of the chunk's start and end."""
        sources, rows, targets = slots = StateSlots([], [], [])
        released: list[BlockId] = []  # only at the end, since no chunk may write a slot that another uses
        row = 0
        for state, start, end in chunks:
            if state.verified:
                self._resolve_drafts(state, start)
            sources.append(source := state.current)
            if state.reserved:
                stored = state.verified = dict(enumerate([*state.reserved, state.working], start + 1))
                state.reserved = []
            elif state.to_take or end >= state.next_pending:
                stored = self._take_snapshots(state, end, released)
                stored.setdefault(end, state.working)
            else:
                stored = {end: state.working}
            rows += [row + position - start - 1 for position in stored]
            targets += stored.values()
            row += end - start
            if source != state.working and source is not None:
                released.append(source)
            self._move_to(state, end, stored[end])
        self._pool.free(released[::-1])
        return slots

    def cache_pending(self, state: RequestState, hashes: Sequence[BlockHash], num_hashed_blocks: int) -> None:
        """Makes the `pending` snapshot the latest, if the request has gone far enough beyond it."""
        if state.pending and num_hashed_blocks >= (length := state.pending[0]) + SLACK_BLOCKS:
            slot, key, state.pending = state.pending[1], self._prefixes.snapshot_key(hashes, length), None
            if self._pool.find(key) is None:
                self._disposable.add(key)
            self._pool.cache_block(slot, key)
            self._pool.free([slot])
            state.latest, state.outdated = key, state.latest
            # A long answer must not age its prompt's snapshot out of the cache, since the next turn may need that one.
            self._pool.touch(self._kept_keys(state, len(state.hashes)))

    def snapshots(self, state: RequestState, length: int) -> list[BlockKey]:
        """The keys of the snapshots worth keeping within a request's first `length` blocks, the longest first."""
        kept = self._kept_keys(state, length)
        return [state.latest, *kept] if state.latest else kept

    def free(self, state: RequestState) -> None:
        """Takes back a request's slots. Its `snapshots` stay cached, and count as just used."""
        held = {state.working, *state.reserved, *state.verified.values()}
        self._pool.free(list(held))
        if state.current != state.working and state.current is not None:
            self._pool.free([state.current])
        if state.pending:
            self._pool.free([state.pending[1]])
        self._drop_outdated(state)
        self._disposable.discard(state.latest or b"")
        self._pool.touch(self.snapshots(state, len(state.hashes)))
        self._running.remove(state)
        self._prefilling.pop(state, None)

    def _kept_keys(self, state: RequestState, length: int) -> list[BlockKey]:
        lengths = sorted([each for each in state.kept if each <= length], reverse=True)
        return [self._prefixes.snapshot_key(state.hashes, each) for each in lengths]

    def _take_snapshots(self, state: RequestState, end: int, released: list[BlockId]) -> dict[int, BlockId]:
        """The slots for the snapshots up to the position `end`, by position."""
        pool, stored = self._pool, {}
        while state.to_take and (position := state.to_take[0] * self._block_size) <= end:
            key = self._prefixes.snapshot_key(state.hashes, length := state.to_take.pop(0))
            self._disposable.discard(key)
            if pool.find(key) is None and pool.available:
                [stored[position]] = pool.allocate(1)
                pool.cache_block(stored[position], key)
                released.append(stored[position])
            if pool.find(key) is not None:
                self._branch_points.note_snapshot(state.hashes[length - 1])
        if not state.to_take:
            self._prefilling.pop(state, None)
        if end >= state.next_pending:
            position = self._prepare_pending(state, end)
            if pool.available:
                [stored[position]] = pool.allocate(1)
                state.pending = position // self._block_size, stored[position]
        return stored

    def _resolve_drafts(self, state: RequestState, position: int) -> None:
        """After a step with drafts, keeps the state at `position`, where the accepted ones end, and frees the rest."""
        if not (stored := state.verified):
            return
        slots, state.verified = set(stored.values()), {}
        if position >= state.next_pending:
            at = self._prepare_pending(state, position)
            state.pending = at // self._block_size, stored[at]
            slots.remove(stored[at])
        state.working = stored[position] if stored[position] in slots else min(slots)
        self._pool.free(list(slots - {state.working}))
        self._move_to(state, position, stored[position])

    def _prepare_pending(self, state: RequestState, end: int) -> int:
        """Prepares for a new `pending` snapshot, and returns its position: the last that is not beyond `end`."""
        self._drop_outdated(state)
        if state.pending:  # draft tokens have carried the request past it in one step
            self._pool.free([state.pending[1]])
            state.pending = None
        position = end - end % self._interval
        state.next_pending = position + self._interval
        return position

    def _move_to(self, state: RequestState, position: int, slot: BlockId) -> None:
        state.position, state.current = position, slot
        if slot != state.working:
            self._pool.allocate(0, [slot])

    def _drop_outdated(self, state: RequestState) -> None:
        key, state.outdated = state.outdated, None
        if key is not None and key in self._disposable:
            self._disposable.remove(key)
            if (slot := self._pool.find(key)) is not None:
                self._pool.discard([slot])
