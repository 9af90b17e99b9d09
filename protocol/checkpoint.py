"""Reads the small text files in a model's folder, with errors that name the file."""

import json
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from .errors import SetupError

Contents = TypeVar("Contents")
Settings = TypeVar("Settings", bound=msgspec.Struct)


def read_text(path: Path) -> str:
    """The file's text, less the byte-order mark and the line ends that Windows editors add."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise SetupError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def read_json(path: Path, contents: type[Contents], default: Contents | None = None) -> Contents:
    """Parses a JSON file into the type `contents`. If the file is missing, returns `default` where one is given."""
    if default is not None and not path.exists():
        return default
    try:
        # Python's parser, because transformers writes NaN and Infinity into these files, bare or wrapped.
        fields = json.loads(read_text(path), object_hook=_special_float)
    except (ValueError, TypeError) as error:
        raise SetupError(f"{path} is malformed: {error}.") from error
    return convert_json(fields, contents, path)


def read_settings(path: Path, shape: type[Settings]) -> Settings:
    """Parses a JSON file into the struct `shape`. A missing file leaves every setting at its default."""
    return read_json(path, shape) if path.exists() else shape()


def convert_json(fields: object, contents: type[Contents], origin: Path | str) -> Contents:
    """Converts parsed JSON to the type `contents`. An error says that it came from `origin`."""
    try:
        return msgspec.convert(fields, contents)
    except msgspec.ValidationError as error:
        raise SetupError(f"{origin} is malformed: {error}.") from error


def _special_float(fields: dict[str, Any]) -> object:
    """Unwraps `{"__float__": "NaN"}`, which is how transformers stores a float that JSON cannot hold."""
    return float(fields["__float__"]) if fields.keys() == {"__float__"} else fields


def config_path(folder: Path) -> Path:
    """The path of a model's `config.json`. Raises `SetupError` for a folder with an adapter or with no config."""
    path = folder / "config.json"
    if (folder / "adapter_config.json").exists():
        raise SetupError(f"{folder} holds an adapter. Serve its base model, with --enable-lora --lora-modules.")
    if not path.exists():
        raise SetupError(f"{folder} has no config.json. A model needs one, and safetensors weights. GGUF is not read.")
    return path
