"""Reads a serving command's line as `vllm serve` would, and hands Typer the same line in Tokenyard's own flags."""

import logging
import re
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from typer import TyperException
from typer.core import TyperCommand

from ...protocol.errors import SetupError
from ..logs import LogStyle, log_as
from .spellings import Flag, Setting, Word, as_text, known_flags, translate

log = logging.getLogger(__name__)

_BARE, _ADAPTER = re.compile(r"(?!-)"), re.compile(r"\{|(?![-/.~])[^=]+=")
_ADVICE_ON_UNKNOWN = (
    "If it is one of vLLM's, it has no counterpart here, so leave it out. docs/vllm.md lists those that carry over, "
    "and says what to use for the features that are missing."
)


class ServingCommand(TyperCommand):
    """A command that takes vLLM's flags and spellings. It sets the log up, and says there which flags it ignores."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flags = known_flags(self.get_params(ctx))
        settings, others = _read(args, flags)
        flags_given(ctx).update(each.flag for each in settings)
        own = translate(settings, notices_of(ctx))
        try:
            return super().parse_args(ctx, [*(word for each in own for word in _words(each, flags)), *others])
        except TyperException as error:
            if hasattr(error, "possibilities"):  # only the error for an unknown flag has them, and its class is private
                error.message, error.possibilities = f"{error.format_message()}. {_ADVICE_ON_UNKNOWN}", None
            raise

    def invoke(self, ctx: Any) -> Any:
        log_as(ctx.info_name, LogStyle(ctx.params["log_format"], ctx.params["log_level"]))
        for notice in dict.fromkeys(notices_of(ctx)):
            log.info("%s", notice)
        return super().invoke(ctx)


def notices_of(context: Any) -> list[str]:
    """The lines for a `ServingCommand` to log, once its flags have said how to log."""
    notices: list[str] = context.meta.setdefault("notices", [])
    return notices


def flags_given(context: Any) -> set[str]:
    """The flags on a `ServingCommand`'s line, before they are translated."""
    flags: set[str] = context.meta.setdefault("flags_given", set())
    return flags


def _read(words: list[str], flags: Mapping[str, Flag]) -> tuple[list[Setting], list[str]]:
    """Splits a line into its settings and its other words: the models, and unknown flags for Typer to refuse.

    A flag takes several values only once a model is named, which in vLLM comes first. Before that, a word that follows
    the flag's value is the model, unless it has the form of an adapter.
    """
    settings: list[Setting] = []
    others: list[str] = []
    has_model_flag, queue = any(Word.of(text).name == "--model" for text in words), deque(words)
    while queue and queue[0] != "--":
        word = Word.of(text := queue.popleft())
        if (flag := flags.get(word.name)) is None:
            others.append(text)
            continue
        value = _take_value(word, queue, flags)
        if flag.name == "--model":
            others.append(value)
        elif flag.takes == "values" and word.value is None and (others or has_model_flag):
            settings.append(flag.setting([value, *_take_words(queue, _BARE)], word.path))
        elif flag.name == "--lora-modules":
            settings.append(flag.setting([value, *_take_words(queue, _ADAPTER)], word.path))
        else:
            settings.append(flag.setting(value, word.path))
    return settings, [*others, *queue]


def _take_value(word: Word, queue: deque[str], flags: Mapping[str, Flag]) -> str:
    if word.value is not None:
        return word.value
    if flags[word.name].takes == "nothing":  # left to itself, the word in `--enable-prefix-caching False` is a model
        return queue.popleft() if queue and queue[0].lower() in ("true", "false") else "true"
    if not queue or Word.of(queue[0]).name in flags:
        raise SetupError(f"{word.name} has no value. Give it one, or leave it out.")
    return queue.popleft()


def _take_words(queue: deque[str], start: re.Pattern[str]) -> Iterator[str]:
    while queue and start.match(queue[0]):
        yield queue.popleft()


def _words(setting: Setting, flags: Mapping[str, Flag]) -> list[str]:
    name, value = setting.flag, as_text(setting.value)
    if name in flags and flags[name].takes == "nothing":
        return [name if value == "true" else name.replace("--", "--no-", 1)]
    return [f"{name}={each}" for each in ([value] if isinstance(value, str) else value)]
