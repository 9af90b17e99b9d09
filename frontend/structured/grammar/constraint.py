"""What a request may demand of its content."""

from typing import TypeAlias

from msgspec import Struct

from ...core.tools import Schema


class JsonSchema(Struct, frozen=True):
    field: str  # what the dialect calls it, for errors
    schema: Schema


class Regex(Struct, frozen=True):
    field: str
    pattern: str


class OneOf(Struct, frozen=True):
    field: str
    texts: list[str]


class Grammar(Struct, frozen=True):
    field: str
    source: str  # Lark or GBNF


Constraint: TypeAlias = JsonSchema | Regex | OneOf | Grammar
