"""The settings of a draft model, and the checks that it can draft for the served one. No weights are read."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from msgspec import structs

from ...protocol.errors import SetupError
from ...protocol.tasks import read_task
from ...protocol.tokenizer import read_tokenizer
from ..models.checkpoint import Checkpoint
from ..models.hf_config import read_hf_config
from ..models.registry import unsupported_reason
from ..settings import EngineSettings
from .model_source import ModelSource


def draft_settings(settings: EngineSettings) -> EngineSettings:
    """The settings under which the draft model would be served by itself, on one rank."""
    assert settings.draft_folder
    own = {"folder": settings.draft_folder, "quantize": settings.draft_quantize, "language_model_only": True}
    return structs.replace(settings, **own, hf_overrides={}, tensor_parallel=1, draft_folder=None, adapter_store=None)


@contextlib.contextmanager
def naming_the_draft_model() -> Iterator[None]:
    """Makes an error say that it is about the draft model, and name that model's own flag."""
    try:
        yield
    except SetupError as error:
        error.args = (f"The draft model cannot be used. {error}".replace("--quantize", "--draft-quantize"),)
        raise


def check_pair(folder: Path, draft_folder: Path) -> None:
    """Refuses a draft model that is not a native one with the served model's tokenizer.

    Added tokens may differ, as they often do within a family. At worst the draft model guesses wrongly around them.
    """
    if (task := read_task(draft_folder)) != "generate":
        raise SetupError(f"{draft_folder} is a model to {task}. Give one that generates text.")
    if reason := unsupported_reason(read_hf_config(draft_folder, {})):
        raise SetupError(f"{draft_folder} has {reason}, so it takes the transformers path, which cannot draft.")
    served, draft = (read_tokenizer(each).backend.get_vocab(with_added_tokens=False) for each in (folder, draft_folder))
    if served != draft:
        token = min(served.items() ^ draft.items(), key=lambda each: (each[1], each[0]))[0]
        raise SetupError(
            f"{draft_folder} has another tokenizer than {folder}: the id of the token {token!r} is "
            f"{draft.get(token, 'missing')} in the first and {served.get(token, 'missing')} in the second. Give a "
            "smaller model of the same family."
        )


def read_draft_source(settings: EngineSettings) -> ModelSource:
    own = draft_settings(settings)
    with naming_the_draft_model():
        return ModelSource.read(own, Checkpoint(Path(own.folder)))
