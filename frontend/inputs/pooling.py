"""Tokenizes the texts of an embedding or reranking request to fit the model, and batches them for the workers."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Literal

from msgspec import Meta, Struct

from ...protocol.generation import PoolingInput, PoolingRequest
from ...protocol.model import ModelCard
from ..core.errors import InputTooLong, InvalidRequest
from ..core.prompts import check_chars
from ..structured.parsing.formats import HERMES
from .conversation import Conversation, render_open
from .model import PoolingModel
from .reshaping.repairs import fit_to_template

MAX_INPUTS = 2048

MAX_BATCH_INPUTS = 64
MAX_BATCH_TOKENS = 8192
"""Limits on one `PoolingRequest`, so that a large request spreads over the workers, and a crash repeats little work.

They also keep a query from waiting for the whole of another request's corpus.
"""


FOREIGN_IDS_ADVICE = " LangChain sends OpenAI's ids, unless it is given check_embedding_ctx_length=False."


class TextOptions(Struct, frozen=True, kw_only=True):
    """The fields that say how a request's texts become tokens, as TEI and vLLM name them."""

    prompt_name: str | None = None
    """One of the checkpoint's `prompts`, to go before each input or the query."""
    truncate: bool = False
    """Cuts an input that is too long, which is otherwise refused. Of a pair, the longer text is cut first."""
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] = 0
    """Cuts each input to this length, or to the model's for -1."""
    truncation_direction: Literal["Left", "left", "Right", "right"] | None = None
    """TEI's name for `truncation_side`."""
    truncation_side: Literal["left", "right"] | None = None
    """The end to cut. The default is the tokenizer's."""

    def side(self) -> str | None:
        """The end at which a text is to be cut, if the request says."""
        direction = self.truncation_direction and self.truncation_direction.lower()
        if direction and self.truncation_side not in (None, direction):
            raise InvalidRequest("`truncation_side` and `truncation_direction` disagree. Give one.", "truncation_side")
        return direction or self.truncation_side


class Truncator:
    """Turns texts into `PoolingInput`s, with the model's special tokens around them.

    An input that is too long is truncated if the request asks for that, and otherwise refused.
    """

    def __init__(self, model: PoolingModel, card: ModelCard, options: TextOptions) -> None:
        self._model = model
        self._prompt = model.pipeline.prompt(options.prompt_name)
        self._truncates = options.truncate or options.truncate_prompt_tokens != 0
        self._truncates_left = (options.side() or model.pipeline.truncation_side) == "left" and self._truncates
        asked = options.truncate_prompt_tokens
        self._limit = min(asked, card.max_model_len) if asked > 0 else card.max_model_len

    def text(self, text: str, field: str, add_special_tokens: bool = True, max_tokens: int = 0) -> PoolingInput:
        """The input for one text, with the request's prompt before it. A `max_tokens` of 0 is no limit."""
        return self._single(self.query(text, field, max_tokens), field, add_special_tokens)

    def chat(self, conversation: Conversation, field: str, add_special_tokens: bool) -> PoolingInput:
        """The input for a conversation, as the model's chat template renders it. It gets no prompt."""
        if (template := self._model.chat_template) is None:
            advice = "Send `input`, or serve it with --chat-template."
            raise InvalidRequest(f"{self._model.name} has no chat template for `messages`. {advice}", "messages")
        messages = fit_to_template(conversation.messages, [], template, HERMES, field)
        render = partial(render_open, template) if conversation.continues else template.render
        text = render(messages, self._model.template_variables | conversation.variables, field)
        return self._single(self._tokenize(text, field), field, add_special_tokens)

    def ids(self, tokens: list[int], field: str, add_special_tokens: bool | None) -> PoolingInput:
        """The input for token ids that the client sent.

        Some clients send another tokenizer's ids. So unless the request sets `add_special_tokens`, the ids must have
        the model's special tokens around them.
        """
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

    def query(self, text: str, field: str, max_tokens: int = 0) -> list[int]:
        """Tokenizes the prompt and a query once, for use in each `pair`. A `max_tokens` of 0 is no limit."""
        return self._tokenize(self._prompt + text, field)[: max_tokens or None]

    def pair(self, query: list[int], text: str, field: str, max_tokens: int = 0) -> PoolingInput:
        """The input for a query's tokens and the first `max_tokens` of a document. The longer is truncated first."""
        document, frame = self._tokenize(text, field)[: max_tokens or None], self._model.tokenizer.pair_frame
        if self._truncates:
            room = self._room(frame.opening, frame.between, frame.closing)
            half = (room + (len(query) > len(document))) // 2
            query = self._truncate(query, max(half, room - len(document)))
            document = self._truncate(document, room - len(query))
        head = [*frame.opening, *query, *frame.between]
        start = None if frame.second_segment is None else len(head) + frame.second_segment
        return self._checked(PoolingInput([*head, *document, *frame.closing], start), field)

    def _single(self, tokens: list[int], field: str, framed: bool) -> PoolingInput:
        """The input for one text's tokens. If `framed`, the model's special tokens go around them."""
        tokenizer = self._model.tokenizer
        opening, closing = (tokenizer.opening, tokenizer.closing) if framed else ([], [])
        if self._truncates:
            tokens = self._truncate(tokens, self._room(opening, closing))
        return self._checked(PoolingInput([*opening, *tokens, *closing]), field)

    def _tokenize(self, text: str, field: str) -> list[int]:
        """Tokenizes a text, adding no special tokens.

        If the text is huge and its end is not needed, only enough of it is tokenized to exceed the limit.
        """
        head = text[: (self._limit + 1) * self._model.tokenizer.longest_token_chars * 2]
        if head != text and not self._truncates_left and len(tokens := self._encode(head)) > self._limit:
            return tokens
        # The head may be too short: WordPiece drops whitespace, and makes a single token of an overlong word.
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

    def _truncate(self, tokens: list[int], length: int) -> list[int]:
        return tokens[max(len(tokens) - length, 0) :] if self._truncates_left else tokens[:length]

    def _room(self, *frames: list[int]) -> int:
        """How many tokens are left for text beside these special tokens."""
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
    """The error for token ids that may be another tokenizer's. `sign` says what suggests that."""
    return InvalidRequest(
        f"The ids in `{field}` may not be this model's: {sign}.{FOREIGN_IDS_ADVICE} If they are the model's "
        "own, set `add_special_tokens`: true frames them as a text is framed, and false takes them as they are.",
        field,
    )


def split_into_requests(pooling_inputs: list[PoolingInput]) -> Iterator[tuple[list[int], PoolingRequest]]:
    """Batches inputs of similar length. Yields each batch's indices in `pooling_inputs`, and its worker request."""
    indices: list[int] = []
    for index in sorted(range(len(pooling_inputs)), key=lambda index: len(pooling_inputs[index].tokens)):
        if indices and (
            len(indices) == MAX_BATCH_INPUTS or len(indices) * len(pooling_inputs[index].tokens) >= MAX_BATCH_TOKENS
        ):
            yield indices, PoolingRequest(0, [pooling_inputs[each] for each in indices])
            indices = []
        indices.append(index)
    yield indices, PoolingRequest(0, [pooling_inputs[each] for each in indices])
