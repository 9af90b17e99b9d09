"""Guesses a sequence's next tokens from its earlier ones, and decides which guesses are worth a row in a step.

A guess is only ever compared with a draw, so a wrong one costs time and nothing else.
"""

from collections.abc import Iterator, Mapping
from itertools import count, islice, pairwise
from typing import NamedTuple, TypeVar

Key = TypeVar("Key")

_FIXED_ROWS = 4  # a step takes about as long as this many rows, for reading the weights, and then its own rows
_LONG_MATCH = 8  # longer ones are not told apart
_LEARNING_RATE = 1 / 8


class DraftToken(NamedTuple):
    token: int
    chance: float  # that it is right, and all those before it too


class NgramProposer:
    """Finds where the sequence's last two tokens have come up before, and follows the text from there while it matches.

    It checks its first guess against every new token, whether or not that guess was given a row. So it learns how
    far to trust itself, and when to begin again, at no cost to the model. A token takes the same time at any length.
    """

    def __init__(self, tokens: list[int]) -> None:
        """Its owner goes on appending to `tokens`."""
        self._tokens = tokens
        self._places: dict[tuple[int, ...], int] = dict(zip(pairwise(tokens[:-1]), count(2)))  # after a pair's latest
        self._chances = [matched / (matched + 4) for matched in range(_LONG_MATCH + 1)]  # of a hit, by `_matched`
        self._source = 0  # the place of the next guess
        self._matched = 0  # how many tokens before that place are the same as the last ones seen
        self._seen = len(tokens)
        self._look_back()

    def guesses(self) -> Iterator[DraftToken]:
        """It has none, or no end of them."""
        while self._seen < len(self._tokens):
            self._see_next()
        chance, period = 1.0, self._seen - self._source
        for ahead in count() if self._matched else ():
            chance *= self._chances[min(self._matched + ahead, _LONG_MATCH)]
            yield DraftToken(self._tokens[self._source + ahead % period], chance)

    def _see_next(self) -> None:
        if matched := self._matched:
            hit = self._tokens[self._source] == self._tokens[self._seen]
            self._chances[matched] += _LEARNING_RATE * (hit - self._chances[matched])
            self._source, self._matched = self._source + 1, min(matched + 1, _LONG_MATCH) if hit else 0
        self._seen += 1
        self._look_back()

    def _look_back(self) -> None:
        """Notes the last pair, and takes up its earlier occurrence if there is no match to follow."""
        tokens, seen = self._tokens, self._seen
        pair = tuple(tokens[max(seen - 2, 0) : seen])
        if not self._matched and (source := self._places.get(pair)):
            reach = min(source, _LONG_MATCH)
            differences = (back for back in range(reach) if tokens[source - 1 - back] != tokens[seen - 1 - back])
            self._source, self._matched = source, next(differences, reach)
        self._places[pair] = seen


def allot(offers: Mapping[Key, Iterator[DraftToken]], most_rows: int) -> dict[Key, list[int]]:
    """Adds guesses to a step that has a row for each offer, likeliest first, while each should raise its rate."""
    rows = len(offers)
    guesses = [(key, guess) for key, offer in offers.items() for guess in islice(offer, most_rows - rows)]
    guesses.sort(key=lambda each: -each[1].chance)  # which keeps those of one sequence in order
    drafts: dict[Key, list[int]] = {}
    expected = float(rows)
    for key, (token, chance) in guesses[: most_rows - rows]:
        if chance <= expected / (_FIXED_ROWS + rows):
            break
        drafts.setdefault(key, []).append(token)
        expected, rows = expected + chance, rows + 1
    return drafts
