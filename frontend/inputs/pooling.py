"""Turns a request's texts into passages that fit the model, and groups those into orders for the workers."""

from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta, Struct

from ...protocol.generation import PoolingInput, PoolingRequest
from ...protocol.model import ModelCard
from ..core.errors import InputTooLong, InvalidRequest
from ..core.prompts import check_chars
from .model import PoolingModel

MAX_INPUTS = 2048

MAX_BATCH_INPUTS = 64
MAX_BATCH_TOKENS = 8192
"""A large request is several orders, so that it spreads over the workers, and a crash repeats little of it."""


FOREIGN_IDS_ADVICE = " LangChain sends OpenAI's ids, unless it is given check_embedding_ctx_length=False."


class TextOptions(Struct, frozen=True, kw_only=True):
    """The fields that say how a request's texts become tokens, as TEI and vLLM name them."""

    prompt_name: Annotated[str, Meta(description="One of the checkpoint's prompts, to go before the text.")] | None = (
        None
    )
    truncate: bool = False
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, description="-1 is the most that the model takes.")] = 0
    truncation_direction: Literal["Left", "left", "Right", "right"] | None = None
    truncation_side: Literal["left", "right"] | None = None

    def side(self) -> str | None:
        """The end at which a text is to be cut, if the request says."""
        direction = self.truncation_direction and self.truncation_direction.lower()
        if direction and self.truncation_side not in (None, direction):
            raise InvalidRequest("`truncation_side` and `truncation_direction` disagree. Give one.", "truncation_side")
        return direction or self.truncation_side


class Truncator:
    """Frames texts with the model's special tokens. What is too long is cut if the request asks, or else refused."""

    def __init__(self, model: PoolingModel, card: ModelCard, options: TextOptions) -> None:
        self._model = model
        self._prompt = model.pipeline.prompt(options.prompt_name)
        self._cuts = options.truncate or options.truncate_prompt_tokens != 0
        self._cuts_left = (options.side() or model.pipeline.truncation_side) == "left" and self._cuts
        asked = options.truncate_prompt_tokens
        self._limit = min(asked, card.max_model_len) if asked > 0 else card.max_model_len

    def text(self, text: str, field: str, add_special_tokens: bool = True) -> PoolingInput:
        return self._single(self._tokenize(self._prompt + text, field), field, add_special_tokens)

    def ids(self, tokens: list[int], field: str, add_special_tokens: bool | None) -> PoolingInput:
        """Unless the request has `add_special_tokens`, the ids have to show that they are the model's own."""
        if add_special_tokens is False or not tokens:
            return self._single(tokens, field, framed=False)
        tokenizer = self._model.tokenizer
        opening, closing = tokenizer.opening, tokenizer.closing
        inner = tokens[len(opening) :] if tokens[: len(opening)] == opening else tokens
        inner = inner[: -len(closing)] if closing and inner[-len(closing) :] == closing else inner
        if add_special_tokens is None and not opening and not closing:
            raise _foreign_ids(field, "it puts no special tokens around a text, so nothing shows whose they are")
        if add_special_tokens is None and opening + inner + closing != tokens:
            frame = f"{tokenizer.decode(opening)} ... {tokenizer.decode(closing)}".strip()
            raise _foreign_ids(field, f"they lack the special tokens that it puts around a text ({frame})")
        return self._single(inner, field, framed=True)

    def query(self, text: str, max_tokens: int = 0) -> list[int]:
        """The first half of each `pair`."""
        return self._tokenize(self._prompt + text, "query")[: max_tokens or None]

    def pair(self, query: list[int], text: str, field: str, max_tokens: int = 0) -> PoolingInput:
        """A query's tokens and a document's text, of which `max_tokens` are used. The longer one is cut first."""
        document, frame = self._tokenize(text, field)[: max_tokens or None], self._model.tokenizer.pair_frame
        if self._cuts:
            room = self._room(frame.opening, frame.between, frame.closing)
            half = (room + (len(query) > len(document))) // 2
            query = self._cut(query, max(half, room - len(document)))
            document = self._cut(document, room - len(query))
        head = [*frame.opening, *query, *frame.between]
        start = None if frame.second_segment is None else len(head) + frame.second_segment
        return self._checked(PoolingInput([*head, *document, *frame.closing], start), field)

    def _single(self, tokens: list[int], field: str, framed: bool) -> PoolingInput:
        tokenizer = self._model.tokenizer
        opening, closing = (tokenizer.opening, tokenizer.closing) if framed else ([], [])
        if self._cuts:
            tokens = self._cut(tokens, self._room(opening, closing))
        return self._checked(PoolingInput([*opening, *tokens, *closing]), field)

    def _tokenize(self, text: str, field: str) -> list[int]:
        """The text's tokens, with no frame. Of a huge text whose end is not needed, only enough to overflow."""
        head = text[: (self._limit + 1) * self._model.tokenizer.longest_token_chars * 2]
        if head != text and not self._cuts_left and len(tokens := self._encode(head)) > self._limit:
            return tokens
        # A head may not be enough: WordPiece makes no token of whitespace, and a single one of a word that is too long.
        check_chars(len(text), field)
        return self._encode(text)

    def _encode(self, text: str) -> list[int]:
        tokenizer = self._model.tokenizer
        if self._model.pipeline.lower_case:
            # As in sentence-transformers: special tokens keep their case, and a sigma has no final form.
            parts = tokenizer.split_markers(text)
            parts[::2] = [part.replace("\u03a3", "\u03c3").lower() for part in parts[::2]]
            text = "".join(parts)
        return tokenizer.encode(text)

    def _cut(self, tokens: list[int], length: int) -> list[int]:
        return tokens[max(len(tokens) - length, 0) :] if self._cuts_left else tokens[:length]

    def _room(self, *frames: list[int]) -> int:
        if (room := self._limit - sum(map(len, frames))) < 1:
            field = "truncate_prompt_tokens"
            raise InvalidRequest(f"A limit of {self._limit} leaves no room for text. Raise `{field}`.", field)
        return room

    def _checked(self, pooling_input: PoolingInput, field: str) -> PoolingInput:
        if not pooling_input.tokens:
            raise InvalidRequest(f"`{field}` has no tokens. It needs at least one.", field)
        if len(pooling_input.tokens) > self._limit:
            raise InputTooLong(self._limit, len(pooling_input.tokens), field)
        return pooling_input


def _foreign_ids(field: str, sign: str) -> InvalidRequest:
    return InvalidRequest(
        f"The ids in `{field}` may not be this model's: {sign}.{FOREIGN_IDS_ADVICE} If they are the model's "
        "own, set `add_special_tokens`: true frames them as a text is framed, and false takes them as they are.",
        field,
    )


def split_into_requests(pooling_inputs: list[PoolingInput]) -> Iterator[tuple[list[int], PoolingRequest]]:
    """Each order has passages of like length, and comes with their places in the request."""
    places: list[int] = []
    for place in sorted(range(len(pooling_inputs)), key=lambda place: len(pooling_inputs[place].tokens)):
        if places and (
            len(places) == MAX_BATCH_INPUTS or len(places) * len(pooling_inputs[place].tokens) >= MAX_BATCH_TOKENS
        ):
            yield places, PoolingRequest(0, [pooling_inputs[each] for each in places])
            places = []
        places.append(place)
    yield places, PoolingRequest(0, [pooling_inputs[each] for each in places])
