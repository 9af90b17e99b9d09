"""A model's task (generate, embed or rerank), read from its folder. Frontends, workers and the launcher must agree."""

from pathlib import Path
from typing import Literal, TypeAlias

from msgspec import Struct

from .checkpoint import config_path, read_settings
from .pipeline import MODEL_FILE, MODULES_FILE, ModelConfig, read_saved_pipeline

Task: TypeAlias = Literal["generate", "embed", "rerank"]


class _Config(Struct):
    architectures: list[str] | None = None


def read_task(folder: Path) -> Task:
    """The task of the model in `folder`. Raises `SetupError` if its settings cannot be served; reads no weights."""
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
