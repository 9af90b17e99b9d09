"""Gives each running request a slot for its recurrent state, and keeps snapshots from which others can resume."""

from typing import NamedTuple

from .block_pool import BlockId


class StateSlots(NamedTuple):
    """Which slots a step reads and writes. `StateMetadata` has the rules that these keep."""

    sources: list[BlockId | None]  # by chunk: the slot with the state before its first token, or None for zeros
    rows: list[int]  # the step's rows, in rising order, after which a state is stored
    targets: list[BlockId]  # the slot for each of those
