"""The fleet as columns with a row for each worker, so that a placement does not loop over workers."""

import math
from collections.abc import Iterable, Set
from functools import reduce
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..protocol.adapter import AdapterId
from ..protocol.routing import TIERS, Occupancy, Rates, WorkerId, WorkerInfo

Row: TypeAlias = int
Column: TypeAlias = NDArray[np.float64]
Mask: TypeAlias = NDArray[np.bool_]


def count_true(mask: Mask) -> int:
    """How many rows of a mask are True.

    On a few rows this, `least` and `greatest` take a fraction of the time of NumPy's `any`, `min` and `max`.
    """
    return int(np.count_nonzero(mask))


def least(column: Column) -> float:
    return column.item(column.argmin())


def greatest(column: Column) -> float:
    return column.item(column.argmax())


class WorkerTable:
    """The registry's and the load tracker's data, as one NumPy column for each field and one row for each worker.

    A free row has no worker, and is not ready.
    """

    def __init__(self) -> None:
        self.rows: dict[WorkerId, Row] = {}
        self.worker = np.empty(0, object)
        self.kv_key = np.empty(0, object)  # None until it has a card
        self.ready = np.empty(0, bool)
        self.is_prefill = np.empty(0, bool)  # it is in the prefill pool
        self.reuses_prefixes = np.empty(0, bool)  # a prefix that it has computed saves it work
        self.serves_kv = np.empty(0, bool)  # it answers fetches
        self.block_size = np.empty(0)
        self.max_model_len = np.empty(0)
        self.max_step_tokens = np.empty(0)
        self.max_lora_rank = np.empty(0)  # 0 if it runs no adapters
        self.free_adapter_slots = np.empty(0)  # those that no request holds
        self.requests = np.empty(0)  # running, waiting and in transit
        self.free_slots = np.empty(0)  # requests that it could start at once; if negative, how many wait
        self.full = np.empty(0, bool)  # it would refuse a new request from a tenant that has its share there
        self.room = np.empty(0)  # how many requests it holds when its queue is just full
        self.tenants_weight = np.empty(0)  # the sum over the tenants that have requests there
        self.queued_tokens = np.empty(0)  # prompt tokens that it has yet to compute for its requests
        self.moving_tokens = np.empty(0)  # of those, how many should come from a tier or a peer instead
        self.free_tokens = np.empty(0)  # the KV that no sequence holds; infinite if any length would fit
        self.outgoing_tokens = np.empty(0)  # of KV that others may be fetching from it now
        self.last_placement = np.empty(0)  # higher is more recent
        self.prefill_tokens_per_s = np.empty(0)  # NaN until measured, so that no fetch or handover seems to pay
        self.prefill_fixed_s = np.empty(0)
        self.decode_step_s = np.empty(0)
        self.fetch_tokens_per_s = np.empty(0)  # NaN until measured
        self.tier_tokens_per_s = {tier: np.empty(0) for tier in TIERS}  # NaN until measured
        self._blocks_address = np.empty(0, object)
        self._unreachable: dict[Row, list[str]] = {}  # only of the workers that report such peers
        self._slots = np.empty(0)
        self._adapter_slots = np.empty(0)
        self._adapters: dict[Row, Set[AdapterId]] = {}
        self._rows_with: dict[AdapterId, set[Row]] = {}  # the inverse of `_adapters`
        self._max_waiting = np.empty(0)
        self._max_held_tokens = np.empty(0)  # by one sequence; finite if every cache group has a window
        self._model = np.empty(0, np.int64)  # this and the next are hashes, which compare faster than strings
        self._kv_key_hash = np.empty(0, np.int64)

    def __len__(self) -> int:
        return len(self.worker)

    def serving(self, model: str, kv_keys: Iterable[str]) -> Mask:
        """A mask of the workers of this model whose `kv_key` is one of `kv_keys`."""
        keyed = reduce(np.logical_or, (self._kv_key_hash == hash(key) for key in kv_keys), False)
        serving: Mask = (self._model == hash(model)) & keyed
        return serving

    def kv_compatible(self, row: Row) -> Mask:
        """A mask of the workers that can use the KV of the worker in `row`."""
        kv_compatible: Mask = self._kv_key_hash == self._kv_key_hash[row]
        return kv_compatible

    def can_fetch_from(self, peer: Row) -> Mask:
        """A mask of the workers that can use the KV of the worker in `peer`, and have not found it unreachable."""
        able, address = self.kv_compatible(peer), self._blocks_address[peer]
        for row, addresses in self._unreachable.items():
            if address in addresses:
                able[row] = False
        return able

    def sources_for(self, row: Row) -> Mask:
        """A mask of the workers from which the worker in `row` can fetch."""
        sources = self.serves_kv & self.kv_compatible(row)
        for address in self._unreachable.get(row, ()):
            sources &= self._blocks_address != address
        return sources

    def with_adapter(self, adapter: AdapterId) -> Mask:
        """A mask of the workers that have this adapter on their devices, or have been sent a request for it."""
        mask = np.zeros(len(self), bool)
        mask[list(self._rows_with.get(adapter, ()))] = True
        return mask

    def upsert(self, info: WorkerInfo) -> Row:
        """Writes a worker's description into its row, taking a free row if the worker is new. Returns the row."""
        if info.id not in self.rows:
            self.rows[info.id] = self._free_row()
        row, card = self.rows[info.id], info.card
        self.worker[row], self._model[row] = info.id, hash(info.model)
        self.kv_key[row] = kv_key = card.kv_key if card else None
        self._kv_key_hash[row] = hash(kv_key)
        self.ready[row] = card is not None and info.state == "ready"
        self.is_prefill[row] = info.role == "prefill"
        self.reuses_prefixes[row] = card is not None and card.shares_blocks
        self.serves_kv[row] = self.reuses_prefixes[row] and info.blocks_address is not None
        self._blocks_address[row] = info.blocks_address
        self.block_size[row] = card.block_size if card else 0
        self.max_model_len[row] = card.max_model_len if card else 0
        self.max_step_tokens[row] = info.max_step_tokens or math.inf
        self._slots[row] = card.max_num_seqs if card else 0
        lora = card.lora if card else None
        self._adapter_slots[row], self.max_lora_rank[row] = (lora.slots, lora.max_rank) if lora else (0, 0)
        self._max_waiting[row] = info.max_waiting or math.inf
        self._max_held_tokens[row] = max(each or math.inf for each in card.windows) if card else math.inf
        return row

    def remove(self, worker: WorkerId) -> None:
        row = self.rows.pop(worker)
        self.worker[row], self.ready[row] = None, False
        self.set_adapters(row, Occupancy(), set())
        self._unreachable.pop(row, None)

    def set_load(self, row: Row, reported: Occupancy, reserved_requests: int, reserved_tokens: int) -> None:
        self.requests[row] = requests = reported.running + reported.waiting + reserved_requests
        # If requests are waiting, no slot counts as free: either blocks are short, or those requests will take it.
        slots = reported.running if reported.waiting else self._slots.item(row)
        self.free_slots[row] = slots - requests
        self.room[row] = room = slots + self._max_waiting.item(row)
        self.full[row] = requests >= room
        self.queued_tokens[row] = reported.queued_tokens + reserved_tokens
        free_tokens = (reported.blocks_total - reported.blocks_in_use) * self.block_size.item(row)
        self.free_tokens[row] = math.inf if free_tokens > self._max_held_tokens.item(row) else free_tokens

    def set_adapters(self, row: Row, reported: Occupancy, reserved: Set[AdapterId]) -> None:
        """Records a worker's adapters. `reserved` are those of the requests that are on their way to it."""
        before, now = self._adapters.get(row, frozenset()), {*reported.adapters, *reserved}
        taken = reported.adapter_slots_in_use + len(now) - len(reported.adapters)
        self._adapters[row], self.free_adapter_slots[row] = now, self._adapter_slots.item(row) - taken
        for adapter in now - before:
            self._rows_with.setdefault(adapter, set()).add(row)
        for adapter in before - now:
            self._rows_with[adapter].remove(row)
            if not self._rows_with[adapter]:
                del self._rows_with[adapter]

    def set_rates(self, row: Row, rates: Rates) -> None:
        self.prefill_tokens_per_s[row] = rates.prefill_tokens_per_s or math.nan
        self.prefill_fixed_s[row] = rates.prefill_fixed_s
        self.decode_step_s[row] = rates.decode_step_s or 0
        self.fetch_tokens_per_s[row] = rates.fetch_tokens_per_s or math.nan
        for tier, column in self.tier_tokens_per_s.items():
            column[row] = rates.tier_tokens_per_s.get(tier) or math.nan
        if rates.unreachable:
            self._unreachable[row] = rates.unreachable
        else:
            self._unreachable.pop(row, None)

    def _free_row(self) -> Row:
        """Returns a cleared row with no worker, and grows every column by one if there is none."""
        if len(self.rows) == len(self):
            for name, column in vars(self).items():
                if isinstance(column, np.ndarray):
                    setattr(self, name, np.append(column, np.zeros(1, column.dtype)))
            self.tier_tokens_per_s = {tier: np.append(column, 0) for tier, column in self.tier_tokens_per_s.items()}
            self.worker[-1] = None
        row: Row = self.worker.tolist().index(None)
        self.outgoing_tokens[row] = self.last_placement[row] = 0
        self.set_rates(row, Rates())
        return row
