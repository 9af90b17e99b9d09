"""Text to tokens and back, with what the frontend needs to know of a model's special tokens."""

import functools
import re
from collections.abc import Container

import tokenizers
from msgspec import Struct

from ..core.events import DecodedToken

_TAG = re.compile("<.*>")
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")  # how SentencePiece spells a byte

# Byte-level vocabularies spell each printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(0x100) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(0x100 + n): byte for n, byte in enumerate(_UNPRINTABLE)}


class PairFrame(Struct, frozen=True):
    """The special tokens around two texts."""

    opening: list[int]
    between: list[int]
    closing: list[int]
    second_segment: int | None  # where the tokens of type 1 start, counted from the second text


class Tokenizer:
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
        self.markers = {  # the tokens that llguidance does not take for text
            each.content: token for token, each in added.items() if each.special or _TAG.fullmatch(each.content)
        }
        self.decode_token = functools.cache(self._decode_token)
        self.special_in = functools.cache(self._special_in)
        self._marker = re.compile(f"({'|'.join(map(re.escape, sorted(self.markers, reverse=True))) or '(?!)'})")
        self._anchor = self.encode("a")
        self._anchor_chars = len(backend.decode(self._anchor))
        framed = backend.encode("a")
        self.opening, self.closing = _around(framed, 0)  # what `add_special_tokens` puts before and after a text
        self.bos = self.opening or ([vocabulary[bos]] if bos in vocabulary else [])  # what a prompt opens with
        self._plain = _without_markers(backend, self.markers)
        # SentencePiece opens a text with a space, which a text that continues another must not get.
        self._lead = "\n" if self._anchor and self.decode_token(self._anchor[0]).text.startswith(" ") else ""

    def encode(self, text: str) -> list[int]:
        """Adds no special token, but takes one's spelling for that token."""
        # Unlike `encode`, the batch form releases the GIL.
        (encoding,) = self.backend.encode_batch_fast([text], add_special_tokens=False)
        return list(encoding.ids)

    def missing_bos(self, tokens: list[int]) -> list[int]:
        """What to put before a prompt, so that it opens with one BOS if the model needs it."""
        return [] if tokens[: len(self.bos)] == self.bos else self.bos

    def encode_plain(self, text: str, continuing: bool = False) -> list[int]:
        """Takes a marker's spelling for ordinary text."""
        lead = self._lead if continuing else ""
        whole, own = self._plain.encode_batch_fast([lead + text, lead], add_special_tokens=False)
        return list(whole.ids[len(own) :] if whole.ids[: len(own)] == own.ids else self.encode_plain(text))

    def decode(self, tokens: list[int]) -> str:
        (text,) = self.backend.decode_batch([tokens], skip_special_tokens=False)  # as in `encode`
        return str(text)

    @functools.cached_property
    def utf8(self) -> list[bytes]:
        """By token, what `decode_token` would give. It is read for every generated token, so it is made at one go."""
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
        """Plain text and markers by turns, with plain text first and last."""
        return self._marker.split(text)

    def _special_in(self, texts: tuple[str, ...]) -> frozenset[int]:
        return self.special & {self.markers[marker] for text in texts for marker in self.split_markers(text)[1::2]}

    def _decode_token(self, token: int, opening: bool = False) -> DecodedToken:
        """SentencePiece drops the space that opens a text, so any other token is decoded after an anchor."""
        anchor, anchor_chars = ([], 0) if opening else (self._anchor, self._anchor_chars)
        text = self.backend.decode([*anchor, token], skip_special_tokens=False)[anchor_chars:]
        if "\ufffd" in text:
            piece = self.backend.id_to_token(token) or ""
            if byte := _BYTE_PIECE.fullmatch(piece):
                return DecodedToken(token, text, bytes.fromhex(byte[1]))
            if _BYTE_OF.keys() >= set(piece):
                return DecodedToken(token, text, bytes(_BYTE_OF[char] for char in piece))
        return DecodedToken(token, text, text.encode())


def _around(encoding: tokenizers.Encoding, text: int) -> tuple[list[int], list[int]]:
    """The tokens before and after those of one of its texts."""
    places = [place for place, owner in enumerate(encoding.sequence_ids) if owner == text]
    return (encoding.ids[: places[0]], encoding.ids[places[-1] + 1 :]) if places else ([], [])


def _without_markers(backend: tokenizers.Tokenizer, markers: Container[str]) -> tokenizers.Tokenizer:
    """It shares the vocabulary, and so costs next to nothing."""
    plain = tokenizers.Tokenizer(backend.model)
    plain.normalizer, plain.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
    added = [token for _, token in sorted(backend.get_added_tokens_decoder().items())]
    for token in added:
        token.special = token.content in markers
    plain.add_tokens(added)
    plain.encode_special_tokens = True
    return plain
