"""ZeroMQ sockets that carry typed messages on the running asyncio loop.

A send never blocks: it says whether the message was queued, and even a queued one can be lost with its connection.
In a process with the cluster's secret they talk only to others that hold it. Without it, they stay on loopback.

Each delivery wakes two threads at either end, which costs more than most messages take to handle. So messages that
are posted in one turn of the loop travel together, a frame each, and so do the replies that they get at once.
"""

import asyncio
import functools
import socket
import time
from collections.abc import Callable
from typing import Any, Generic, TypeAlias, TypeVar

import msgspec
import zmq

from . import wire
from .addresses import Address, address_of
from .channel import Channel, Monitor
from .complaints import Complaints
from .credentials import GATE, Credentials
from .faults import contain
from .secret import require_secret

__all__ = ["Dialer", "Listener", "Peer", "address_of"]

Message = TypeVar("Message")
Peer: TypeAlias = bytes

UNACKNOWLEDGED_S = 10
"""A connection ends when the other host has acknowledged nothing for this long. A frozen process's kernel goes on
acknowledging, so that keeps its connections, which it would not with ZeroMQ's own heartbeats."""

UNREACHED_S = 15.0
"""A `Dialer` that has had no connection for this long says so."""

_CONNECT_TIMEOUT_S = 3  # then it starts again, where the kernel would back off for minutes
_REDIAL_S = 0.5
_REFUSALS = 3  # failed handshakes in a row; a peer that is dying explains one
_QUEUE_MESSAGES = 65_536
_MAX_SOCKETS = 16_384  # a `Dialer` takes three
_ENVELOPE_BYTES = 64  # room for what encryption adds to a frame


