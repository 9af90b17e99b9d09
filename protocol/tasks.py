"""What a model is for, as its folder tells it. Frontends, workers and the launcher all have to agree on that."""

from pathlib import Path
from typing import Literal, TypeAlias

from msgspec import Struct

from .checkpoint import config_path
from .pipeline import MODEL_FILE, MODULES_FILE, ModelConfig, read_saved_pipeline, read_settings

Task: TypeAlias = Literal["generate", "embed", "rerank"]


class _Config(Struct):
    architectures: list[str] | None = None


def read_task(folder: Path) -> Task:
    """Also refuses a folder that cannot be served for its task, which takes no weights to tell."""
    architectures = read_settings(folder / "config.json", _Config).architectures or []
    task: Task = "generate"
    if (folder / MODULES_FILE).exists():
        task = "rerank" if read_settings(folder / MODEL_FILE, ModelConfig).model_type == "CrossEncoder" else "embed"
    if any(name.endswith("ForSequenceClassification") for name in architectures):
        task = "rerank"
    if task != "generate":
        read_saved_pipeline(folder, task)
    config_path(folder)
    return task
