"""The settings of a replay. Every command imports this module, so it imports little."""

from enum import StrEnum

from msgspec import Struct

from ...protocol.routing import Disaggregate
from ...worker.runner.simulated_timing import Timing


class PolicyName(StrEnum):
    DEFAULT = "default"
    ROUND_ROBIN = "round-robin"
    LEAST_LOADED = "least-loaded"
    DYNAMO = "dynamo"


class Setup(Struct, frozen=True):
    """The simulated fleet, and the speed at which the trace is played to it."""

    workers: int = 8
    prefill_workers: int = 0  # in addition to `workers`
    disaggregate: Disaggregate = "auto"
    speed: float = 1.0  # divides the gaps between arrivals
    timing: Timing = Timing()
    max_sequences: int = 256
    max_step_tokens: int = 8192
    host_tokens: int = 0  # of KV in each worker's host tier
