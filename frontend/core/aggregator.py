"""Folds a stream of events into a whole answer, so that streamed and non-streamed responses cannot disagree."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from msgspec import Struct, msgpack
from msgspec.structs import replace

from .events import (
    Arguments,
    ContentDelta,
    Event,
    Finish,
    PromptDetails,
    PromptFacts,
    Reasoning,
    ScoredToken,
    Text,
    ToolCall,
    Usage,
)

BATCH_LENGTH = 64
"""A choice's pieces of text are joined, and its tokens are packed, whenever this many have gathered."""


class Completed(Struct, frozen=True):
    """One finished choice, with all its content."""

    parts: list[ContentDelta]  # in the order generated; each call has all its arguments
    tokens: Collection[ScoredToken]
    finish: Finish
    prompt: PromptFacts | None = None

    @property
    def text(self) -> Text:
        content = "".join(part.text for part in self.parts if isinstance(part, Text))
        return Text(self.finish.choice, content, self.tokens or None)

    @property
    def reasoning(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Reasoning))

    @property
    def calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]


class Answer(Struct, frozen=True):
    """The whole answer to a request, for a response that is not streamed."""

    choices: list[Completed]  # in the order of their indices
    usage: Usage


class Aggregator:
    """Folds a request's events as they come, and keeps them in less memory than their JSON will take."""

    def __init__(self) -> None:
        self.answer: Answer | None = None  # set by the request's last event
        self._open: dict[int, _OpenChoice] = defaultdict(_OpenChoice)
        self._completed: dict[int, Completed] = {}

    def add(self, events: Iterable[Event]) -> None:
        for event in events:
            match event:
                case Text():
                    if event.tokens:
                        self._open[event.choice].tokens.extend(event.tokens)
                    if event.text:
                        self._open[event.choice].add(Text(event.choice, event.text))
                case Reasoning() | ToolCall() | Arguments():
                    self._open[event.choice].add(event)
                case PromptDetails():
                    self._open[event.choice].prompt = event.facts
                case Finish():
                    self._completed[event.choice] = self._open[event.choice].complete(event)
                    del self._open[event.choice]
                case Usage():
                    self.answer = Answer([self._completed[each] for each in sorted(self._completed)], event)


class _OpenChoice:
    """The content, tokens and prompt details of a choice that has not finished."""

    def __init__(self) -> None:
        self.tokens = _PackedTokens()
        self.prompt: PromptFacts | None = None
        self._joined: list[ContentDelta] = []
        self._recent: list[ContentDelta] = []

    def add(self, piece: ContentDelta) -> None:
        self._recent.append(piece)
        if len(self._recent) >= BATCH_LENGTH:
            self._joined += join(self._recent)
            self._recent = []

    def complete(self, finish: Finish) -> Completed:
        return Completed(join(self._joined + self._recent), self.tokens, finish, self.prompt)


class _PackedTokens(Collection[ScoredToken]):
    """A choice's tokens. All but the latest few are kept as msgpack, and become objects only while they are read."""

    def __init__(self) -> None:
        self._batches: list[bytes] = []
        self._recent: list[ScoredToken] = []  # never empty while there are batches

    def extend(self, tokens: Iterable[ScoredToken]) -> None:
        for token in tokens:
            if len(self._recent) == BATCH_LENGTH:
                rows = [(each.decoded.token, each.offset, each.logprob, each.packed_top) for each in self._recent]
                self._batches.append(msgpack.encode(rows))
                self._recent = []
            self._recent.append(token)

    def __len__(self) -> int:
        return BATCH_LENGTH * len(self._batches) + len(self._recent)

    def __iter__(self) -> Iterator[ScoredToken]:
        for batch in self._batches:
            decode = self._recent[0].decode
            for token, offset, logprob, packed_top in msgpack.decode(batch):
                yield ScoredToken(decode(token), offset, logprob, packed_top, decode)
        yield from self._recent

    def __contains__(self, token: object) -> bool:
        return any(each == token for each in self)


def part_of(piece: ContentDelta) -> object:
    """A key for grouping deltas: adjacent deltas with equal keys belong to one text, reasoning or tool call."""
    return piece.index if isinstance(piece, ToolCall | Arguments) else type(piece)


def join(pieces: Iterable[ContentDelta]) -> list[ContentDelta]:
    """Merges one choice's adjacent deltas, so that each text, reasoning or tool call is a single delta."""
    runs = [list(run) for _, run in itertools.groupby(pieces, part_of)]
    return [replace(run[0], text="".join(piece.text for piece in run)) for run in runs]
