"""Finds a checkpoint's chat templates, in the files and in the order that transformers reads."""

from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from ...protocol.checkpoint import read_settings, read_text
from .chat_template import ChatTemplate


class _NamedTemplate(Struct):
    name: str
    template: str


class _Config(Struct):
    chat_template: str | list[_NamedTemplate] | dict[str, str] | None = None

    def by_name(self) -> dict[str, str]:
        if isinstance(self.chat_template, list):
            return {each.name: each.template for each in self.chat_template}
        return {"default": self.chat_template} if isinstance(self.chat_template, str) else self.chat_template or {}


def read_templates(
    folder: Path, override: Path | str | None, special_tokens: Mapping[str, str]
) -> tuple[ChatTemplate | None, ChatTemplate | None]:
    """Reads the default template and the template for requests with tools. An `override` replaces both."""
    sources = {"default": _override(override)} if override else _sources(folder)
    default, tool_use = (
        ChatTemplate(sources[name][0], str(sources[name][1]), special_tokens) if name in sources else None
        for name in ("default", "tool_use")
    )
    return default, tool_use


def _override(given: Path | str) -> tuple[str, Path | str]:
    """The source and the origin of `--chat-template`, which is the template itself if it has Jinja's markup."""
    if isinstance(given, str) and ("{{" in given or "{%" in given):
        return given, "--chat-template"
    return read_text(path := Path(given).expanduser()), path


def _sources(folder: Path) -> Mapping[str, tuple[str, Path | str]]:
    """The source and the file of each of the checkpoint's templates, by the template's name."""
    paths = {"default": folder / "chat_template.jinja", "tool_use": folder / "additional_chat_templates/tool_use.jinja"}
    if sources := {name: (read_text(path), path) for name, path in paths.items() if path.exists()}:
        return sources
    for path in (folder / "tokenizer_config.json", folder / "chat_template.json"):  # the second is a processor's
        named = read_settings(path, _Config).by_name()
        if sources := {name: (source, path) for name, source in named.items() if source}:
            return sources
    return {}
