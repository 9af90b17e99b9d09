"""What a client keeps of each request. Times are in seconds from the start of the stage, which all clients share."""

import itertools

from msgspec import Struct


class Record(Struct, frozen=True):
    """One request's timings. Latencies count from `due_s`, so a request that is sent late does not look fast."""

    client: int
    session: int
    turn: int
    due_s: float
    late_s: float  # of the wait before it was sent, the part that was the client's own fault
    ended_s: float
    failure: str | None = None
    arrivals_s: list[float] = []  # of the events that had text
    prompt_tokens: int | None = None
    output_tokens: int = 0
    cached_tokens: int | None = None

    @property
    def ttft_s(self) -> float:
        """The time to the first text. For an answer with no text, such as half a character, the time to its end."""
        return (self.arrivals_s[0] if self.arrivals_s else self.ended_s) - self.due_s

    @property
    def e2el_s(self) -> float:
        return self.ended_s - self.due_s

    @property
    def tpot_s(self) -> float | None:
        return (self.e2el_s - self.ttft_s) / (self.output_tokens - 1) if self.output_tokens > 1 else None

    @property
    def gaps_s(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self.arrivals_s)]


class Host(Struct, frozen=True):
    """Where a client runs."""

    host: str
    pid: int


class ClientReport(Struct, frozen=True):
    """One client's CPU use and clock error in one stage. A client that was lost has only the cause."""

    cpu_share: float | None = None
    clock_error_ms: float | None = None  # the most that its start may have been from the others'
    lost: str | None = None
