"""Writes grammars in llguidance's dialect of Lark.

A string in a grammar cannot match a marker token, such as `<tool_call>`, so markers are written as token ids.
"""

import json
from collections.abc import Iterable
from typing import Any

from ...core.tools import Schema
from ...text.tokenizer import Tokenizer
from .checker import check_size

ANY = "/(?s:.*)/"

_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""Fixes JSON's whitespace to what templates print. Given the freedom, a small model can write whitespace for ever."""

_OPTIONS = '%llguidance {"no_forcing": true}'
"""Turns off forcing, in which llguidance computes the text that must come next. Forcing never returns if that text is
endless, and turns a marker in it into a forbidden token. The option covers nested grammars, which cannot unset it."""


def quote(text: str) -> str:
    """A Lark string literal for `text`."""
    return json.dumps(text, ensure_ascii=False)


def either(expressions: Iterable[str]) -> str:
    """A Lark expression that matches any one of the expressions."""
    return f"({' | '.join(expressions)})"


class Lark:
    """Builds one grammar. Each method but `finish` returns a Lark expression, and defines the rules that it needs."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._names: dict[tuple[str, str], str] = {}
        self._nested: dict[str, dict[str, Any]] = {}  # by their source
        self._nested_chars = 0

    def literal(self, text: str) -> str:
        """Matches exactly `text`, with any markers in it as their tokens."""
        return self._sequence(self._tokenizer.split_markers(text))

    def rule(self, expression: str, name: str = "r{}") -> str:
        """Defines a rule for the expression, and returns its name. One that is given a `name` can refer to itself."""
        return self._define(name, expression)

    def text(self, without: Iterable[str], pattern: str = ANY) -> str:
        """Matches any text that fits `pattern` and contains none of the strings in `without`."""
        markers = list(map(quote, without))
        return self._define("T{}", f"{pattern} & ~({ANY} {either(markers)} {ANY})" if markers else pattern)

    def through(self, text: str, marker: str) -> str:
        """Matches a `text` expression and then `marker`, which that text must not contain.

        The two are written together because the lexer cannot look ahead to see where the text ends.
        """
        plain, *rest = self._tokenizer.split_markers(marker)
        if not rest:
            return self._define("r{}[lazy]", f"{text} {quote(marker)}").removesuffix("[lazy]")
        return f"{self._define('T{}', f'{text} {quote(plain)}') if plain else text} {self._sequence(['', *rest])}"

    def json(self, schema: Schema, strict: bool, tool: str | None = None) -> str:
        """Matches JSON that fits the schema or, unless that is `strict`, as much of it as can be enforced.

        Unless the schema is `strict`, a `oneOf` whose branches overlap is enforced as an `anyOf`. `tool` is the name of
        the tool that the schema belongs to, for errors.
        """
        options = _LAYOUT | {"lenient": not strict, "coerce_one_of": not strict}
        return self.nested(json_schema=schema | {"x-guidance": options}, tool=tool)

    def nested(self, **grammar: Any) -> str:
        """Adds a nested grammar, unless it is there already, and returns a reference to it.

        The size is checked as it grows: each parameter of a tool has a copy of the definitions that it uses, so a
        grammar can be far larger than its request.
        """
        if (source := json.dumps(grammar, ensure_ascii=False)) not in self._nested:
            self._nested_chars += len(source)
            check_size(self._nested_chars)
            self._nested[source] = {"name": f"g{len(self._nested)}", **grammar}
        return f"@{self._nested[source]['name']}"

    def finish(self, start: str) -> str:
        """Returns the whole grammar in llguidance's JSON form, with `start` as its start rule."""
        rules = "\n".join(
            [_OPTIONS, f"start: {start}", *(f"{name}: {body}" for (_, body), name in self._names.items())]
        )
        return json.dumps({"grammars": [{"lark_grammar": rules}, *self._nested.values()]}, ensure_ascii=False)

    def _sequence(self, parts: list[str]) -> str:
        """Matches the parts in order. They alternate between plain text and markers, as from `split_markers`."""
        markers = self._tokenizer.markers
        return " ".join(
            f"<[{markers[part]}]>" if index % 2 else quote(part) for index, part in enumerate(parts) if part
        )

    def _define(self, form: str, body: str) -> str:
        """Names `body` after the format string `form`, reusing the name if it has been defined before."""
        return self._names.setdefault((form, body), form.format(len(self._names)))
