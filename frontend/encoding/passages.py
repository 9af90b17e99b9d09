"""Turns a request's texts into passages that fit the model, and groups those into orders for the workers."""

from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta, Struct

from ...protocol.generation import Encode, Passage
from ...protocol.routing import ModelCard
from ..errors import InputTooLong, InvalidRequest
from ..model import EncodingModel
from ..prompts import check_chars

MAX_INPUTS = 2048

ORDER_PASSAGES = 64
ORDER_TOKENS = 8192
"""A large request is several orders, so that it spreads over the workers, and a crash repeats little of it."""


class Truncation(Struct, frozen=True, kw_only=True):
    """TEI's way to ask for it, and vLLM's."""

    truncate: bool = False
    truncation_direction: Literal["Right", "right"] = "Right"
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, description="-1 is the most that the model takes.")] = 0


class Fitter:
    """Frames texts with the model's special tokens. What is too long is cut at its end, or else refused."""

    def __init__(self, model: EncodingModel, card: ModelCard, truncation: Truncation) -> None:
        self._model = model
        self._cuts = truncation.truncate or truncation.truncate_prompt_tokens != 0
        asked = truncation.truncate_prompt_tokens
        self._limit = min(asked, card.max_model_len) if asked > 0 else card.max_model_len

    def tokenize(self, text: str, field: str) -> list[int]:
        """With no special tokens. Of a huge text, only enough to overflow."""
        tokenizer, text = self._model.tokenizer, text.lower() if self._model.pipeline.lower_case else text
        head = text[: (self._limit + 1) * tokenizer.longest_token_chars * 2]
        tokens = tokenizer.encode(head)
        if head == text or len(tokens) > self._limit:
            return tokens
        # The head was not enough: WordPiece makes no token of whitespace, and a single one of a word that is too long.
        check_chars(len(text), field)
        return tokenizer.encode(text)

    def ids(self, tokens: list[int], field: str) -> Passage:
        return self._checked(Passage(tokens[: self._limit] if self._cuts else tokens), field)

    def text(self, text: str, field: str) -> Passage:
        tokens, tokenizer = self.tokenize(self._model.pipeline.prompt + text, field), self._model.tokenizer
        if self._cuts:
            tokens = tokens[: self._room(tokenizer.opening, tokenizer.closing)]
        return self._checked(Passage([*tokenizer.opening, *tokens, *tokenizer.closing]), field)

    def pair(self, first: list[int], text: str, field: str) -> Passage:
        """A query's tokens and a document's text. The longer of the two is cut first."""
        second, frame = self.tokenize(text, field), self._model.tokenizer.pair_frame
        if self._cuts:
            room = self._room(frame.opening, frame.between, frame.closing)
            half = (room + (len(first) > len(second))) // 2
            first = first[: max(half, room - len(second))]
            second = second[: room - len(first)]
        head = [*frame.opening, *first, *frame.between]
        start = None if frame.second_segment is None else len(head) + frame.second_segment
        return self._checked(Passage([*head, *second, *frame.closing], start), field)

    def _room(self, *frames: list[int]) -> int:
        if (room := self._limit - sum(map(len, frames))) < 1:
            field = "truncate_prompt_tokens"
            raise InvalidRequest(f"A limit of {self._limit} leaves no room for text. Raise `{field}`.", field)
        return room

    def _checked(self, passage: Passage, field: str) -> Passage:
        if not passage.tokens:
            raise InvalidRequest(f"`{field}` has no tokens. It needs at least one.", field)
        if len(passage.tokens) > self._limit:
            raise InputTooLong(self._limit, len(passage.tokens), field)
        return passage


def make_orders(passages: list[Passage]) -> Iterator[tuple[list[int], Encode]]:
    """Each order has passages of like length, and comes with their places in the request."""
    places: list[int] = []
    for place in sorted(range(len(passages)), key=lambda place: len(passages[place].tokens)):
        if places and (len(places) == ORDER_PASSAGES or len(places) * len(passages[place].tokens) >= ORDER_TOKENS):
            yield places, Encode(0, [passages[each] for each in places])
            places = []
        places.append(place)
    yield places, Encode(0, [passages[each] for each in places])
