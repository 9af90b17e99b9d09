"""Text to tokens and back, with what the frontend needs to know of a model's special tokens."""

import functools
import re
from collections.abc import Container

import tokenizers
from msgspec import Struct

from ..core.events import DecodedToken
from .token_bytes import piece_bytes

_TAG = re.compile("<.*>")


class PairFrame(Struct, frozen=True):
    """The special tokens that a tokenizer puts around and between a pair of texts, as for a reranker."""

    opening: list[int]
    between: list[int]
    closing: list[int]
    second_segment: int | None  # where the tokens of type 1 start, counted from the second text


class Tokenizer:
    """Wraps a `tokenizers.Tokenizer` with the lookups that the frontend needs.

    A marker is an added token that is special or looks like a tag, such as `<tool_call>`. llguidance matches markers
    only by their ids, and never as text.
    """

    def __init__(self, backend: tokenizers.Tokenizer, bos: str | None = None) -> None:
        """`bos` is a token that a prompt must open with, even if the backend adds none."""
        backend.no_truncation()
        backend.no_padding()
        vocabulary = backend.get_vocab(with_added_tokens=True)
        self.backend = backend
        self.size: int = max(vocabulary.values()) + 1
        self.longest_token_chars = max(map(len, vocabulary))
        added = backend.get_added_tokens_decoder()
        self.special = frozenset(token for token in added if added[token].special)
        self.markers = {  # the id of each marker, by its text
            each.content: token for token, each in added.items() if each.special or _TAG.fullmatch(each.content)
        }
        self._marker = re.compile(f"({'|'.join(map(re.escape, sorted(self.markers, reverse=True))) or '(?!)'})")
        self._anchor = self.encode("a")  # decoded before a token, so that the token keeps its leading space
        self._anchor_chars = len(backend.decode(self._anchor))
        # A cached method would make a cycle, and a tokenizer that a reload has replaced would then never be freed.
        self.decode_token = functools.cache(functools.partial(_decode_token, backend, self._anchor, self._anchor_chars))
        special_ids = {text: token for text, token in self.markers.items() if token in self.special}
        self.special_in = functools.cache(functools.partial(_special_in, self._marker, special_ids))
        framed = backend.encode("a")
        self.opening, self.closing = _around(framed, 0)  # what `add_special_tokens` puts before and after a text
        self.bos = self.opening or ([vocabulary[bos]] if bos in vocabulary else [])  # what a prompt opens with
        self._plain = _without_markers(backend, self.markers)
        # SentencePiece opens a text with a space, which a text that continues another must not get.
        self._lead = "\n" if self._anchor and self.decode_token(self._anchor[0]).text.startswith(" ") else ""

    def encode(self, text: str) -> list[int]:
        """Tokenizes a text. No special token is added, but a special token's text becomes that token."""
        # Unlike `encode`, the batch form releases the GIL.
        (encoding,) = self.backend.encode_batch_fast([text], add_special_tokens=False)
        return list(encoding.ids)

    def missing_bos(self, tokens: list[int]) -> list[int]:
        """The BOS to put before `tokens`, or nothing if they have it already or the model needs none."""
        return [] if tokens[: len(self.bos)] == self.bos else self.bos

    def encode_plain(self, text: str, continuing: bool = False) -> list[int]:
        """Tokenizes a text in which a marker's text is ordinary text.

        A text that is `continuing` another gets no leading space from SentencePiece.
        """
        lead = self._lead if continuing else ""
        whole, own = self._plain.encode_batch_fast([lead + text, lead], add_special_tokens=False)
        return list(whole.ids[len(own) :] if whole.ids[: len(own)] == own.ids else self.encode_plain(text))

    def decode(self, tokens: list[int]) -> str:
        (text,) = self.backend.decode_batch([tokens], skip_special_tokens=False)  # the batch form releases the GIL
        return str(text)

    @functools.cached_property
    def utf8(self) -> list[bytes]:
        """The bytes of every token, by id. The table is built at once, since it is read for every generated token."""
        texts = self.backend.decode_batch([[*self._anchor, token] for token in range(self.size)], False)
        return [
            self.decode_token(token).utf8 if "\ufffd" in text else text[self._anchor_chars :].encode()
            for token, text in enumerate(texts)
        ]

    @functools.cached_property
    def pair_frame(self) -> PairFrame:
        pair = self.backend.encode("a", "a")
        (opening, _), (before_second, closing) = _around(pair, 0), _around(pair, 1)
        second_segment = pair.type_ids.index(1) - len(before_second) if 1 in pair.type_ids else None
        return PairFrame(opening, before_second[len(opening) + len(self._anchor) :], closing, second_segment)

    def split_markers(self, text: str) -> list[str]:
        """Splits a text into alternating plain text and markers, with plain text first and last."""
        return self._marker.split(text)


def _special_in(marker: re.Pattern[str], special_ids: dict[str, int], texts: tuple[str, ...]) -> frozenset[int]:
    """The ids of the special tokens that occur in any of the texts."""
    return frozenset(special_ids[each] for text in texts for each in marker.findall(text) if each in special_ids)


def _decode_token(
    backend: tokenizers.Tokenizer, anchor: list[int], anchor_chars: int, token: int, opening: bool = False
) -> DecodedToken:
    """Decodes one token after the `anchor`. If it is `opening` a text, SentencePiece drops its leading space."""
    if opening:
        anchor, anchor_chars = [], 0
    text = backend.decode([*anchor, token], skip_special_tokens=False)[anchor_chars:]
    raw = piece_bytes(backend.id_to_token(token) or "") if "\ufffd" in text else None
    return DecodedToken(token, text, text.encode() if raw is None else raw)


def _around(encoding: tokenizers.Encoding, text: int) -> tuple[list[int], list[int]]:
    """The tokens of an encoding that come before and after those of its text number `text`."""
    places = [place for place, owner in enumerate(encoding.sequence_ids) if owner == text]
    return (encoding.ids[: places[0]], encoding.ids[places[-1] + 1 :]) if places else ([], [])


def _without_markers(backend: tokenizers.Tokenizer, markers: Container[str]) -> tokenizers.Tokenizer:
    """A tokenizer that encodes markers as plain text. It shares the vocabulary, so it costs almost no memory."""
    plain = tokenizers.Tokenizer(backend.model)
    plain.normalizer, plain.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
    added = [token for _, token in sorted(backend.get_added_tokens_decoder().items())]
    for token in added:
        token.special = token.content in markers
    plain.add_tokens(added)
    plain.encode_special_tokens = True
    return plain
