"""Takes a command's flags from a config file. They become its defaults, so a variable or a real flag overrides them.

Each `[[models]]` table names a model, and has the flags that are for it alone. Commands can share a file:
each passes over the keys that only the others have.
"""

import difflib
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import typer
from typer.core import TyperGroup

from ...frontend.keys import NamedKey
from ...protocol.errors import SetupError
from .command_line import ServingCommand, flags_given, notices_of
from .config_files import read_keys
from .named_keys import parse_keys
from .spellings import Flag, Setting, Word, as_text, flag_names, known_flags, translate
from .stray_keys import KEY_FLAGS
from .values import Value

FLEET_WIDE = (
    *("host", "port", "frontends", "api_key", "admin_key", "allowed_origins", "log_format", "log_level"),
    *("api_key_file", "max_images", "allowed_media_domains", "allow_runtime_lora_updating"),
    *("router", "metrics_port", "disaggregate", "ray_address", "fleet_name", "scale_up_delay", "scale_down_delay"),
    *("ssl_certfile", "ssl_keyfile", "ssl_ciphers", "timeout_keep_alive", "otlp_traces_endpoint"),
    *("input_file", "output_file", "url", "retry_failed", "max_inflight"),
)
"""The flags that apply to all the models, and so may not be set in a `[[models]]` table."""


class Config(NamedTuple):
    """The `[[models]]` and `[[keys]]` tables of a config file. Its other keys become the command's defaults."""

    models: list[dict[str, Any]]  # by the flags' Python names
    named_keys: tuple[NamedKey, ...] = ()


class _Entry(NamedTuple):
    """The value of one of a file's keys."""

    text: str | list[str]  # as it would be on the command line
    parsed: Any


def use_config(context: typer.Context, name: str | None) -> Config | None:
    """The callback of `--config`: makes the file's keys the command's defaults, and returns its models."""
    if name is None:
        return None
    path = Path(name)
    keys = read_keys(path)
    if keys.get("keys") == []:
        raise SetupError(f"{path} gives keys an empty list. Add a key, or remove the line.")
    tables, named_keys = keys.pop("models", []), tuple(parse_keys(keys.pop("keys", []), path))
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise SetupError(f"{path} must give each of its models a table of its own, under the line [[models]].")
    if "--served-model-name" in flags_given(context):  # it replaces the file's whole list, aliases included
        keys = {key: value for key, value in keys.items() if Word.of(key).name != "served-model-name"}
    defaults = _entries(context, str(path), keys)
    models = [_model(context, f"{path} in model {number}", table) for number, table in enumerate(tables, 1)]
    if models and "model" in defaults:
        raise SetupError(f"{path} has both a model at the top and [[models]] tables. Give each model a table.")
    context.default_map = {key: entry.text for key, entry in defaults.items()}
    own = {flag.name for flag in context.command.params}
    return Config([{key: entry.parsed for key, entry in model.items() if key in own} for model in models], named_keys)


def _model(context: typer.Context, place: str, table: dict[str, Any]) -> dict[str, _Entry]:
    entries = _entries(context, place, table, barred=FLEET_WIDE, name="served-model-name")
    if "model" not in entries:
        raise SetupError(f'{place} does not say which model it is. Add model = "..." with a Hub name or a folder.')
    return entries


def _entries(
    context: typer.Context, place: str, keys: dict[str, Any], barred: Container[str] = (), **aliases: str
) -> dict[str, _Entry]:
    """Checks and parses a table's keys as if they were flags. `place` names the table in errors."""
    parameters = _parameters(context)
    entries: dict[str, _Entry] = {}
    for flag, value in _settings(context, place, keys, aliases):
        key, parameter, text = flag.removeprefix("--"), parameters[flag], as_text(value)
        if parameter.name in barred:
            raise SetupError(f"{place} sets {key}, which is for all the models. Move it above the first [[models]].")
        if parameter.name in entries:
            raise SetupError(f"{place} sets {key} twice, under two spellings. Keep one.")
        try:
            entries[parameter.name] = _Entry(text, parameter.process_value(context, text))
        except typer.BadParameter as error:
            raise SetupError(f"{place} gives {key} the value {text!r}: {error.message}") from error
    return entries


def _settings(context: typer.Context, place: str, keys: dict[str, Any], aliases: dict[str, str]) -> list[Setting]:
    """A table's keys as Tokenyard's own flags."""
    parameters = _parameters(context)
    flags = known_flags(parameters.values())
    flags |= {f"--{alias}": flags[f"--{name}"] for alias, name in aliases.items()}
    given: list[tuple[Flag, Value, str]] = []
    for key, value in keys.items():
        word = Word.of(f"--{key}")
        if word.value is not None or (flag := flags.get(word.name)) is None:
            raise SetupError(f"{place} has the unknown key {word.name[2:]!r}. {_hint(context, word.name, flags)}")
        if flag.name in KEY_FLAGS and value in (None, []):
            raise SetupError(f"{place} gives {key} nothing, or an empty list. Give it a key, or remove the line.")
        if value is not None:  # YAML's null leaves a flag unset
            repeats = flag.name in parameters and parameters[flag.name].multiple
            given.append((flag, _value(f"{place} gives {key}", flag, value, repeats), word.path))
    try:
        return translate([flag.setting(value, path) for flag, value, path in given], notices_of(context))
    except SetupError as error:
        raise SetupError(f"{place} cannot be used: {error}") from error


def _value(subject: str, flag: Flag, value: Any, repeats: bool) -> Value:
    """Checks that a value has a shape that its flag can take. `subject` begins an error's sentence."""
    if repeats or flag.takes == "values":
        items = value if isinstance(value, list) else [value]
        if flag.name == "--lora-modules":  # a table stands for vLLM's JSON
            items = [as_text(each) if isinstance(each, dict) else each for each in items]
        if not (items or repeats) or not all(map(_is_scalar, items)):  # these may be keys, which stay out of logs
            raise SetupError(f"{subject} something other than a string or a list of strings.")
        return list(map(str, items))
    if flag.takes == "object" and isinstance(value, dict):
        return value
    if not (_is_scalar(value) or (flag.takes == "nothing" and isinstance(value, bool))):
        wanted = {"nothing": "true or false", "object": "a table"}.get(flag.takes, "one string or number")
        raise SetupError(f"{subject} the value {value!r}. Give it {wanted}.")
    return str(value)


def _is_scalar(value: object) -> bool:
    return type(value) in (str, int, float)


def _parameters(context: typer.Context) -> dict[str, Any]:
    """The parameters of every command that reads a config file, by each of their names. This command's win a clash."""
    group = context.find_root().command
    assert isinstance(group, TyperGroup)
    readers = [each for each in group.commands.values() if isinstance(each, ServingCommand)]
    settable = [parameter for each in [*readers, context.command] for parameter in each.params]
    return {name: parameter for parameter in settable if not parameter.is_eager for name in flag_names(parameter)}


def _hint(context: typer.Context, flag: str, known: Iterable[str]) -> str:
    """Advice for an unknown key: the nearest known key, if one is close."""
    keys = [name.removeprefix("--") for name in known]
    if close := difflib.get_close_matches(flag.removeprefix("--").lower(), keys, n=1, cutoff=0.75):
        return f"Did you mean {close[0]!r}?"
    return f"The keys are the flags of `{context.command_path}`, outside any [table] but [[models]] and [[keys]]."
