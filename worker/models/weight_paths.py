"""Finds which of the files in a model's folder hold its weights."""

from pathlib import Path

from msgspec import Struct

from ...protocol.checkpoint import config_path, read_json
from ...protocol.errors import SetupError

_WHOLE_FILE, _INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
_ONLY_SAFETENSORS = "Only safetensors weights are loaded, so convert pickled or GGUF weights to that format."


class _Index(Struct):
    weight_map: dict[str, str]


class _Config(Struct):
    transformers_weights: str | None = None  # the file or the index to load, in place of the usual ones


def weight_files(folder: Path) -> list[Path]:
    """The weight files that transformers would load from a folder. The model's identity covers these."""
    config = config_path(folder)
    if (named := read_json(config, _Config).transformers_weights) is not None:
        if not named.endswith((".safetensors", ".safetensors.index.json")):
            raise SetupError(f"{config} has the transformers_weights {named!r}. {_ONLY_SAFETENSORS}")
        path = _inside(folder, named, config)
    elif not (path := folder / _WHOLE_FILE).exists() and not (path := folder / _INDEX_FILE).exists():
        raise SetupError(f"{folder} has neither {_WHOLE_FILE} nor {_INDEX_FILE}. {_ONLY_SAFETENSORS}")
    if path.suffix != ".json":
        return [path]
    return [_inside(folder, name, path) for name in sorted(set(read_json(path, _Index).weight_map.values()))]


def _inside(folder: Path, name: str, source: Path) -> Path:
    """The path of a file that `source` names, which has to be inside the folder."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise SetupError(f"{source} names the file {name}, which is outside the model's folder. Move it in.")
    return folder / name
