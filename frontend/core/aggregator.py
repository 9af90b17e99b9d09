"""Folds a stream of events into a whole answer, so that streamed and non-streamed responses cannot disagree."""

import itertools
from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from .events import Arguments, ContentDelta, Event, Finish, PromptDetails, Reasoning, ScoredToken, Text, ToolCall, Usage


class Completed(Struct, frozen=True):
    """One finished choice, with all its content."""

    parts: list[ContentDelta]  # in the order generated; each call has all its arguments
    tokens: list[ScoredToken]
    finish: Finish
    prompt: PromptDetails | None = None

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


def aggregate(events: Iterable[Event]) -> Answer:
    """Builds the answer from all of a request's events, the last of which must be its `Usage`."""
    pieces: dict[int, list[ContentDelta]] = defaultdict(list)
    tokens: dict[int, list[ScoredToken]] = defaultdict(list)
    finishes: dict[int, Finish] = {}
    prompts: dict[int, PromptDetails] = {}
    for event in events:
        match event:
            case Text():
                tokens[event.choice] += event.tokens or ()
                if event.text:
                    pieces[event.choice].append(Text(event.choice, event.text))
            case Reasoning() | ToolCall() | Arguments():
                pieces[event.choice].append(event)
            case PromptDetails():
                prompts[event.choice] = event
            case Finish():
                finishes[event.choice] = event
            case Usage():
                choices = [
                    Completed(join(pieces[each]), tokens[each], finishes[each], prompts.get(each))
                    for each in sorted(finishes)
                ]
                return Answer(choices, event)
    raise ValueError("The stream ended before its usage.")


def part_of(piece: ContentDelta) -> object:
    """A key for grouping deltas: adjacent deltas with equal keys belong to one text, reasoning or tool call."""
    return piece.index if isinstance(piece, ToolCall | Arguments) else type(piece)


def join(pieces: Iterable[ContentDelta]) -> list[ContentDelta]:
    """Merges one choice's adjacent deltas, so that each text, reasoning or tool call is a single delta."""
    runs = [list(run) for _, run in itertools.groupby(pieces, part_of)]
    return [replace(run[0], text="".join(piece.text for piece in run)) for run in runs]
