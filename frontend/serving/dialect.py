"""What an API must provide to be served: a translation to the one request, and from the one stream of events."""

from collections.abc import Sequence
from typing import Protocol

import msgspec

from ..core.aggregator import Answer
from ..core.errors import RequestError
from ..core.events import Event
from ..inputs.model import Model, Skill
from ..inputs.request import Request


def data_frame(data: object) -> bytes:
    """A server-sent event with no name."""
    return b"data: %b\n\n" % msgspec.json.encode(data)


class ResponseWriter(Protocol):
    """Writes the answer to one request."""

    def whole(self, answer: Answer) -> object: ...

    def stream(self, events: Sequence[Event]) -> bytes:
        """Server-sent events. The `Usage` ends the stream."""

    def stream_failure(self, error: RequestError) -> bytes: ...


class ApiRequest(Protocol):
    """The body of a request for generation."""

    @property
    def model(self) -> str | None: ...

    @property
    def skill(self) -> Skill: ...

    @property
    def stream(self) -> bool: ...

    def request(self, model: Model) -> Request: ...

    def reply(self, model: Model, fingerprint: str) -> ResponseWriter:
        """`fingerprint` names the model that has answered."""
