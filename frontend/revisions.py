"""Applies a reload to a running frontend: its models, its keys and its certificate."""

import asyncio
import gc
import ssl
from collections.abc import Container
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from ..protocol.adapter import AdapterId
from ..protocol.heap import release_freed_memory
from ..protocol.reloading import Version
from ..protocol.routing import WorkerId
from .api.service import Service
from .asgi.tls import Certificates, load_context
from .inputs.model import Model
from .inputs.registry import ModelRegistry
from .inputs.versions import LoadedModel, ModelVersions, load_models
from .settings import FrontendSettings


class Revision(NamedTuple):
    """A frontend's settings, with every file that they name already loaded, so that applying them cannot fail."""

    settings: FrontendSettings
    models: list[LoadedModel]
    tls: ssl.SSLContext | None

    @classmethod
    def load(cls, settings: FrontendSettings, loaded: list[LoadedModel]) -> "Revision":
        """Reads the files, except those of a `loaded` model that is unchanged. Raises `SetupError` for a bad one."""
        models = load_models(settings.models, loaded)
        release_freed_memory()  # even a model that is unchanged has had its tokenizer's files read
        return cls(settings, models, load_context(settings.tls) if settings.tls else None)

    @property
    def tokenizers(self) -> dict[str, str]:
        return dict(model.version for model in self.models)


class Frontend:
    """A running frontend as a reload sees it: it applies each `Revision` to the `Service`, and reports its progress.

    An open request keeps the model and the caller that it began with.
    """

    def __init__(self, revision: Revision, service: Service) -> None:
        self.settings = revision.settings
        self.certificates = Certificates(revision.tls) if revision.tls else None
        self._service = service
        self._versions = ModelVersions(revision.models)
        self._usable: tuple[object, ...] = ()  # the latest arguments to `FleetClient.use`
        # glibc gives each thread a heap of its own, and parsing a tokenizer leaves a few MiB in the one that it used.
        self._loading_thread = ThreadPoolExecutor(1, "reload")

    @property
    def models(self) -> list[str]:
        """The names of the models in the latest revision."""
        return [model.settings.name for model in self._versions.wanted]

    @property
    def switching(self) -> list[str]:
        """The names of the latest revision's models that take no requests yet, for lack of workers."""
        return self._versions.switching

    @property
    def needed(self) -> list[Version]:
        """The model versions that the latest revision drops, but that still take requests or have open ones."""
        return sorted(self._versions.superseded)

    @property
    def adapters(self) -> tuple[str, list[AdapterId]]:
        """The revision of the `AdapterList` that is being served, and the ids of the adapters of open requests."""
        models = self._service.models_in_use.values()
        in_use = {each.adapter.id for each in models if isinstance(each, Model) and each.adapter}
        return self._service.client.adapters.revision, sorted(in_use)

    async def load(self, settings: FrontendSettings) -> Revision:
        """Loads a revision on a thread, and changes nothing. Raises `SetupError`."""
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._loading_thread, Revision.load, settings, self._versions.wanted)

    def apply(self, revision: Revision) -> None:
        """Applies the keys and the certificate at once. `follow_workers` applies each model once it has workers."""
        self.settings, self._versions.wanted = revision.settings, revision.models
        self._service.use_access(revision.settings.access)
        self._service.start_series(self.models)
        if self.certificates and revision.tls:
            self.certificates.current = revision.tls

    def follow_workers(self, withheld: Container[WorkerId]) -> None:
        """Lets each model's newest version take requests once it has enough workers, not counting the `withheld`."""
        versions, service = self._versions, self._service
        self._choose_workers(withheld)
        if versions.advance(service.membership.ready_count):
            service.use_models(ModelRegistry(each.model for each in versions.serving))
            self._choose_workers(withheld)
        if versions.release(service.models_in_use.values()):
            gc.collect()  # an ended request's exception may hold its model in a cycle
            release_freed_memory()

    def _choose_workers(self, withheld: Container[WorkerId]) -> None:
        usable = dict(model.version for model in self._versions.serving), self._versions.known, withheld
        if usable != self._usable:
            self._usable = usable
            self._service.client.use(*usable)
