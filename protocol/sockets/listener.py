"""The server end of a connection, to which many `Dialer`s connect."""

import functools
import socket
from collections.abc import Callable
from typing import Any, Generic, TypeAlias, TypeVar

import msgspec
import zmq

from .. import wire
from ..addresses import Address, address_of
from ..rate_limited_log import RateLimitedLog
from ..secret import require_secret
from .channel import Channel, Monitor
from .codec import Codec
from .credentials import REFUSAL_ADVICE, ZAP_ENDPOINT, Credentials
from .options import open_socket

Message = TypeVar("Message")
Peer: TypeAlias = bytes


class Listener(Generic[Message]):
    """Takes over a listening TCP socket, and talks to the many `Dialer`s that connect to it.

    A `plain` listener still requires the secret, but does not encrypt.
    """

    def __init__(
        self, listening: socket.socket, accepts: Any, on_message: Callable[[Peer, Message], None], plain: bool = False
    ) -> None:
        bound = Address(*listening.getsockname()[:2])
        if not bound.is_loopback:
            require_secret(f"Listening on {bound.host}")
        credentials = Credentials.of_process(plain)
        self.address = address_of(listening, plain and credentials is not None)
        self._on_message = on_message
        self._warnings = RateLimitedLog()
        self._codec = Codec(accepts, self.address)
        self._replies: dict[Peer, list[bytes]] = {}  # to the peer whose messages are being handled
        self._handshaking: set[int] = set()  # the connections accepted since a handshake last ended
        # A separate context has its own authenticator and I/O thread, so encrypting KV blocks delays no token.
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        router = open_socket(self._context, zmq.ROUTER, bound)
        self._channel = Channel(router, self._receive)
        self._parts: list[Monitor | Channel] = [Monitor(router, self._on_event), self._channel]
        if credentials is not None:
            credentials.configure_listener(router)
            self._parts.append(_open_authenticator(self._context, credentials))
        listening.setblocking(False)
        router.set(zmq.ROUTER_MANDATORY, 1)
        router.set(zmq.USE_FD, listening.detach())
        router.bind(bound.endpoint)

    def send(self, peer: Peer, message: msgspec.Struct) -> bool:
        """Sends a message, and returns whether it was queued. Replies to the peer being handled go as one batch."""
        if (frame := self._codec.encode(message)) is None:
            return False
        if peer in self._replies:
            self._replies[peer].append(frame)
            return True
        return self._channel.send([peer, frame])

    def close(self) -> None:
        for part in self._parts:
            part.close()
        self._context.term()

    def _receive(self, frames: list[bytes]) -> None:
        peer = frames[0]
        self._replies[peer] = [] if wire.other_version(frames[1]) is None else [wire.VERSION_FRAME]
        self._codec.deliver(frames[1:], functools.partial(self._on_message, peer))
        if replies := self._replies.pop(peer):
            self._channel.send([peer, *replies])

    def _on_event(self, event: int, value: int) -> None:
        match event:
            case zmq.EVENT_ACCEPTED:
                self._handshaking.add(value)
            case zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL:  # or a port probe
                self._handshaking.clear()
            case zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL:
                self._handshaking.clear()
                self._warnings.warn("%s refused a peer whose secret is not the same. %s", self.address, REFUSAL_ADVICE)
            case zmq.EVENT_DISCONNECTED if value in self._handshaking:
                self._handshaking.remove(value)
                self._warnings.warn("%s dropped a connection that is not in the protocol.", self.address)


def _open_authenticator(context: zmq.Context[zmq.Socket[bytes]], credentials: Credentials) -> Channel:
    """Binds the socket that answers ZeroMQ's questions about whether to admit a peer."""

    def answer(request: list[bytes]) -> None:
        authenticator.send(credentials.authenticate(request))

    authenticator = Channel(context.socket(zmq.REP), answer)
    authenticator.socket.bind(ZAP_ENDPOINT)
    return authenticator
