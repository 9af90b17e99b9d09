"""Keeps a client's text from becoming control tokens, the tokens with which a chat template marks up a prompt.

A template gives one string, in which its own markup and the client's text can no longer be told apart. So before it
runs, `escape` puts `FLAG` after each of the client's characters that could be part of a control token. Afterwards
`encode` takes the flags out, and encodes as plain text any control token that covers a flagged character.
"""

import functools
import itertools
import re
import secrets
from collections.abc import Iterable
from typing import Any, TypeAlias, TypeVar, cast

import tokenizers
from msgspec import Struct
from msgspec.structs import asdict, replace

from .tokenizer import Tokenizer

Value = TypeVar("Value")
_Trie: TypeAlias = dict[str, "_Trie"]

FLAG = str(10**15 + secrets.randbelow(9 * 10**15))
"""A secret run of digits. Digits pass unchanged through a template's filters, such as `tojson` and `upper`."""

_ALIAS_PREFIX = str(10**15 + secrets.randbelow(9 * 10**15))  # another secret, which no template is ever shown
_BRACKETED = re.compile(r"<.+>|\[.+\]|｜.+｜")  # noqa: RUF001 (DeepSeek's full-width bar)
_END = r"\s*\Z"
_HTML_TAG = re.compile(
    "</?(a|b|blockquote|body|caption|code|div|em|footer|h[1-6]|html|i|iframe|img|li|ol|p|s|span|strong|sub|sup|table"
    "|tbody|td|tfoot|th|thead|tr|u|ul)>"
)
_KEYWORDS = frozenset(
    {"type", "function", "name", "description", "parameters", "properties", "required", "items", "enum", "default"}
    | {"object", "array", "string", "number", "integer", "boolean", "null"}
)
"""Words that templates look up in a tool's schema, and which therefore are never flagged."""


