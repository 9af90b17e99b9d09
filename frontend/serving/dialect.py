"""The protocols that an API dialect implements to serve generation.

`ApiRequest` translates a body into the frontend's `Request`, and `ResponseWriter` translates events into a response.
"""

from collections.abc import Iterable, Sequence
from typing import Protocol, runtime_checkable

from ..core.aggregator import Answer
from ..core.errors import RequestError
from ..core.events import Event
from ..inputs.conversation import Conversation
from ..inputs.model import Model, Skill
from ..inputs.request import Request
from .json_pieces import pieces


def data_frame(data: object) -> Iterable[bytes]:
    """The pieces of a server-sent event with no name, which has `data` as JSON."""
    return pieces(data, b"data: ", b"\n\n")


class ResponseWriter(Protocol):
    """Writes the response to one request in its dialect's format, either whole or as a stream."""

    def whole(self, answer: Answer) -> object:
        """The JSON body of a response that is not streamed. It may hold the lazy lists of `json_pieces`."""

    def stream(self, events: Sequence[Event]) -> Iterable[bytes]:
        """Encodes the next events as server-sent events, in pieces that each take a short time to make.

        All the pieces must be read before the writer is used again. A `Usage` event ends the stream.
        """

    def stream_failure(self, error: RequestError) -> bytes:
        """The server-sent events that end a stream which has failed after its headers were sent."""


@runtime_checkable
class HeartbeatWriter(Protocol):
    """A `ResponseWriter` whose dialect has an event for a silent stream, and reports no fingerprint."""

    def heartbeat(self) -> bytes:
        """Server-sent events that show that the request is alive, and add nothing to the answer."""


class ApiRequest(Protocol):
    """The decoded body of a request for generation, in any dialect."""

    @property
    def model(self) -> str | None: ...

    @property
    def priority(self) -> int: ...

    @property
    def skill(self) -> Skill:
        """What the model must be able to do to serve this request."""

    @property
    def stream(self) -> bool: ...

    def request(self, model: Model) -> Request:
        """Translates the body into the `Request` that all dialects share."""

    def writer(self, model: Model, fingerprint: str) -> ResponseWriter:
        """Makes the writer of the response. `fingerprint` identifies the model that is answering."""


class ChatBody(Protocol):
    """The decoded body of a chat request, as the routes that only render or count its prompt read it."""

    @property
    def cache_salt(self) -> str: ...

    def conversation(self, model: Model) -> Conversation: ...
