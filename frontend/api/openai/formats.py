"""The fields that constrain an answer: OpenAI's `response_format`, and vLLM's, under their old and new names."""

from typing import Annotated, Any, Literal, TypeAlias

import msgspec
from msgspec import Meta, Struct

from ...core.errors import InvalidRequest, Unsupported
from ...core.tools import Schema
from ...structured.grammar.constraint import Constraint, Grammar, JsonSchema, OneOf, Regex

Texts: TypeAlias = Annotated[list[str], Meta(min_length=1)]


class NamedSchema(Struct, frozen=True):
    schema: Schema
    strict: bool | None = None


class ResponseFormat(Struct, frozen=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema: Schema | None = None  # the Responses API puts this and the next here
    strict: bool | None = None

    def constraint(self, field: str) -> Constraint | None:
        """The constraint that this format asks for, if any. `field` is its path in the body, for errors."""
        schema = self.json_schema.schema if self.json_schema else self.schema
        if self.type == "json_schema" and schema is None:
            raise InvalidRequest(f"`{field}` is of type json_schema, but has no schema.", field)
        if self.type == "text":
            return None
        return JsonSchema(
            field, {"type": "object"} if schema is None else schema, bool((self.json_schema or self).strict)
        )


class StructuredOutputs(Struct, frozen=True, forbid_unknown_fields=True):
    """vLLM's `structured_outputs`. Unknown keys are refused, since a misspelt one would constrain nothing."""

    json: Schema | str | None = None
    regex: str | None = None
    choice: Texts | None = None
    grammar: str | None = None
    json_object: bool | None = None
    # vLLM's other options are taken only when they are off, as they are in its own parameters written out whole.
    structural_tag: None = None
    whitespace_pattern: None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None

    def constraints(self, prefix: str) -> list[Constraint]:
        """The constraints that are set. For errors, each is named by `prefix` followed by its key."""
        for key in ("disable_any_whitespace", "disable_additional_properties"):
            if getattr(self, key):
                raise Unsupported(f"This server does not support `{prefix}{key}`. Leave it out.", prefix + key)
        given = [
            None if self.json is None else JsonSchema(f"{prefix}json", _schema(self.json, f"{prefix}json")),
            None if self.regex is None else Regex(f"{prefix}regex", self.regex),
            None if self.choice is None else OneOf(f"{prefix}choice", self.choice),
            Grammar(f"{prefix}grammar", self.grammar) if self.grammar else None,
            JsonSchema(f"{prefix}json_object", {"type": "object"}) if self.json_object else None,
        ]
        return [constraint for constraint in given if constraint]


def at_most_one(constraints: list[Constraint | None]) -> Constraint | None:
    """The request's only constraint, or None. A request that gives two is refused."""
    given = [constraint for constraint in constraints if constraint]
    if len(given) > 1:
        raise InvalidRequest(f"Give either `{given[0].field}` or `{given[1].field}`, not both.", given[0].field)
    return given[0] if given else None


def _schema(schema: Schema | str, field: str) -> Schema:
    try:
        return msgspec.json.decode(schema, type=dict[str, Any]) if isinstance(schema, str) else schema
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidRequest(f"`{field}` must be a JSON schema: {error}.", field) from error
