"""Reads a command's flags from a TOML file. They become its defaults, so a variable or a real flag overrides them."""

import difflib
import tomllib
from pathlib import Path
from typing import Any

import typer

from ..protocol.checkpoint import read_text
from ..protocol.errors import SetupError


def use_config(context: typer.Context, path: Path | None) -> Path | None:
    """The callback of an eager `--config`."""
    if path is not None:
        context.default_map = _defaults(context, path)
    return path


def _defaults(context: typer.Context, path: Path) -> dict[str, str]:
    flags = {name.lstrip("-"): flag for flag in context.command.params if not flag.is_eager for name in flag.opts}
    defaults: dict[str, str] = {}
    for key, value in _read(path).items():
        flag = flags.get(key.replace("_", "-"))
        if flag is None:
            raise SetupError(f"{path} has the unknown key {key!r}. {_hint(context, key, list(flags))}")
        if isinstance(value, bool) or not isinstance(value, str | int | float):
            raise SetupError(f"{path} gives {key} the value {value!r}. Give it one string or number.")
        if flag.name in defaults:
            raise SetupError(f"{path} sets {key} twice, under two spellings. Keep one.")
        try:
            # As text, so that it is held to the same rules as on the command line.
            flag.process_value(context, str(value))
        except typer.BadParameter as error:
            raise SetupError(f"{path} gives {key} the value {value!r}: {error.message}") from error
        defaults[str(flag.name)] = str(value)
    return defaults


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"{path} is not valid TOML: {error}.") from error


def _hint(context: typer.Context, key: str, known: list[str]) -> str:
    if close := difflib.get_close_matches(key.lower(), known, n=1, cutoff=0.75):
        return f"Did you mean {close[0]!r}?"
    return f"The keys are the flags of `{context.command_path}`, outside any [table]."
