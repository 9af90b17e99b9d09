"""The constraints that a request can put on the content of its answer."""

from typing import TypeAlias

from msgspec import Struct

from ...core.tools import Schema


class JsonSchema(Struct, frozen=True):
    field: str  # the request's field that it came from, for errors
    schema: Schema
    strict: bool = False  # it is refused if it cannot all be enforced


class Regex(Struct, frozen=True):
    field: str
    pattern: str


class OneOf(Struct, frozen=True):
    """The content must be exactly one of `texts`."""

    field: str
    texts: list[str]


class Grammar(Struct, frozen=True):
    field: str
    source: str  # Lark or GBNF


Constraint: TypeAlias = JsonSchema | Regex | OneOf | Grammar
