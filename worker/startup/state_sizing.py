"""Divides the cache of a model with recurrent layers between their states and the other layers' KV."""

import logging

from msgspec import Struct, structs

from ..engine.step import Limits
from ..machine import format_bytes
from ..settings import EngineSettings
from .sizing import KVNeeds, too_small

log = logging.getLogger(__name__)

LEAST_SLOTS = 3
"""One sequence needs a state slot to work in, the snapshot that it resumes from, and one that it takes."""

LEAST_SEQUENCES = 4
"""A default context is cut before it leaves the states room for fewer sequences than this."""

SLOTS_PER_SEQUENCE = 2
"""A running sequence holds at most this many state slots, but for those of draft tokens."""

TYPICAL_TOKENS, TYPICAL_SLOTS = 4096, 3
"""States and KV share the cache as they would in sequences of this length, each with a state and two snapshots."""

MOST_SLOTS_PER_SEQUENCE, MOST_SLOTS_FLOOR = 6, 256
"""There are at most this many state slots a sequence, or the floor if that is more. Most hold snapshots."""


class StateNeeds(Struct, frozen=True):
    """What a model's recurrent states take on one rank, from which their share of the cache follows."""

    slot_bytes: int
    least_slots: int  # a default context is cut to leave room for these, unless they would take over half the cache
    most_slots: int

    @classmethod
    def of(cls, slot_bytes: int, limits: Limits, is_context_fixed: bool) -> "StateNeeds":
        least = 0 if is_context_fixed else TYPICAL_SLOTS * min(LEAST_SEQUENCES, limits.sequences)
        most = max(MOST_SLOTS_PER_SEQUENCE * limits.sequences + limits.drafts, MOST_SLOTS_FLOOR)
        return cls(slot_bytes, max(least, LEAST_SLOTS), most)

    def fit(self, settings: EngineSettings, limits: Limits, kv: KVNeeds, budget_bytes: int) -> tuple[Limits, int]:
        """The limits with their state slots and no more sequences than those serve, and the bytes left for `kv`."""
        slots = self._slots(settings, kv, limits.model_len, budget_bytes)
        sequences = min(limits.sequences, sequences_for(slots))
        log.log(
            logging.WARNING if sequences < (settings.max_num_seqs or 0) else logging.INFO,
            "The KV cache holds %d recurrent states of %s, so up to %d sequences run at once.%s",
            slots,
            format_bytes(self.slot_bytes),
            sequences,
            " A larger cache allows more, and so may a lower --max-model-len." if sequences < limits.sequences else "",
        )
        return structs.replace(limits, state_slots=slots, sequences=sequences), budget_bytes - slots * self.slot_bytes

    def _slots(self, settings: EngineSettings, kv: KVNeeds, wanted: int, budget_bytes: int) -> int:
        """The states get `least_slots` first, and the KV one whole context next. The rest is shared as is typical."""
        if (needed := LEAST_SLOTS * self.slot_bytes + kv.context_bytes(settings.max_model_len or 2)) > budget_bytes:
            raise too_small(
                settings,
                f"A context of {settings.max_model_len or 2} tokens and {LEAST_SLOTS} recurrent states of "
                f"{format_bytes(self.slot_bytes)} need {format_bytes(needed)} of KV cache, and there is room for "
                f"{format_bytes(budget_bytes)}.",
                needed - budget_bytes,
            )
        typical_bytes = kv.context_bytes(min(TYPICAL_TOKENS, wanted)) + TYPICAL_SLOTS * self.slot_bytes
        balanced = min(TYPICAL_SLOTS * budget_bytes // typical_bytes, self.most_slots)
        beside_context = (budget_bytes - kv.context_bytes(wanted)) // self.slot_bytes
        least = min(self.least_slots, budget_bytes // 2 // self.slot_bytes, (budget_bytes - needed) // self.slot_bytes)
        return max(min(balanced, beside_context), least, LEAST_SLOTS)


def sequences_for(state_slots: int) -> int:
    """How many sequences may run at once, with a slot left for a snapshot."""
    return max((state_slots - 1) // SLOTS_PER_SEQUENCE, 1)
