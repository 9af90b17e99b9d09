"""Decides which adapters are on the device. It has no tensors or threads: `AdapterLoader` carries out its loads."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ...protocol.adapter import AdapterId
from ..kv_cache.manager import KVCacheManager
from .sequence import Sequence


class AdapterLoad(NamedTuple):
    slot: int
    adapter: AdapterId


@dataclass(eq=False, slots=True)
class _Slot:
    index: int
    adapter: AdapterId | None = None
    is_loading: bool = False
    is_unused: bool = False  # no sequence has run on it since it was loaded
    users: dict[Sequence, None] = field(default_factory=dict)  # the running sequences, oldest first
    last_step: int = -1  # it may be overwritten once this many steps have ended

    @property
    def tokens_left(self) -> int:
        """The most tokens that any of its sequences may yet generate, which bounds how long it stays in use."""
        return max((each.max_length - len(each.tokens) for each in self.users), default=0)


class AdapterSlots:
    """The places for adapters on the device. A sequence can run only while its adapter is in one.

    Other sequences pass one whose adapter is missing, so no step waits for a load. To keep the first such sequence from
    starving, one slot is *closed* for it: no new sequence starts on that slot, so it empties and can be loaded anew.
    """

    def __init__(self, count: int, kv_cache: KVCacheManager) -> None:
        """`kv_cache` counts the steps."""
        self._slots = [_Slot(index) for index in range(count)]
        self._kv_cache = kv_cache
        self._by_adapter: dict[AdapterId | None, _Slot] = {}
        self._closed: _Slot | None = None
        self._loads: list[AdapterLoad] = []

    def __len__(self) -> int:
        return len(self._slots)

    @property
    def adapters(self) -> tuple[AdapterId, ...]:
        return tuple(slot.adapter for slot in self._slots if slot.adapter)

    @property
    def num_in_use(self) -> int:
        return sum(bool(slot.users) or slot.is_loading for slot in self._slots)

    def is_ready_for(self, sequence: Sequence) -> bool:
        """Whether a waiting sequence may be admitted, as far as its adapter goes."""
        if (adapter := sequence.request.prompt.adapter) is None:
            return True
        slot = self._by_adapter.get(adapter)
        return slot is not None and not slot.is_loading and slot is not self._closed

    def acquire(self, sequence: Sequence) -> int | None:
        """Notes that a sequence has been admitted, and returns its adapter's slot."""
        if (slot := self._by_adapter.get(sequence.request.prompt.adapter)) is None:
            return None
        slot.users[sequence] = None
        slot.is_unused = False
        return slot.index

    def release(self, sequence: Sequence) -> None:
        if slot := self._by_adapter.get(sequence.request.prompt.adapter):
            del slot.users[sequence]
            slot.last_step = self._kv_cache.steps_launched

    def plan(
        self,
        waiting: Iterable[Sequence],
        displaceable: Callable[[Sequence], Iterable[Sequence]],
        preempt: Callable[[Sequence], None],
    ) -> None:
        """Finds slots for the adapters of the `waiting` sequences, which come in the order of service.

        `displaceable` gives the running sequences that may be preempted for a waiting one. If that covers all the users
        of a slot, they are preempted at once.
        """
        self._closed, first_waiting = None, dict[AdapterId, Sequence]()
        for sequence in waiting:
            if (adapter := sequence.request.prompt.adapter) is not None:
                first_waiting.setdefault(adapter, sequence)
        ahead: set[AdapterId] = set()
        for adapter, sequence in first_waiting.items():
            ahead.add(adapter)
            if adapter in self._by_adapter:
                continue
            if not (candidates := [each for each in self._slots if _may_change(each, ahead, first_waiting)]):
                return
            owing = set(displaceable(sequence) if all(each.users for each in candidates) else ())
            slot = min(candidates, key=lambda each: _cost(each, owing, first_waiting))
            if slot.users.keys() <= owing:
                for user in reversed(list(slot.users)):
                    preempt(user)
            if slot.users or slot.last_step > self._kv_cache.steps_ended:
                self._closed = slot
                return
            self._by_adapter.pop(slot.adapter, None)
            self._by_adapter[adapter], slot.adapter, slot.is_loading, slot.is_unused = slot, adapter, True, True
            self._loads.append(AdapterLoad(slot.index, adapter))

    def take_loads(self) -> list[AdapterLoad]:
        """The loads to start. No step reads a slot until `end_load` has been called for it."""
        loads, self._loads = self._loads, []
        return loads

    def end_load(self, load: AdapterLoad, succeeded: bool) -> None:
        slot = self._slots[load.slot]
        slot.is_loading = False
        if not succeeded:
            del self._by_adapter[load.adapter]
            slot.adapter, slot.last_step = None, -1


def _may_change(slot: _Slot, ahead: Collection[AdapterId], wanted: Collection[AdapterId]) -> bool:
    """Whether a slot may be given another adapter.

    It may not if a sequence further ahead in the queue needs its present one. Nor may it if that one is still wanted
    and has not run since it was loaded, or two adapters could evict each other for ever.
    """
    return not (slot.is_loading or slot.adapter in ahead or (slot.is_unused and slot.adapter in wanted))


def _cost(slot: _Slot, owing: set[Sequence], wanted: Collection[AdapterId]) -> tuple[bool, int, bool, int]:
    """Ranks slots for eviction: the soonest free, then one that nobody waits for, then the least recently used."""
    return not slot.users.keys() <= owing, slot.tokens_left, slot.adapter in wanted, slot.last_step
