"""Loads a frontend's models, and decides which version of each takes requests while a reload replaces its workers."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from ...protocol.file_stamps import stamp_of
from ...protocol.identity import changed_while_loading, tokenizer_digest
from ...protocol.reloading import Version
from ..settings import ModelSettings
from .model import AnyModel, Model, load_any_model


class LoadedModel(NamedTuple):
    """A model as it was read from its folder at one time."""

    settings: ModelSettings
    tokenizer: str  # the digest of the files that were read
    stamp: str  # the `stamp_of` every file that may have been read
    model: AnyModel

    @property
    def version(self) -> Version:
        return self.settings.name, self.tokenizer


def load_models(models: Iterable[ModelSettings], loaded: Iterable[LoadedModel] = ()) -> list[LoadedModel]:
    """Loads each model's tokenizer and configs. Raises `SetupError` for a bad file.

    One that is among the `loaded` and has not changed is kept, since parsing a tokenizer holds up every stream.
    """
    by_name = {each.settings.name: each for each in loaded}
    return [_load(settings, by_name.get(settings.name)) for settings in models]


def _load(settings: ModelSettings, old: LoadedModel | None) -> LoadedModel:
    folder = Path(settings.folder)
    stamp, tokenizer = stamp_of(_sources(settings)), tokenizer_digest(folder)
    if old and (old.settings, old.tokenizer, old.stamp) == (settings, tokenizer, stamp):
        return old
    model = load_any_model(settings)
    if tokenizer_digest(folder) != tokenizer:  # so the digest may not describe what was read
        raise changed_while_loading(folder)
    if isinstance(model, Model):
        _ = model.tokenizer.utf8  # made now, or the first request would stall the loop
    return LoadedModel(settings, tokenizer, stamp, model)


def _sources(settings: ModelSettings) -> list[Path]:
    """The files that a model may be loaded from, besides those in its tokenizer digest."""
    folder = Path(settings.folder)
    named = settings.chat_template, settings.blocked_phrases, f"{settings.generation_config}/generation_config.json"
    return [
        *folder.glob("*.json"),
        *folder.glob("*/*.json"),
        *(Path(os.path.expanduser(each)) for each in named if each),  # noqa: PTH111 - a template may start with ~
    ]


class ModelVersions:
    """Tracks a frontend's models through a reload.

    The config asks for the `wanted` models, and the `serving` ones take new requests. The two lists differ until the
    wanted models have workers. A model that has stopped serving is remembered until its open requests end.
    """

    def __init__(self, models: Iterable[LoadedModel]) -> None:
        self.wanted = list(models)
        self.serving = self.wanted
        self._retired: list[LoadedModel] = []  # they take no more requests, and may have open ones
        self._past: set[Version] = set()  # every version that has served

    @property
    def known(self) -> set[Version]:
        """The versions whose workers this frontend accepts: the wanted ones, and all that have taken requests."""
        return self._past | {model.version for model in (*self.wanted, *self.serving)}

    @property
    def switching(self) -> list[str]:
        """The names of the wanted models that take no requests yet."""
        serving = {model.version for model in self.serving}
        return [model.settings.name for model in self.wanted if model.version not in serving]

    @property
    def superseded(self) -> set[Version]:
        """The versions that are not wanted, and still take requests or have open ones."""
        return {model.version for model in (*self.serving, *self._retired)} - {model.version for model in self.wanted}

    def advance(self, ready_workers: Callable[[Version], int]) -> bool:
        """Lets each wanted model take requests if it can now, and returns whether `serving` has changed.

        A new model waits for its first worker. A new tokenizer waits until it has as many workers as the old one, so
        that at least half of the model's workers are always in use.
        """
        before = {model.settings.name: model for model in self.serving}
        serving = []
        for new in self.wanted:
            old = before.get(new.settings.name)
            same_tokenizer = old is not None and old.version == new.version
            if same_tokenizer or ready_workers(new.version) >= max(ready_workers(old.version) if old else 0, 1):
                serving.append(new)
            elif old:
                serving.append(old)
        if not serving or list(map(id, serving)) == list(map(id, self.serving)):
            return False
        self._retired += self.serving
        self._past |= {model.version for model in self.serving}
        self.serving = serving
        return True

    def release(self, in_use: Iterable[AnyModel]) -> bool:
        """Forgets the models that take no more requests, once no open request has them `in_use`. True if any went."""
        if count := len(self._retired):
            bases = (each.base if isinstance(each, Model) and each.base else each for each in in_use)
            used = set(map(id, bases)) - {id(each.model) for each in self.serving}
            self._retired = [each for each in self._retired if id(each.model) in used]
        return len(self._retired) < count
