"""Reads the values of flags that may be spelt as vLLM spells them."""

import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any, TypeAlias, TypeVar, get_args

import msgspec
import typer

from ...protocol.errors import SetupError
from ...worker.settings import Dtype, KVCacheDtype

Choice = TypeVar("Choice")
JsonObject: TypeAlias = dict[str, Any]
Value: TypeAlias = str | list[str] | JsonObject
"""A flag's value before it is parsed."""

DTYPES: dict[str, Dtype] = {name: name for name in get_args(Dtype)} | {"half": "float16", "float": "float32"}
KV_CACHE_DTYPES: dict[str, KVCacheDtype] = {name: name for name in get_args(KVCacheDtype)} | {"fp8_e4m3": "fp8"}

_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_QUANTITY = re.compile(rf"([0-9]{{1,18}}(?:\.[0-9]{{1,9}})?)([{''.join(_MULTIPLES)}]?)")


def choice_parser(choices: Mapping[str, Choice]) -> Callable[[str], Choice]:
    """A parser for a flag whose values may have several names."""

    def parse(text: str) -> Choice:
        if text not in choices:
            raise typer.BadParameter(f"{text!r} is not one of {', '.join(choices)}.")
        return choices[text]

    return parse


def parse_quantity(text: str) -> int:
    """Parses a count with an optional suffix. Lower case is decimal and upper case binary: 8k is 8000, 8K is 8192."""
    match = _QUANTITY.fullmatch(text.strip())
    quantity = Fraction(match[1]) * _MULTIPLES[match[2]] if match else Fraction(0)
    if quantity == 0 or quantity.denominator != 1:
        raise typer.BadParameter(f"{text!r} is not a whole number above 0, such as 8000, 8k (8000) or 8K (8192).")
    return int(quantity)


def parse_context(text: str) -> int | None:
    """Parses a context's length. vLLM's `auto` and -1 ask for the most that fits, which is the default here."""
    return None if text.strip().lower() in ("auto", "-1") else parse_quantity(text)


def parse_object(text: str) -> JsonObject:
    try:
        return msgspec.json.decode(text, type=JsonObject)
    except ValueError as error:
        raise typer.BadParameter(f"""{text} is not a JSON object, such as '{{"key": 1}}': {error}.""") from error


def json_object(flag: str, value: Value) -> JsonObject:
    """A flag's value as an object, for use before Typer has parsed it."""
    try:
        return value if isinstance(value, dict) else parse_object(str(value))
    except typer.BadParameter as error:
        raise SetupError(f"{flag} has a bad value: {error.message}") from error


def expand_json_list(values: list[str] | None) -> list[str] | None:
    """Reads a flag that repeats, but that vLLM takes as one JSON list. A variable's text comes split at its spaces."""
    if not (text := " ".join(values or ())).startswith("["):
        return values
    try:
        return msgspec.json.decode(text, type=list[str])
    except ValueError as error:
        raise typer.BadParameter(f"""{text} is not a JSON list of strings, such as '["*"]'.""") from error
