"""Reads a command's flags from a TOML file. They become its defaults, so a variable or a real flag overrides them.

Each `[[models]]` table names a model, and has the flags that are for it alone. Commands can share a file:
each passes over the keys that only the others have.
"""

import difflib
import tomllib
from collections.abc import Container
from pathlib import Path
from typing import Any, NamedTuple

import typer
from typer.core import TyperGroup

from ..protocol.checkpoint import read_text
from ..protocol.errors import SetupError
from .keys import KEY_FLAGS

FLEET_WIDE = (
    *("host", "port", "frontends", "api_key", "admin_key", "allowed_origins", "log_format", "log_level"),
    *("router", "metrics_port", "disaggregate", "ray_address", "fleet_name", "scale_up_delay", "scale_down_delay"),
)
"""The flags that apply to all the models, and so may not be set in a `[[models]]` table."""


class Config(NamedTuple):
    """The `[[models]]` tables of a config file. The file's other keys become the command's defaults."""

    models: list[dict[str, Any]]  # by the flags' Python names


def use_config(context: typer.Context, name: str | None) -> Config | None:
    """The callback of `--config`: makes the file's keys the command's defaults, and returns its models."""
    if name is None:
        return None
    path = Path(name)
    keys = _read(path)
    tables = keys.pop("models", [])
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise SetupError(f"{path} must give each of its models a table of its own, under the line [[models]].")
    defaults = _settings(context, str(path), keys)
    models = [_model(context, f"{path} in model {number}", table) for number, table in enumerate(tables, 1)]
    if models and "model" in defaults:
        raise SetupError(f"{path} has both a model at the top and [[models]] tables. Give each model a table.")
    context.default_map = {key: _as_text(value) for key, value in defaults.items()}
    own = {flag.name for flag in context.command.params}
    return Config([{key: value for key, value in model.items() if key in own} for model in models])


def _model(context: typer.Context, place: str, table: dict[str, Any]) -> dict[str, Any]:
    settings = _settings(context, place, table, barred=FLEET_WIDE, name="served-model-name")
    if "model" not in settings:
        raise SetupError(f'{place} does not say which model it is. Add model = "..." with a Hub name or a folder.')
    return settings


def _settings(
    context: typer.Context, place: str, keys: dict[str, Any], barred: Container[str] = (), **aliases: str
) -> dict[str, Any]:
    """Checks and converts a table's keys as if they were flags. `place` names the table in errors."""
    flags = _flags(context)
    flags |= {alias: flags[name] for alias, name in aliases.items()}
    settings: dict[str, Any] = {}
    for key, value in keys.items():
        flag = flags.get(key.replace("_", "-"))
        if flag is None:
            raise SetupError(f"{place} has the unknown key {key!r}. {_hint(context, key, list(flags))}")
        if flag.name in barred:
            raise SetupError(f"{place} sets {key}, which is for all the models. Move it above the first [[models]].")
        values = value if flag.multiple and isinstance(value, list) else [value]
        if not values and not KEY_FLAGS.isdisjoint(flag.opts):
            raise SetupError(f"{place} gives {key} an empty list. Put a key in it, or remove the line to have none.")
        if not all(type(each) in (str, int, float) or type(each) is type(flag.default) is bool for each in values):
            if flag.multiple:  # its value may hold keys, which stay out of logs
                raise SetupError(f"{place} gives {key} something other than a string or a list of strings.")
            raise SetupError(f"{place} gives {key} the value {value!r}. Give it one string or number.")
        if flag.name in settings:
            raise SetupError(f"{place} sets {key} twice, under two spellings. Keep one.")
        try:
            settings[str(flag.name)] = flag.process_value(context, _as_text(values if flag.multiple else value))
        except typer.BadParameter as error:
            raise SetupError(f"{place} gives {key} the value {value!r}: {error.message}") from error
    return settings


def _flags(context: typer.Context) -> dict[str, Any]:
    """The flags of every command that reads a config file, by each of their names. This command's win a clash."""
    group = context.find_root().command
    assert isinstance(group, TyperGroup)
    readers = [each for each in group.commands.values() if any(flag.name == "config" for flag in each.params)]
    settable = [flag for each in [*readers, context.command] for flag in each.params if not flag.is_eager]
    return {name.lstrip("-"): flag for flag in settable if flag.nargs == 1 for name in flag.opts}


def _as_text(value: object) -> str | list[str]:
    """A TOML value as command-line text, so that it is parsed by the same rules as a flag."""
    return list(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"{path} is not valid TOML: {error}.") from error


def _hint(context: typer.Context, key: str, known: list[str]) -> str:
    """Advice for an unknown key: the nearest known key, if one is close."""
    if close := difflib.get_close_matches(key.lower(), known, n=1, cutoff=0.75):
        return f"Did you mean {close[0]!r}?"
    return f"The keys are the flags of `{context.command_path}`, outside any [table] but [[models]]."
