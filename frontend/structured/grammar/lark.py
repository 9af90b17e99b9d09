"""Writes grammars in llguidance's Lark. Its text cannot match a marker that is one token, so those go by their ids."""

import json
from collections.abc import Iterable
from typing import Any

from ...core.tools import Schema, Tool
from ...text.tokenizer import Tokenizer
from .checker import check_size

ANY = "/(?s:.*)/"

_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""As templates print JSON. Where whitespace is free, a small model can write it for ever."""

_OPTIONS = '%llguidance {"no_forcing": true}'
"""Forcing works out the text that is the only way on. That never returns if the text is endless, and turns a marker
in it into a token that is forbidden. The option covers nested grammars, which cannot unset it."""


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


class Lark:
    """Each method returns an expression, and defines whatever that needs."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._names: dict[tuple[str, str], str] = {}
        self._nested: list[dict[str, Any]] = []
        self._nested_chars = 0

    def literal(self, text: str) -> str:
        return self._sequence(self._tokenizer.split_markers(text))

    def rule(self, expression: str) -> str:
        return self._define("r{}", expression)

    def text(self, without: Iterable[str], pattern: str = ANY) -> str:
        """Any text that matches a pattern and holds none of some markers."""
        markers = list(map(quote, without))
        return self._define("T{}", f"{pattern} & ~({ANY} {either(markers)} {ANY})" if markers else pattern)

    def through(self, text: str, marker: str) -> str:
        """A `text`, and then a marker that it does not hold. The lexer cannot look ahead to see where one ends."""
        plain, *rest = self._tokenizer.split_markers(marker)
        if not rest:
            return self._define("r{}[lazy]", f"{text} {quote(marker)}").removesuffix("[lazy]")
        return f"{self._define('T{}', f'{text} {quote(plain)}') if plain else text} {self._sequence(['', *rest])}"

    def json(self, schema: Schema, tool: Tool | None = None) -> str:
        """The schema of a tool that is not strict may have keywords that llguidance cannot enforce."""
        lenient = tool is not None and not tool.strict
        options = _LAYOUT | {"lenient": lenient, "coerce_one_of": lenient}
        return self.nested(json_schema=schema | {"x-guidance": options}, tool=tool and tool.name)

    def nested(self, **grammar: Any) -> str:
        """Each parameter of a tool takes all its definitions along, so a grammar can be far larger than its request."""
        self._nested_chars += len(json.dumps(grammar, ensure_ascii=False))
        check_size(self._nested_chars)
        self._nested.append({"name": f"g{len(self._nested)}", **grammar})
        return f"@{self._nested[-1]['name']}"

    def finish(self, start: str) -> str:
        rules = "\n".join(
            [_OPTIONS, f"start: {start}", *(f"{name}: {body}" for (_, body), name in self._names.items())]
        )
        return json.dumps({"grammars": [{"lark_grammar": rules}, *self._nested]}, ensure_ascii=False)

    def _sequence(self, parts: list[str]) -> str:
        markers = self._tokenizer.markers
        return " ".join(
            f"<[{markers[part]}]>" if index % 2 else quote(part) for index, part in enumerate(parts) if part
        )

    def _define(self, form: str, body: str) -> str:
        return self._names.setdefault((form, body), form.format(len(self._names)))
