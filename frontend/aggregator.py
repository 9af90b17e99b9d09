"""Folds a stream of events into a whole answer, so that the streamed and the whole form cannot disagree."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from .events import Event, Finish, Text, Usage


class Answer(Struct, frozen=True):
    choices: list[tuple[Text, Finish]]  # in the order of their indices
    usage: Usage


def aggregate(events: Iterable[Event]) -> Answer:
    texts: dict[int, list[Text]] = defaultdict(list)
    finishes: dict[int, Finish] = {}
    for event in events:
        match event:
            case Text():
                texts[event.choice].append(event)
            case Finish():
                finishes[event.choice] = event
            case Usage():
                return Answer([(_join(choice, texts[choice]), finishes[choice]) for choice in sorted(finishes)], event)
    raise ValueError("The stream ended before its usage.")


def _join(choice: int, pieces: list[Text]) -> Text:
    tokens = [token for piece in pieces for token in piece.tokens or ()]
    return Text(choice, "".join(piece.text for piece in pieces), tokens or None)
