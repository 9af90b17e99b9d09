"""ZeroMQ sockets that carry typed messages on the running asyncio loop.

A send never blocks: it says whether the message was queued, and even a queued one can be lost with its connection.
Messages are handed to a callback, since a future for each, as in `zmq.asyncio`, would be paid on the token path.
"""

import asyncio
import logging
import socket
import uuid
from collections.abc import Callable
from typing import Any, Generic, TypeAlias, TypeVar, cast

import msgspec
import zmq

log = logging.getLogger(__name__)

Message = TypeVar("Message")
Peer: TypeAlias = bytes

_QUEUE_MESSAGES = 65_536
_MESSAGES_PER_TURN = 64  # then the loop's other work gets a turn
_READABLE = int(zmq.POLLIN)
_DISCONNECTS = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED


def address_of(listening: socket.socket) -> str:
    """What a `Dialer` connects to, to reach the `Listener` on this socket."""
    host, port = listening.getsockname()
    return f"tcp://{host}:{port}"


class Listener(Generic[Message]):
    """Takes over a listening TCP socket, and talks to the many `Dialer`s that connect to it."""

    def __init__(self, listening: socket.socket, accepts: Any, on_message: Callable[[Peer, Message], None]) -> None:
        self.address = address_of(listening)
        self._decoder = msgspec.msgpack.Decoder(accepts)
        self._channel = _Channel(_open(zmq.ROUTER), self._receive)
        self._on_message = on_message
        listening.setblocking(False)
        self._channel.socket.set(zmq.ROUTER_MANDATORY, 1)
        self._channel.socket.set(zmq.USE_FD, listening.detach())
        self._channel.socket.bind(self.address)

    def send(self, peer: Peer, message: msgspec.Struct) -> bool:
        return self._channel.send([peer, msgspec.msgpack.encode(message)])

    def close(self) -> None:
        self._channel.close()

    def _receive(self, frames: list[bytes]) -> None:
        if (message := _decode(self._decoder, frames[-1])) is not None:
            self._on_message(frames[0], message)


class Dialer(Generic[Message]):
    """Talks to one `Listener`. It connects and reconnects by itself, and queues what is sent meanwhile.

    `on_disconnect` is called when the connection is lost, and each time that it cannot be made.
    """

    def __init__(
        self,
        address: str,
        accepts: Any,
        on_message: Callable[[Message], None],
        on_disconnect: Callable[[], None] = lambda: None,
    ) -> None:
        self._decoder = msgspec.msgpack.Decoder(accepts)
        self._channel = _Channel(_open(zmq.DEALER), self._receive)
        self._on_message = on_message
        # pyzmq would name the monitor after a descriptor, which the next socket may reuse before the name is free.
        disconnects = self._channel.socket.get_monitor_socket(_DISCONNECTS, f"inproc://{uuid.uuid4()}")
        self._monitor = _Channel(disconnects, lambda _: on_disconnect())
        self._channel.socket.connect(address)

    def send(self, message: msgspec.Struct) -> bool:
        return self._channel.send([msgspec.msgpack.encode(message)])

    def close(self) -> None:
        if not self._channel.socket.closed:
            self._channel.socket.disable_monitor()
        self._monitor.close()
        self._channel.close()

    def _receive(self, frames: list[bytes]) -> None:
        if (message := _decode(self._decoder, frames[-1])) is not None:
            self._on_message(message)


class _Channel:
    """Hands each message on a socket to a callback.

    ZeroMQ's descriptor signals only that the socket's state changed, and any call on the socket may swallow that
    signal. So the socket is read until it is empty, and looked at again after every send.
    """

    def __init__(self, zmq_socket: zmq.Socket[bytes], on_frames: Callable[[list[bytes]], None]) -> None:
        self.socket = zmq_socket
        self._on_frames = on_frames
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self.socket.fileno(), self._read)
        self._loop.call_soon(self._read)

    def send(self, frames: list[bytes]) -> bool:
        try:
            self.socket.send_multipart(frames, zmq.DONTWAIT)
        except zmq.ZMQError:  # the queue is full, the peer has gone, or this socket is closed
            return False
        finally:
            self._loop.call_soon(self._read)
        return True

    def close(self) -> None:
        if not self.socket.closed:
            self._loop.remove_reader(self.socket.fileno())
            self.socket.close(linger=0)

    def _read(self) -> None:
        for _ in range(_MESSAGES_PER_TURN):
            if self.socket.closed or not cast(int, self.socket.get(zmq.EVENTS)) & _READABLE:
                return
            frames = self.socket.recv_multipart(zmq.DONTWAIT)
            try:
                self._on_frames(frames)
            except Exception:
                log.exception("Failed to handle a message")
        self._loop.call_soon(self._read)


def _open(kind: int) -> zmq.Socket[bytes]:
    zmq_socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    zmq_socket.set_hwm(_QUEUE_MESSAGES)
    zmq_socket.set(zmq.LINGER, 0)
    return zmq_socket


def _decode(decoder: msgspec.msgpack.Decoder[Any], frame: bytes) -> Any:
    try:
        return decoder.decode(frame)
    except msgspec.DecodeError as error:
        log.warning("Dropped a message that is not in the protocol: %s", error)
        return None
