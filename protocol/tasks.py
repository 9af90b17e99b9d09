"""What a model is for, as its folder tells it. Frontends, workers and the launcher all have to agree on that."""

from pathlib import Path
from typing import Literal, TypeAlias

from msgspec import Struct

from .checkpoint import config_path, read_json

Task: TypeAlias = Literal["generate", "embed", "rerank"]


class _Config(Struct):
    architectures: list[str] | None = None


def read_task(folder: Path) -> Task:
    path = config_path(folder)
    if any(name.endswith("ForSequenceClassification") for name in read_json(path, _Config).architectures or []):
        return "rerank"
    return "embed" if (folder / "modules.json").exists() else "generate"
