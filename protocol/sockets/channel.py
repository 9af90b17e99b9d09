"""A ZeroMQ socket on the running asyncio loop.

Frames go to a callback, because a future for each frame, as in `zmq.asyncio`, would slow the token path.
"""

import asyncio
import uuid
from collections.abc import Callable
from typing import cast

import zmq
from zmq.utils.monitor import parse_monitor_message

from ..faults import log_errors

_MESSAGES_PER_TURN = 64  # then the loop's other work gets a turn
# As plain numbers: arithmetic on pyzmq's enums, as in its `send_multipart`, costs more than a send.
_READABLE, _LAST, _MORE = int(zmq.POLLIN), int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)


class Channel:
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
        """Queues one multipart message without blocking. Returns False if it could not be queued."""
        try:
            for frame in frames[:-1]:
                self.socket.send(frame, _MORE)
            self.socket.send(frames[-1], _LAST)
        except zmq.ZMQError:  # the queue is full, the peer has gone, or this socket is closed
            return False
        finally:
            if self._is_readable():
                self._loop.call_soon(self._read)
        return True

    def close(self) -> None:
        if not self.socket.closed:
            self._loop.remove_reader(self.socket.fileno())
            self.socket.close(linger=0)

    def _read(self) -> None:
        for _ in range(_MESSAGES_PER_TURN):
            if not self._is_readable():
                return
            log_errors(self._on_frames, self.socket.recv_multipart(_LAST))
        self._loop.call_soon(self._read)

    def _is_readable(self) -> bool:
        return not self.socket.closed and bool(cast(int, self.socket.get(zmq.EVENTS)) & _READABLE)


class Monitor:
    """Passes each of a socket's connection events to a callback, with the event's descriptor or error code."""

    def __init__(self, watched: zmq.Socket[bytes], on_event: Callable[[int, int], None]) -> None:
        # pyzmq would name it after a descriptor, which the next socket may reuse before the name is free.
        name = f"inproc://{uuid.uuid4()}"
        watched.monitor(name)
        events = watched.context.socket(zmq.PAIR)
        events.set(zmq.RCVHWM, 0)  # a full queue would stop ZeroMQ's thread, and every connection with it
        events.connect(name)
        self._watched = watched
        self._on_event = on_event
        self._channel = Channel(events, self._receive)

    def close(self) -> None:
        """Stops monitoring. Call this before closing the watched socket."""
        if not self._watched.closed:
            self._watched.monitor(None, 0)
        self._channel.close()

    def _receive(self, frames: list[bytes]) -> None:
        message = parse_monitor_message(frames)
        self._on_event(message["event"], message["value"])
