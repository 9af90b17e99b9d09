"""Builds the grammar of a call's arguments in Python's or Gemma's notation.

The parser takes JSON in place of any value, so whatever the notation's grammar cannot enforce is asked for as JSON.
"""

from ...core.tools import Schema, Tool
from ..parsing.literals import PYTHON_WORDS, Notation, is_bare_key
from ..parsing.values import declared_types, follow
from .lark import Lark, either
from .schemas import bare, free_text, listed_properties, refers_outside, repetition, standalone, takes_any_object

_MAX_COUNTED_ITEMS = 1000
_ANY_KEY = r"""/[^\s*:=,{}\[\]()<>"'`][^\n:=,{}\[\]()<>"'`]*/"""
_ANY_VALUE = "any_value"


class NotationRules:
    """Writes the expressions for one tool's arguments, whose schema is `root`."""

    def __init__(self, lark: Lark, notation: Notation, tool: Tool, root: Schema) -> None:
        self._lark = lark
        self._notation = notation
        self._tool = tool
        self._root = root
        self._defined: dict[str, str | None] = {}  # the rule for each `$ref`; None while it is being written

    def arguments(self) -> str:
        """The expression for the arguments, with their brackets."""
        lark, root = self._lark, self._root
        native = None if refers_outside(root) else self._mapping(root)
        if takes_any_object(root) and not self._tool.strict:
            native = self._any_arguments()
        if native and root.get("additionalProperties") is False:
            return native
        before, after = map(lark.literal, self._notation.around_json)
        return either(filter(None, [native, f"{before} {lark.json(root, self._tool.strict, self._tool.name)} {after}"]))

    def _any_arguments(self) -> str:
        """The expression for arguments with any bare keys and any values."""
        lark, notation, brackets = self._lark, self._notation, self._notation.brackets

        def listed(opening: str, item: str, closing: str) -> str:
            return f"{lark.literal(opening)} ({item} ({lark.literal(notation.comma)} {item})*)? {lark.literal(closing)}"

        mapping = listed(
            brackets.opening, f"{_ANY_KEY} {lark.literal(brackets.assign or '')} {_ANY_VALUE}", brackets.closing
        )
        if quote := notation.quote:
            string = f"{lark.literal(quote)} {lark.through(lark.text([quote]), quote)}"
            own = [string, mapping, listed("[", _ANY_VALUE, "]")]
        else:
            own = list(map(lark.literal, PYTHON_WORDS))
        lark.rule(either([*own, lark.json({}, strict=False)]), _ANY_VALUE)
        return mapping

    def _value(self, schema: Schema) -> str:
        """The expression for a value."""
        match bare(schema):
            case {"$ref": str(reference), **rest} if not rest:
                native = self._definition(reference)
            case {"anyOf": [_, *_] as branches, **rest} if not rest and all(isinstance(b, dict) for b in branches):
                native = either(map(self._value, branches))
            case {"enum": [_, *_] as values, **rest} if rest.keys() <= {"type"}:
                native = self._one_of(values, rest)
            case {"const": value, **rest} if rest.keys() <= {"type"}:
                native = self._one_of([value], rest)
            case {"type": [_, *_] as types, **rest} if "enum" not in rest and all(isinstance(t, str) for t in types):
                native = either(self._value(rest | {"type": each}) for each in dict.fromkeys(types))
            case {"type": "boolean" | "null" as kind, **rest} if not rest:
                native = self._one_of([None] if kind == "null" else [True, False], {})
            case plain:
                native = self._quoted_value(plain, self._notation.quote) if self._notation.quote else None
        return self._lark.rule(native) if native else self._json(schema)

    def _quoted_value(self, schema: Schema, quote: str) -> str | None:
        """The expression for a string, an array or an object in a notation with quotes of its own, or None."""
        lark = self._lark
        match schema:
            case {"type": "array", "items": dict(items), **rest} if rest.keys() <= {"minItems", "maxItems"}:
                return self._sequence(items, rest.get("minItems", 0), rest.get("maxItems"))
            case {"type": "object", "properties": _} if native := self._mapping(schema):
                return either([native, self._json(schema)]) if schema.get("additionalProperties") else native
        pattern = free_text(schema, self._tool.strict)
        return pattern and f"{lark.literal(quote)} {lark.through(lark.text([quote], pattern), quote)}"

    def _mapping(self, schema: Schema) -> str | None:
        """The expression for an object's declared properties, or None if they cannot be listed.

        They come in the schema's order or sorted, since Gemma's template sorts them.
        """
        lark, brackets = self._lark, self._notation.brackets
        if (properties := listed_properties(schema)) is None or not all(map(is_bare_key, properties)):
            return None
        members = {
            key: f"{lark.literal(f'{key}{brackets.assign}')} {self._value(properties[key])}" for key in properties
        }
        orders = [tuple(members), *([tuple(sorted(members, key=str.lower))] if self._notation.quote else [])]
        required = set(schema.get("required", ()))
        lists = [self._members([(members[key], key in required) for key in order]) for order in dict.fromkeys(orders)]
        inner = f"{either(lists)}{'' if required else '?'}" if members else ""
        return f"{lark.literal(brackets.opening)} {inner} {lark.literal(brackets.closing)}"

    def _members(self, members: list[tuple[str, bool]]) -> str:
        """The expression for one or more of the (member, whether it is required) pairs, in order, with commas."""
        lark, comma = self._lark, self._lark.literal(self._notation.comma)
        starts: list[str] = []  # one for each member that can be the first
        rest = ""
        for member, required in reversed(members):
            if required:
                starts.clear()
            starts.append(f"{member} {rest}")
            rest = lark.rule(f"({comma} {member}){'' if required else '?'} {rest}")
        return either(starts)

    def _sequence(self, items: Schema, low: object, high: object) -> str | None:
        """The expression for an array of from `low` to `high` items, or None for bounds that are odd or large."""
        if type(low) is not int or not (high is None or type(high) is int) or max(low, high or 0) > _MAX_COUNTED_ITEMS:
            return None
        if (more := repetition(max(low - 1, 0), None if high is None else high - 1)) is None:
            return None
        item, comma = self._value(items), self._lark.literal(self._notation.comma)
        further = "" if high == 1 else f"({comma} {item}){more}"
        return f'"[" ({item} {further}){"" if low else "?"} "]"'

    def _one_of(self, values: list[object], rest: Schema) -> str | None:
        """The expression for one of the values, or None if the `rest` of their schema rules any of them out."""
        if rest and not declared_types({"enum": values}, {}) <= declared_types(rest, {}):
            return None
        return either(self._lark.literal(self._notation.write_value(value)) for value in values)

    def _definition(self, reference: str) -> str | None:
        """The rule for a `$ref`, or None if it is broken or leads back to itself."""
        if reference not in self._defined:
            self._defined[reference] = None
            if isinstance(target := follow(reference, self._root), dict):
                self._defined[reference] = self._value(target)
        return self._defined[reference]

    def _json(self, schema: Schema) -> str:
        return self._lark.json(standalone(schema, self._root), self._tool.strict, self._tool.name)
