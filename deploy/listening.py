"""The launcher's listening sockets. It holds them, so clients queue while the process behind one is replaced."""

import errno
import ipaddress
import os
import socket

from ..protocol.errors import SetupError

_BACKLOG = 4096


def listen(host: str, port: int) -> socket.socket:
    try:
        # Where a name such as localhost has both kinds of address, IPv4 is the one that every client tries.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    except (socket.gaierror, UnicodeError) as error:
        raise SetupError(f"--host {host!r} is not an address or a known name. Try 127.0.0.1 or 0.0.0.0.") from error
    try:
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SetupError(f"Port {port} on {host} is in use. Stop what holds it, or pass another --port.") from error
        raise SetupError(f"Cannot listen on {host}, port {port}: {os.strerror(error.errno or 0)}.") from error


def url_of(listening: socket.socket) -> str:
    """Where a client on this machine reaches the socket."""
    host, port, *_ = listening.getsockname()
    everywhere = ipaddress.ip_address(host).is_unspecified
    if listening.family == socket.AF_INET6:
        return f"http://[{'::1' if everywhere else host}]:{port}"
    return f"http://{'127.0.0.1' if everywhere else host}:{port}"