class ControlTokens:
    """Escapes and encodes prompts for one tokenizer and template, so that a client's text makes no control token.

    The control tokens are the special tokens and the other added tokens that are markup, such as Qwen's `<tool_call>`.
    Gemma has added tokens for HTML tags. Those are ordinary text, unless the template uses them.
    """

    def __init__(self, tokenizer: Tokenizer, template_source: str) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.backend.get_added_tokens_decoder()
        self.token_texts: dict[int, str] = {
            token: added.content
            for token, added in self._added.items()
            if added.special or _is_markup(added.content, template_source)
        }
        self._start = re.compile(_starts(self.token_texts.values()))
        # A template may put brackets around a client's word, as Qwen3-Coder's does around the keys of a schema.
        tags = [token_text for token_text in self.token_texts.values() if _BRACKETED.fullmatch(token_text)]
        self._tag_names = {tag[1:-1] for tag in tags} - _KEYWORDS
        self._tag_ends = re.compile(_alternatives(_trie(tag[1:] for tag in tags), partial="") or "(?!)")

    def escape(self, value: Value) -> Value:
        """Returns a copy of `value` with flags in its strings, however deep they lie in lists, dicts and structs."""
        copy: Any = value
        match value:
            case str():
                copy = self._escape_text(value)
            case list():
                copy = [self.escape(item) for item in value]
            case dict():
                copy = {self.escape(key): self.escape(item) for key, item in value.items()}
            case Struct():
                copy = replace(value, **{name: self.escape(field) for name, field in asdict(value).items()})
        return cast(Value, copy)

    def encode(self, prompt: str) -> list[int]:
        """Tokenizes a prompt that was rendered from escaped text. Only unflagged text becomes control tokens."""
        if len(pieces := prompt.split(FLAG)) == 1:
            return self._tokenizer.encode(prompt)
        text, flagged = "".join(pieces), {end - 1 for end in itertools.accumulate(map(len, pieces[:-1]))}
        (encoding,) = self._tokenizer.backend.encode_batch([text], add_special_tokens=False)
        found = [(token, *span) for token, span in zip(encoding.ids, encoding.offsets, strict=True)]
        found = [(token, start, end) for token, start, end in found if token in self.token_texts]
        markup = [(token, start, end) for token, start, end in found if flagged.isdisjoint(range(start, end))]
        if len(markup) == len(found):
            return list(encoding.ids)
        parts, done = [], 0
        for token, start, end in markup:
            parts += [text[done:start], text[start:end].replace(self.token_texts[token], _alias(token))]
            done = end
        aliased, translation = self._aliased
        (encoding,) = aliased.encode_batch_fast(["".join(parts) + text[done:]], add_special_tokens=False)
        return [token for each in encoding.ids for token in translation.get(each, (each,))]

    def _escape_text(self, text: str) -> str:
        """Flags each character that could start a control token, or continue one after a template's bracket."""
        escaped = self._start.sub(lambda start: start[0] + FLAG, text)
        if (word := text.strip()) in self._tag_names:
            return escaped.replace(word, word + FLAG)  # at the end, so that a template sorts the word as before
        if self._tag_ends.match(word):
            first = len(text) - len(text.lstrip()) + 1
            return escaped[:first] + FLAG + escaped[first:]
        return escaped

    @functools.cached_property
    def _aliased(self) -> tuple[tokenizers.Tokenizer, dict[int, list[int]]]:
        """A tokenizer that knows each control token only by its alias, and a map from its ids to the model's.

        With it a prompt is encoded in one call. Encoding the texts between control tokens separately would get
        SentencePiece's leading space wrong.
        """
        backend = self._tokenizer.backend
        aliased = tokenizers.Tokenizer(backend.model)
        aliased.normalizer, aliased.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        names = {t: _alias(t) if t in self.token_texts else added.content for t, added in self._added.items()}
        aliased.add_tokens([_renamed(added, names[token]) for token, added in self._added.items()])
        # A Unigram model finds a control token among its own pieces, so such a piece is split into characters.
        pieces = {
            token: [piece.id for char in token_text for piece in backend.model.tokenize(char)]
            for token, token_text in self.token_texts.items()
            if "unk" not in token_text.lower() and backend.model.id_to_token(token) == token_text
        }
        ids = {added.content: token for token, added in aliased.get_added_tokens_decoder().items()}
        return aliased, pieces | {ids[name]: [token] for token, name in names.items()}


def unescape(text: str) -> str:
    """Removes the flags that `ControlTokens.escape` put in."""
    return text.replace(FLAG, "")


def _is_markup(token_text: str, template_source: str) -> bool:
    """Whether an added token that is not special is a control token all the same."""
    return bool(_BRACKETED.fullmatch(token_text)) and (
        not _HTML_TAG.fullmatch(token_text) or token_text in template_source
    )


def _alias(token: int) -> str:
    """A name for a control token that no client can write, since it starts with a secret."""
    return f"{_ALIAS_PREFIX}{token}x"


def _renamed(token: tokenizers.AddedToken, content: str) -> tokenizers.AddedToken:
    flags = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "normalized")}
    return tokenizers.AddedToken(content, **flags)


def _starts(token_texts: Iterable[str]) -> str:
    """A regex that matches the first character of any of the control tokens' texts.

    A control token that the end of the text cuts short counts too, since what the template puts next could complete it.
    """
    branches = (f"{re.escape(c)}(?={_alternatives(rest, partial=_END)})" for c, rest in _trie(token_texts).items())
    return "|".join(branches) or "(?!)"


def _trie(words: Iterable[str]) -> _Trie:
    root: _Trie = {}
    for word in words:
        node = root
        for char in word:
            node = node.setdefault(char, {})
        node[""] = {}
    return root


def _alternatives(node: _Trie, partial: str) -> str:
    """A regex that matches the words of a trie, and is as fast for thousands of words as for one.

    `partial`, unless it is empty, is a regex that may match in place of the rest of a word.
    """
    if not node or "" in node:
        return ""
    branches = [re.escape(char) + _alternatives(rest, partial) for char, rest in node.items()]
    return f"(?:{'|'.join([*branches, partial] if partial else branches)})"
