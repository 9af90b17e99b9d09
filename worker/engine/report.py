"""What the engine's thread tells the server's thread after each step."""

from collections.abc import Callable
from typing import TypeAlias

from msgspec import Struct

from ...protocol.blocks import BlockHash
from ...protocol.generation import AttemptId, Delta
from ...protocol.routing import Occupancy
from .transfers import KVLoadRequest, WrittenPrefix

OnStart: TypeAlias = Callable[["Report"], object]
"""Is given a report with no deltas before a step that starts new work, since that may take seconds."""


class Report(Struct, frozen=True):
    """What one turn of the loop changed."""

    deltas: list[Delta]
    arrived: list[AttemptId]
    prefilling: list[AttemptId]
    occupancy: Occupancy
    loads: list[KVLoadRequest] = []
    stored: list[BlockHash] = []
    removed: list[BlockHash] = []
    begun_s: dict[AttemptId, float] = {}  # when the first step of each was launched, by `time.monotonic`
    saves: list[WrittenPrefix] = []
