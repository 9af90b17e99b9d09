"""Turns the addresses in flags into sockets, and into addresses for others."""

import errno
import ipaddress
import os
import socket

from ..protocol.addresses import Address
from ..protocol.errors import SetupError
from ..protocol.secret import current_secret, require_secret, use_secret
from .user_secret import user_secret

_BACKLOG = 4096


def listen(host: str, port: int) -> socket.socket:
    """Opens a listening TCP socket. The launcher keeps it open, so clients queue while its process is replaced."""
    try:
        # Where a name such as localhost has both kinds of address, IPv4 is the one that every client tries.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    except (socket.gaierror, UnicodeError) as error:
        raise SetupError(f"--host {host!r} is not an address or a known name. Try 127.0.0.1 or 0.0.0.0.") from error
    try:
        # `::` stands for all the machine's addresses, and Python would leave out those of IPv4.
        both_families = address[0] == "::" and socket.has_dualstack_ipv6()
        return socket.create_server(address, family=family, backlog=_BACKLOG, dualstack_ipv6=both_families)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SetupError(f"Port {port} on {host} is in use. Stop what holds it, or pass another --port.") from error
        raise SetupError(f"Cannot listen on {host}, port {port}: {os.strerror(error.errno or 0)}.") from error


def secure_for_router(host: str) -> None:
    """Makes sure that this process has a secret: the given one or, for a router on loopback, the user's own."""
    if not Address(host, 0).is_loopback:
        require_secret(f"A router at {host}")
    elif current_secret() is None:
        use_secret(user_secret())


def router_address(flag: str) -> str:
    """Parses `--router` into an address, and makes sure that this process has a secret for that router."""
    try:
        address = Address.parse(flag if "://" in flag else f"tcp://{flag}")
    except SetupError as error:
        raise SetupError(f"--router is {flag!r}. Give the router's HOST:PORT, such as 10.0.0.1:7000.") from error
    secure_for_router(address.host)
    return address.endpoint


def own_address(host: str | None, router: str) -> str:
    """The IP address that a worker gives its peers: `host`, or for None or a wildcard, the one towards the router."""
    if host is not None:
        with listen(host, 0) as listening:
            if not ipaddress.ip_address(chosen := listening.getsockname()[0]).is_unspecified:
                return str(chosen)
    return address_towards(router)


def address_towards(router: str) -> str:
    """This machine's IP address on the route to the router. Raises `SetupError` if there is no route."""
    address = Address.parse(router)
    try:
        family, *_, target = min(socket.getaddrinfo(address.host, address.port, type=socket.SOCK_DGRAM))
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)  # which picks a route, and sends nothing
            return str(probe.getsockname()[0])
    except OSError as error:
        advice = " Bring the loopback interface up: `ip link set lo up`." if address.is_loopback else ""
        raise SetupError(f"There is no route to the router at {address.host}: {error.strerror}.{advice}") from error