class Listener(Generic[Message]):
    """Takes over a listening TCP socket, and talks to the many `Dialer`s that connect to it.

    One that is `plain` asks for the secret like any other, but does not encrypt.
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
        self._complaints = Complaints()
        self._codec = _Codec(accepts, self.address)
        self._replies: dict[Peer, list[bytes]] = {}  # to the peer whose messages are being handled
        self._newcomers: set[int] = set()  # the connections accepted since a handshake last ended
        # A context of its own has its own gate, and its own thread: encrypting blocks holds up no token.
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        router = _open(self._context, zmq.ROUTER, bound)
        self._channel = Channel(router, self._receive)
        self._parts: list[Monitor | Channel] = [Monitor(router, self._on_event), self._channel]
        if credentials is not None:
            credentials.demand(router)
            self._parts.append(_open_gate(self._context, credentials))
        listening.setblocking(False)
        router.set(zmq.ROUTER_MANDATORY, 1)
        router.set(zmq.USE_FD, listening.detach())
        router.bind(bound.endpoint)

    def send(self, peer: Peer, message: msgspec.Struct) -> bool:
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
        self._replies[peer] = []
        self._codec.deliver(frames[1:], functools.partial(self._on_message, peer))
        if replies := self._replies.pop(peer):
            self._channel.send([peer, *replies])

    def _on_event(self, event: int, value: int) -> None:
        match event:
            case zmq.EVENT_ACCEPTED:
                self._newcomers.add(value)
            case zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL:  # as a probe of the port does
                self._newcomers.clear()
            case zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL:
                self._newcomers.clear()
                self._complaints.warn("%s refused a peer whose TOKENYARD_SECRET is not the same.", self.address)
            case zmq.EVENT_DISCONNECTED if value in self._newcomers:
                self._newcomers.remove(value)
                self._complaints.warn("%s dropped a connection that is not in the protocol.", self.address)


class Dialer(Generic[Message]):
    """Talks to one `Listener`. It connects and reconnects by itself, and queues what is sent meanwhile.

    `on_disconnect` is called when the connection is lost, and each time that it cannot be made. A name is looked up
    again at each try. Raises `SetupError` for an address that is malformed, or needs a secret that this process lacks.
    """

    def __init__(
        self,
        address: str,
        accepts: Any,
        on_message: Callable[[Message], None],
        on_disconnect: Callable[[], None] = lambda: None,
    ) -> None:
        self._address = Address.parse(address)
        if not self._address.is_loopback:
            require_secret(f"Connecting to {self._address.host}")
        self._credentials = Credentials.of_process(self._address.plain)
        self._on_message = on_message
        self._on_disconnect = on_disconnect
        self._complaints = Complaints()
        self._codec = _Codec(accepts, address)
        self._posted: list[bytes] = []
        self._loop = asyncio.get_running_loop()
        self._refusals = 0
        self._reached_s = time.monotonic()
        self._redial: asyncio.Handle | None = None
        dealer = _open(_dialers_context(), zmq.DEALER, self._address)
        dealer.set(zmq.AFFINITY, _THREAD_FOR_NAMES if self._address.ip is None else _THREAD_FOR_NUMBERS)
        dealer.set(zmq.CONNECT_TIMEOUT, _CONNECT_TIMEOUT_S * 1000)
        if self._credentials is not None:
            self._credentials.present(dealer)
        self._channel = Channel(dealer, self._receive)
        self._monitor = Monitor(dealer, self._on_event)
        dealer.connect(self._address.endpoint)

    def send(self, message: msgspec.Struct) -> bool:
        """Sends it now, after whatever has been posted."""
        if (frame := self._codec.encode(message)) is None:
            return False
        self._posted.append(frame)
        return self._flush()

    def post(self, message: msgspec.Struct) -> None:
        """Sends it when this turn of the loop is over."""
        if (frame := self._codec.encode(message)) is not None:
            if not self._posted:
                self._loop.call_soon(self._flush)
            self._posted.append(frame)

    def close(self) -> None:
        self._cancel_redial()
        self._monitor.close()
        self._channel.close()

    def _flush(self) -> bool:
        frames, self._posted = self._posted, []
        return not frames or self._channel.send(frames)

    def _receive(self, frames: list[bytes]) -> None:
        self._codec.deliver(frames, self._on_message)

    def _on_event(self, event: int, _: int) -> None:
        match event:
            case zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._refusals = 0
            case (
                zmq.EVENT_HANDSHAKE_FAILED_AUTH
                | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
                | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
            ):
                self._count_refusal()
            case zmq.EVENT_DISCONNECTED:
                # After a refusal or a bad frame, ZeroMQ gives up for good. Otherwise it says at once that it retries.
                self._cancel_redial()
                self._redial = self._loop.call_later(_REDIAL_S, self._start_again)
                self._reached_s = time.monotonic()
                self._on_disconnect()
            case zmq.EVENT_CLOSED:
                self._on_disconnect()
            case zmq.EVENT_CONNECT_RETRIED:
                self._cancel_redial()
                if time.monotonic() - self._reached_s >= UNREACHED_S:
                    self._complaints.warn("Nothing answers at %s. Still trying.", self._address)

    def _count_refusal(self) -> None:
        self._refusals += 1
        if self._refusals >= _REFUSALS:
            self._complaints.warn(
                "%s refuses this process, which has %s. Give every process the same TOKENYARD_SECRET. Still trying.",
                self._address,
                "no secret" if self._credentials is None else "a secret that it does not accept",
            )

    def _start_again(self) -> None:
        self._channel.socket.disconnect(self._address.endpoint)
        self._channel.socket.connect(self._address.endpoint)

    def _cancel_redial(self) -> None:
        if self._redial is not None:
            self._redial.cancel()


class _Codec:
    """The wire format for one socket. What does not fit it is logged and dropped."""

    def __init__(self, accepts: Any, address: str) -> None:
        self._decoder = wire.Decoder(accepts)
        self._address = address
        self._complaints = Complaints()

    def encode(self, message: msgspec.Struct) -> bytes | None:
        if len(frame := wire.encode(message)) <= wire.MAX_BYTES:
            return frame
        name = type(message).__name__
        self._complaints.warn("Dropped a %s of %d bytes at %s: it is too large.", name, len(frame), self._address)
        return None

    def deliver(self, frames: list[bytes], on_message: Callable[[Any], None]) -> None:
        for frame in frames:
            if (message := self._decode(frame)) is not None:
                contain(on_message, message)

    def _decode(self, frame: bytes) -> Any:
        try:
            return self._decoder.decode(frame)
        except wire.OtherVersion as kind:
            self._complaints.warn("Dropped a message at %s %s. Run one release everywhere.", self._address, kind)
        except wire.Undecodable as kind:
            self._complaints.warn("Dropped a message %s at %s: it is not in the protocol.", kind, self._address)
        return None


# ZeroMQ looks a name up on the thread that moves messages, where a slow resolver would silence every other peer.
_THREAD_FOR_NUMBERS, _THREAD_FOR_NAMES = 0b01, 0b10


@functools.cache
def _dialers_context() -> zmq.Context[zmq.Socket[bytes]]:
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context(io_threads=2)
    context.set(zmq.MAX_SOCKETS, _MAX_SOCKETS)
    return context


def _open(context: zmq.Context[zmq.Socket[bytes]], kind: int, address: Address) -> zmq.Socket[bytes]:
    zmq_socket = context.socket(kind)
    zmq_socket.set_hwm(_QUEUE_MESSAGES)
    zmq_socket.set(zmq.LINGER, 0)
    zmq_socket.set(zmq.IPV6, address.is_ipv6)
    zmq_socket.set(zmq.MAXMSGSIZE, wire.MAX_BYTES + _ENVELOPE_BYTES)  # a larger frame ends its connection, unread
    zmq_socket.set(zmq.TCP_MAXRT, UNACKNOWLEDGED_S * 1000)
    zmq_socket.set(zmq.TCP_KEEPALIVE, 1)  # so that an idle connection has something to acknowledge
    zmq_socket.set(zmq.TCP_KEEPALIVE_IDLE, max(UNACKNOWLEDGED_S // 2, 1))
    zmq_socket.set(zmq.TCP_KEEPALIVE_INTVL, 1)
    return zmq_socket


def _open_gate(context: zmq.Context[zmq.Socket[bytes]], credentials: Credentials) -> Channel:
    def answer(request: list[bytes]) -> None:
        gate.send(credentials.judge(request))

    gate = Channel(context.socket(zmq.REP), answer)
    gate.socket.bind(GATE)
    return gate
