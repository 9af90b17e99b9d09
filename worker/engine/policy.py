"""Decides which waiting sequence is served next, and which running one is preempted."""

from collections import deque
from collections.abc import Iterator, Reversible
from itertools import takewhile

from .sequence import Sequence


class FcfsPolicy:
    """The queue of waiting sequences: first come, first served. Iterating gives them in the order of service."""

    def __init__(self) -> None:
        self._waiting: deque[Sequence] = deque()

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._waiting)

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, sequence: Sequence) -> None:
        """Queues an arrival. One that resumes a stream goes before any that has not begun: its client is reading."""
        if sequence.num_output_tokens:
            begun = sum(1 for _ in takewhile(lambda each: each.num_output_tokens, self._waiting))
            self._waiting.insert(begun, sequence)
        else:
            self._waiting.append(sequence)

    def requeue(self, preempted: Sequence) -> None:
        self._waiting.appendleft(preempted)

    def remove(self, sequence: Sequence) -> None:
        self._waiting.remove(sequence)

    def choose_preempted(self, running: Reversible[Sequence]) -> Sequence:
        """The newest of the `running`, which come oldest first. So the oldest always makes progress."""
        return next(reversed(running))
