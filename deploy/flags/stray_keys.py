"""Refuses a command line on which a key could be taken for something else, and so be exposed or left out.

No message here quotes a word that may be a key.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from typer import TyperException
from typer.core import TyperGroup, TyperOption

from ...protocol.errors import SetupError
from .command_line import ServingCommand
from .spellings import Word, known_flags

KEY_FLAGS = frozenset({"--api-key", "--admin-key"})
_URL_LOGIN = re.compile(r"(?<=://)\S*@")
# The arguments that cannot be mistaken for a key, by command. They may follow one.
_UNMISTAKABLE = {"bench": re.compile(r"https?://.+"), "drain": re.compile(r"(worker|prefill|decode)-[0-9a-f]{8}")}


class KeyCheckingGroup(TyperGroup):
    """The group of commands. It checks a command's arguments for stray keys before the parser can quote one."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, command, words = super().resolve_command(ctx, args)
        if name is not None and command is not None:
            _check_words(name, words, _flags(command, command.get_params(ctx)))
        return name, command, words

    def invoke(self, ctx: Any) -> Any:
        """Runs the command. A usage error may quote a misplaced URL, whose user and password are then left out."""
        try:
            return super().invoke(ctx)
        except TyperException as error:
            error.message = _URL_LOGIN.sub("", error.message)
            raise


def _flags(command: object, parameters: Sequence[Any]) -> dict[str, bool]:
    """Whether each of a command's flags takes a value."""
    if isinstance(command, ServingCommand):
        return {name: flag.takes != "nothing" for name, flag in known_flags(parameters).items()}
    options = [each for each in parameters if isinstance(each, TyperOption)]
    return {flag: not each.is_flag for each in options for flag in (*each.opts, *each.secondary_opts)}


def _check_words(command: str, words: Sequence[str], flags: Mapping[str, bool]) -> None:
    """Refuses a key flag whose neighbouring words are ambiguous. `flags` says whether each flag takes a value."""

    def is_flag(word: str) -> bool:
        return word == "--" or Word.of(word).name in flags

    for place, word in enumerate(words):
        flag, _, attached = Word.of(word)
        if flag not in KEY_FLAGS:
            continue
        if "--" in words[:place]:
            raise SetupError(f"{flag} comes after --, where it is no flag. Put it before.")
        if place and (before := Word.of(words[place - 1])).value is None and flags.get(before.name):
            raise SetupError(
                f"{before.name} has no value, and would take {flag} for one. Give it a value, or leave it out."
            )
        if flag not in flags:
            continue  # the parser refuses it, and quotes only its name
        key, *after = words[place:] if attached is not None else words[place + 1 :] or ["--"]
        if attached is None and is_flag(key):
            raise SetupError(f"{flag} has no key after it. Give it one, or leave it out to have none.")
        argument = _UNMISTAKABLE.get(command)
        if after and not is_flag(after[0]) and not (argument and argument.fullmatch(after[0])):
            raise SetupError(
                f"The word after the key of {flag} is not a flag that `{command}` knows, and may be another key. "
                f"Repeat {flag} for each key, as in {flag} KEY1 {flag} KEY2. Put models and other arguments first, "
                "before the flags, and leave out a flag that is unknown here."
            )
