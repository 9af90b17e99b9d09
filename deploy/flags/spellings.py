"""Turns a serving command's settings, however vLLM lets them be spelt, into Tokenyard's own flags.

The command line and the config file both come through here, so they accept the same names and values.
"""

import json
import re
from collections.abc import Collection, Iterable
from typing import Any, Literal, NamedTuple, TypeAlias

from ...protocol.errors import SetupError
from .values import Value, json_object
from .vllm_flags import ROW_OF

Takes: TypeAlias = Literal["nothing", "value", "values", "object"]

_ON, _OFF = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


class Setting(NamedTuple):
    flag: str
    value: Value  # a switch's is "true" or "false"


class Flag(NamedTuple):
    """What one spelling of a flag stands for."""

    name: str
    takes: Takes
    negated: bool = False

    def setting(self, value: Value, path: str = "") -> Setting:
        """The flag with a value. `path` is what followed its name: in `--hf-overrides.a.b 1`, it is "a.b"."""
        if path:
            if self.takes != "object":
                raise SetupError(f"{self.name} takes no JSON object, so it has no key {path}.")
            value = _nested(path, value)
        if self.takes != "nothing":
            return Setting(self.name, value)
        if (text := str(value).lower()) not in _ON + _OFF:
            raise SetupError(f"{self.name} is a switch, and so is true or false. It cannot be {value!r}.")
        return Setting(self.name, "true" if (text in _ON) != self.negated else "false")


class Word(NamedTuple):
    """A flag as it was typed, in its parts: `--hf_overrides.a.b=1` has `--hf-overrides`, `a.b` and `1`."""

    name: str
    path: str
    value: str | None

    @classmethod
    def of(cls, text: str) -> "Word":
        left, equals, value = re.sub(r"^-O(?=\d$)", "-O=", text).partition("=")  # as in -O3
        name, _, path = left.partition(".")
        return cls(name.replace("_", "-"), path, value if equals else None)


def known_flags(parameters: Collection[Any]) -> dict[str, Flag]:
    """Every flag that a command with these Typer parameters understands, by each of its dashed spellings."""
    metavars = {name: _metavar(each) for each in parameters for name in flag_names(each)}
    metavars |= {name: row.metavars[name] for name, row in ROW_OF.items()}
    flags = {name: Flag(name, _takes(metavar)) for name, metavar in metavars.items()}
    for each in parameters:  # Typer would read `-i=x` as the value "=x", so a short name stands for the long one
        flags |= {name: flags[max(each.opts, key=len)] for name in each.opts if re.fullmatch(r"-\w", name)}
    negations = {
        negation: flag._replace(negated=True)
        for name, flag in flags.items()
        if flag.takes == "nothing"
        for negation in (name.replace("--", "--no-", 1), name.replace("--enable-", "--disable-", 1))
    }
    return negations | flags


def flag_names(parameter: Any) -> list[str]:
    """The dashed names of a Typer parameter. The argument MODEL counts as the flag `--model`."""
    if parameter.param_type_name == "argument":
        return [f"--{parameter.name}"] if parameter.nargs == 1 else []
    return [name.replace("_", "-") for name in parameter.opts]


def translate(settings: Iterable[Setting], notices: list[str]) -> list[Setting]:
    """Replaces vLLM's flags with our own, and adds to `notices` a line for each that is ignored."""
    own: list[Setting] = []
    joined = _join_objects(settings)
    for place, (flag, value) in enumerate(joined, 1):
        if flag in ROW_OF and any(later.flag == flag for later in joined[place:]):
            continue  # as in vLLM, only the last counts
        found = ROW_OF[flag].read(flag, value, notices) if flag in ROW_OF else {flag: value}
        own += map(Setting._make, found.items())
    return _join_objects(own)


def as_text(value: Value) -> str | list[str]:
    """A value as Typer takes it, to parse by the flag's own rules."""
    return json.dumps(value, default=str) if isinstance(value, dict) else value


def _metavar(parameter: Any) -> str:
    return "" if getattr(parameter, "is_flag", False) else parameter.metavar or "VALUE"


def _takes(metavar: str) -> Takes:
    if not metavar:
        return "nothing"
    return "object" if metavar == "JSON" else "values" if metavar.endswith("...") else "value"


def _nested(path: str, value: Any) -> Any:
    """The object that a dotted flag stands for. A key that ends in + holds a list, with commas between its items."""
    if isinstance(value, str):
        value = list(map(_json_or_text, value.split(","))) if path.endswith("+") else _json_or_text(value)
    for key in reversed(path.removesuffix("+").split(".")):
        value = {key: value}
    return value


def _json_or_text(text: str) -> object:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text


def _join_objects(settings: Iterable[Setting]) -> list[Setting]:
    """Makes one setting of all those of a flag whose object is given in pieces."""
    settings = list(settings)
    objects: dict[str, dict[str, Any]] = {flag: {} for flag, value in settings if isinstance(value, dict)}
    for flag, value in settings:
        if flag in objects:
            objects[flag] = _join(objects[flag], json_object(flag, value))
    return [*(each for each in settings if each.flag not in objects), *map(Setting._make, objects.items())]


def _join(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _join(old.get(key), value) for key, value in new.items()}
    return old + new if isinstance(old, list) and isinstance(new, list) else new
