"""Digests of a model's files. They depend on names and contents only, so two copies of a folder agree."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import msgspec

from .checkpoint import read_json, read_text
from .errors import SetupError

_TEXT_FILES = [
    "config.json",
    "tokenizer.json",
    "tiktoken.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "config_sentence_transformers.json",
    "sentence_*_config.json",
]


class _TextSettings(msgspec.Struct):
    """What a frontend takes from `config.json`."""

    model_type: object = None
    bos_token_id: object = None
    eos_token_id: object = None
    text_config: "_TextSettings | None" = None


def digest_of(values: Mapping[str, object]) -> str:
    """128 bits of the SHA-256 of some named values, whatever their order."""
    return hashlib.sha256(msgspec.json.encode(values, order="sorted")).hexdigest()[:32]


def text_files(folder: Path) -> list[Path]:
    """The files by which a frontend turns a request into tokens, and tokens into text."""
    return [path for pattern in _TEXT_FILES for path in sorted(folder.glob(pattern))]


def tokenizer_digest(folder: Path) -> str:
    """The digest of the `text_files`. A frontend uses only those workers whose digest equals its own."""
    return digest_of({path.relative_to(folder).as_posix(): _contents(path) for path in text_files(folder)})


def changed_while_loading(path: Path) -> SetupError:
    """The error for a model's file that was rewritten during start-up."""
    return SetupError(f"{path} changed while the model was loading. Start again once all its files are written.")


def _contents(path: Path) -> object:
    """The part of a file that the tokenizer digest covers.

    Settings that differ between fine-tunes and mean nothing to a frontend are left out, so one frontend can serve them
    all.
    """
    if path.name == "config.json" and path.with_name("generation_config.json").exists():
        return read_json(path, _TextSettings)
    if path.name in ("config.json", "generation_config.json"):  # config.json stands in for a missing generation config
        return read_json(path, dict[str, object]) | {"transformers_version": None}
    return read_text(path)
