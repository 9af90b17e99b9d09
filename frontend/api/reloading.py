"""A frontend's side of a reload: the route that asks for one, and the change of its models, keys and certificate."""

import asyncio
import ssl
from collections.abc import Awaitable, Callable, Container
from typing import NamedTuple, TypeAlias

from fastapi import FastAPI, Response
from fastapi import Request as HttpRequest
from msgspec import Struct

from ...protocol.adapter import AdapterId
from ...protocol.reloading import AdapterChange, Outcome, Version
from ...protocol.routing import WorkerId
from ..asgi.bodies import read_body
from ..asgi.context import RequestContext
from ..asgi.responses import JsonResponse
from ..asgi.schemas import Schemas
from ..asgi.tls import Certificates, load_context
from ..core.errors import InvalidRequest
from ..inputs.model import Model
from ..inputs.registry import ModelRegistry
from ..inputs.versions import LoadedModel, ModelVersions, load_models
from ..settings import FrontendSettings
from .service import Service

Reload: TypeAlias = Callable[[AdapterChange | None], Awaitable[Outcome]]
"""Has the fleet reload or, given a change to its adapters, make only that."""


class Revision(NamedTuple):
    """A frontend's settings, with all that they name loaded, so that putting them in force cannot fail."""

    settings: FrontendSettings
    models: list[LoadedModel]
    tls: ssl.SSLContext | None

    @classmethod
    def load(cls, settings: FrontendSettings, loaded: list[LoadedModel]) -> "Revision":
        """Reads the files, except those of a `loaded` model that is unchanged. Raises `SetupError` for a bad one."""
        return cls(settings, load_models(settings.models, loaded), load_context(settings.tls) if settings.tls else None)

    @property
    def tokenizers(self) -> dict[str, str]:
        return dict(model.version for model in self.models)


class Frontend:
    """Puts revisions in force in a `Service`. An open request keeps the model and the caller that it began with."""

    def __init__(self, revision: Revision, service: Service) -> None:
        self.settings = revision.settings
        self.certificates = Certificates(revision.tls) if revision.tls else None
        self._service = service
        self._versions = ModelVersions(revision.models)
        self._usable: tuple[object, ...] = ()  # what the client was last told

    @property
    def models(self) -> list[str]:
        """The names of the models in its config."""
        return [model.settings.name for model in self._versions.wanted]

    @property
    def switching(self) -> list[str]:
        return self._versions.switching

    @property
    def needed(self) -> list[Version]:
        """The versions that its config lacks, and that still take requests or have open ones."""
        return sorted(self._versions.superseded)

    @property
    def adapters(self) -> tuple[str, list[AdapterId]]:
        """The revision of the list of adapters that it serves, and the adapters that its open requests have."""
        models = self._service.models_in_use.values()
        in_use = {each.adapter.id for each in models if isinstance(each, Model) and each.adapter}
        return self._service.client.adapters.revision, sorted(in_use)

    async def load(self, settings: FrontendSettings) -> Revision:
        """Loads a revision on a thread, and changes nothing. Raises `SetupError`."""
        return await asyncio.to_thread(Revision.load, settings, self._versions.wanted)

    def apply(self, revision: Revision) -> None:
        """Puts the keys and the certificate in force. The models follow in `follow_workers`, as they get workers."""
        self.settings, self._versions.wanted = revision.settings, revision.models
        self._service.use_access(revision.settings.access)
        self._service.start_series(self.models)
        if self.certificates and revision.tls:
            self.certificates.current = revision.tls

    def follow_workers(self, withheld: Container[WorkerId]) -> None:
        """Lets each model's newest version take requests once it has the workers. The `withheld` ones get none."""
        versions, service = self._versions, self._service
        self._choose_workers(withheld)
        if versions.advance(service.membership.ready_count):
            service.use_models(ModelRegistry(each.model for each in versions.serving))
            self._choose_workers(withheld)
        versions.release(service.models_in_use.values())

    def _choose_workers(self, withheld: Container[WorkerId]) -> None:
        usable = dict(model.version for model in self._versions.serving), self._versions.known, withheld
        if usable != self._usable:
            self._usable = usable
            self._service.client.use(*usable)


class Reloaded(Struct):
    message: str


class ReloadFailed(InvalidRequest):
    """The config is at fault, or a model is. It is a 400, since clients retry after a 409 or any 5xx."""

    code = "reload_failed"


def add_routes(app: FastAPI, service: Service, schemas: Schemas, reload: Reload | None) -> None:
    @app.post("/fleet/reload", openapi_extra=schemas.operation(Reloaded))
    async def reload_fleet(http: HttpRequest) -> Response:
        """Rereads the config, the keys and the certificate, and answers when the fleet has changed to match.

        Takes an admin key, or loopback if none is set.
        """
        context = RequestContext.of(http)
        service.access_policy.require_operator(context.caller, context.headers, http.client.host if http.client else "")
        if http.url.query or bytes(await read_body(http)).strip() not in (b"", b"{}"):
            raise InvalidRequest("A reload takes no body and no query. The server rereads its own files.")
        if reload is None:
            raise ReloadFailed("This server cannot reload, since it was started for one job.")
        if not (outcome := await reload(None)).succeeded:
            raise ReloadFailed(outcome.message)
        return JsonResponse(Reloaded(outcome.message))
