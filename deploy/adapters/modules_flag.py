"""Reads `--lora-modules`, and gives each of its adapters a base model."""

import logging
from collections.abc import Iterator, Sequence

import msgspec
from msgspec import Struct

from ...protocol.errors import SetupError
from ..flags.options import ModelOptions

log = logging.getLogger(__name__)

MAX_NAME_LENGTH = 256


class NamedAdapter(Struct, frozen=True, forbid_unknown_fields=True):
    """One value of the flag, with the fields of vLLM's JSON."""

    name: str
    path: str  # a folder, or a name on the Hub
    base_model_name: str | None = None


def adapters_by_model(models: Sequence[ModelOptions]) -> list[tuple[NamedAdapter, ModelOptions]]:
    """Pairs each configured adapter with its base model. Raises `SetupError` for a bad name, or no single base."""
    offered: dict[NamedAdapter, list[ModelOptions]] = {}  # a flag outside the [[models]] tables reaches every model
    for options in models:
        for adapter in dict.fromkeys(parse_modules(options.lora_modules or ())):
            offered.setdefault(adapter, []).append(options)
    taken = model_names(models)
    for adapter in offered:
        check_name(adapter.name)
        if adapter.name in taken:
            raise SetupError(f"The adapter {adapter.name!r} has the name of a model or another adapter. Change one.")
        taken.add(adapter.name)
    return [(adapter, _base_of(adapter, candidates)) for adapter, candidates in offered.items()]


def model_names(models: Sequence[ModelOptions]) -> set[str]:
    """The names that the models answer to, which no adapter may have."""
    return {name for options in models for name in (options.name, *(options.model_alias or ()))}


def check_name(name: str) -> None:
    if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable() and name == name.strip()):
        raise SetupError(
            f"{name[:MAX_NAME_LENGTH]!r} cannot name an adapter. Use 1 to {MAX_NAME_LENGTH} printable characters, "
            "with no space at either end."
        )


def parse_modules(values: Sequence[str]) -> Iterator[NamedAdapter]:
    """Parses values that are NAME=PATH or JSON. JSON from a variable arrives split at its spaces, and is rejoined."""
    words = iter(values)
    for text in words:
        if text.lstrip().startswith(("{", "[")):
            yield from _from_json(text, words)
        elif text:  # vLLM takes an empty value as none
            name, _, path = (part.strip() for part in text.partition("="))
            if not path:
                raise SetupError(f"--lora-modules has {text!r}. Give NAME=PATH, with a folder or a name on the Hub.")
            yield NamedAdapter(name, path)


def _from_json(text: str, further_words: Iterator[str]) -> list[NamedAdapter]:
    while True:
        try:
            found: NamedAdapter | list[NamedAdapter] = msgspec.json.decode(text, type=NamedAdapter | list[NamedAdapter])
            return found if isinstance(found, list) else [found]
        except ValueError as error:
            if "truncated" not in str(error) or (word := next(further_words, None)) is None:
                raise SetupError(
                    f"--lora-modules has {text}, which is not JSON with a name, a path and perhaps a base_model_name: "
                    f"{error}."
                ) from error
            text += f" {word}"


def _base_of(adapter: NamedAdapter, candidates: list[ModelOptions]) -> ModelOptions:
    if not (enabled := [each for each in candidates if each.enable_lora]):
        raise SetupError(f"--lora-modules has {adapter.name!r}, but its model takes no adapters. Add --enable-lora.")
    wanted = adapter.base_model_name
    named = [each for each in candidates if each.name == wanted] or [each for each in enabled if each.source == wanted]
    if named and not named[0].enable_lora:
        return _base_of(adapter, named)
    if len(bases := named or enabled) > 1:
        raise SetupError(
            f"The adapter {adapter.name!r} could be for any of: {', '.join(each.name for each in bases)}. Put "
            "lora-modules in its model's [[models]] table of --config, or give it that model's name as base_model_name."
        )
    if wanted is not None and not named:  # in vLLM it is only a label, which need not be a served name
        log.info("The adapter %s names %s as its base, and is served on %s.", adapter.name, wanted, bases[0].name)
    return bases[0]
