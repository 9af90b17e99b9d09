"""The client end of a connection, which connects to a `Listener` and keeps reconnecting."""

import asyncio
import functools
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import msgspec
import zmq

from ..addresses import Address
from ..rate_limited_log import RateLimitedLog
from ..secret import require_secret
from .channel import Channel, Monitor
from .codec import Codec
from .credentials import REFUSAL_ADVICE, Credentials
from .options import open_socket

Message = TypeVar("Message")

UNREACHED_S = 15.0
"""A `Dialer` logs a warning once it has had no connection for this long."""

_CONNECT_TIMEOUT_S = 3  # then ZeroMQ tries afresh, where the kernel would back off for minutes
_REDIAL_S = 0.5
_REFUSALS = 3  # failed handshakes in a row before a warning; a dying peer can cause a single one
_MAX_SOCKETS = 16_384  # each `Dialer` takes three sockets
# ZeroMQ looks a name up on the thread that moves messages, where a slow resolver would silence every other peer.
_THREAD_FOR_NUMBERS, _THREAD_FOR_NAMES = 0b01, 0b10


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
        self._warnings = RateLimitedLog()
        self._codec = Codec(accepts, address)
        self._posted: list[bytes] = []
        self._loop = asyncio.get_running_loop()
        self._refusals = 0
        self._reached_s = time.monotonic()
        self._redial: asyncio.Handle | None = None
        dealer = open_socket(_dialers_context(), zmq.DEALER, self._address)
        dealer.set(zmq.AFFINITY, _THREAD_FOR_NAMES if self._address.ip is None else _THREAD_FOR_NUMBERS)
        dealer.set(zmq.CONNECT_TIMEOUT, _CONNECT_TIMEOUT_S * 1000)
        if self._credentials is not None:
            self._credentials.configure_dialer(dealer)
        self._channel = Channel(dealer, self._receive)
        self._monitor = Monitor(dealer, self._on_event)
        dealer.connect(self._address.endpoint)

    def send(self, message: msgspec.Struct) -> bool:
        """Sends a message now, after any that have been posted. Returns whether it was queued."""
        if (frame := self._codec.encode(message)) is None:
            return False
        self._posted.append(frame)
        return self._flush()

    def post(self, message: msgspec.Struct) -> None:
        """Sends a message at the end of this turn of the event loop, together with the others posted in that turn."""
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
                self._redial = self._loop.call_later(_REDIAL_S, self._reconnect)
                self._reached_s = time.monotonic()
                self._on_disconnect()
            case zmq.EVENT_CLOSED:
                self._on_disconnect()
            case zmq.EVENT_CONNECT_RETRIED:
                self._cancel_redial()
                if time.monotonic() - self._reached_s >= UNREACHED_S:
                    self._warnings.warn("Nothing answers at %s. Still trying.", self._address)

    def _count_refusal(self) -> None:
        self._refusals += 1
        if self._refusals >= _REFUSALS:
            self._warnings.warn(
                "%s refuses this process, which has %s. %s Still trying.",
                self._address,
                "no secret" if self._credentials is None else "a secret that it does not accept",
                REFUSAL_ADVICE,
            )

    def _reconnect(self) -> None:
        self._channel.socket.disconnect(self._address.endpoint)
        self._channel.socket.connect(self._address.endpoint)

    def _cancel_redial(self) -> None:
        if self._redial is not None:
            self._redial.cancel()


@functools.cache
def _dialers_context() -> zmq.Context[zmq.Socket[bytes]]:
    """The ZeroMQ context that all of this process's dialers share."""
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context(io_threads=2)
    context.set(zmq.MAX_SOCKETS, _MAX_SOCKETS)
    return context
