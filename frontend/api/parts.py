"""The base of the writers that stream one choice as a series of parts: Anthropic's blocks, and Responses' items."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import msgspec

from ..core.aggregator import Aggregator, Answer, join, part_of
from ..core.events import ContentDelta, Event, Finish, Prefilled, PromptDetails, Text, Usage, UsageUpdate

Frame: TypeAlias = tuple[str, dict[str, Any]]
"""A server-sent event before it is encoded: its type, and its other members."""


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


class PartsWriter(ABC):
    """Groups a choice's events into parts, each a run of text, of reasoning or of one tool call.

    A subclass gives its dialect's frames for the start of the stream, for each part's opening, text and close, and for
    the end.
    """

    def __init__(self) -> None:
        self._aggregator = Aggregator()
        self._part: list[ContentDelta] = []  # the deltas of the open part
        self._index = 0  # the open part's index

    def stream(self, events: Sequence[Event]) -> Iterator[bytes]:
        self._aggregator.add(events)
        return (self._encode(frame) for event in events for frame in self._frames(event))

    def _encode(self, frame: Frame) -> bytes:
        kind, members = frame
        return b"event: %b\ndata: %b\n\n" % (kind.encode(), msgspec.json.encode({"type": kind, **members}))

    def _frames(self, event: Event) -> Iterator[Frame]:
        match event:
            case Prefilled():
                yield from self._begin(event)
            case Finish():
                yield from self._close_part(event)
            case Usage():
                assert self._aggregator.answer is not None
                yield from self._end(self._aggregator.answer)
            case Text(text="") | UsageUpdate() | PromptDetails():
                pass
            case _:
                if not self._part or part_of(event) != part_of(self._part[0]):
                    yield from self._close_part(None)
                    yield from self._open(event)
                self._part.append(event)
                if event.text:
                    yield from self._extend(self._part[0], event.text)

    def _close_part(self, finish: Finish | None) -> Iterator[Frame]:
        if self._part:
            yield from self._close(join(self._part)[0], finish)
            self._part = []
            self._index += 1

    @abstractmethod
    def _begin(self, prefilled: Prefilled) -> Iterator[Frame]: ...

    @abstractmethod
    def _open(self, first: ContentDelta) -> Iterator[Frame]: ...

    @abstractmethod
    def _extend(self, first: ContentDelta, text: str) -> Iterator[Frame]: ...

    @abstractmethod
    def _close(self, part: ContentDelta, finish: Finish | None) -> Iterator[Frame]:
        """The frames that close a part, given whole. `finish` is None for every part but the last."""

    @abstractmethod
    def _end(self, answer: Answer) -> Iterator[Frame]: ...
