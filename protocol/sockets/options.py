"""The ZeroMQ options that both ends set."""

import zmq

from .. import wire
from ..addresses import Address

UNACKNOWLEDGED_S = 10
"""A connection ends when the other host has acknowledged nothing for this long.

A frozen process keeps its connections, since its kernel goes on acknowledging. With ZeroMQ's own heartbeats it would
lose them.
"""

_QUEUE_MESSAGES = 65_536
_ENVELOPE_BYTES = 64  # room for what encryption adds to a frame


def open_socket(context: zmq.Context[zmq.Socket[bytes]], kind: int, address: Address) -> zmq.Socket[bytes]:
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
