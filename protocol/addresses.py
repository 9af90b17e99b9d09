"""Socket addresses: `tcp://HOST:PORT`, or `plain://HOST:PORT` for a socket that does not encrypt."""

import ipaddress
import re
import socket
from typing import NamedTuple

from .errors import SetupError

_ADDRESS = re.compile(r"(tcp|plain)://(?:\[([0-9a-f:.]+)\]|([a-z0-9][a-z0-9._-]*)):([0-9]{1,5})", re.I | re.A)


class Address(NamedTuple):
    """A socket's host and port, and whether its traffic is `plain` (unencrypted)."""

    host: str
    port: int
    plain: bool = False

    @classmethod
    def parse(cls, text: str) -> "Address":
        match = _ADDRESS.fullmatch(text)
        if match is None or not 0 < int(match[4]) < 1 << 16:
            raise SetupError(f"{text[:80]!r} is not an address like tcp://10.0.0.5:7000 or tcp://[fd00::5]:7000.")
        return cls(match[2] or match[3], int(match[4]), plain=match[1].lower() == "plain")

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        """The host as an IP address, or None if the host is a name."""
        try:
            return ipaddress.ip_address(self.host)
        except ValueError:
            return None

    @property
    def is_loopback(self) -> bool:
        """Whether the host is "localhost" or a loopback IP. Other names are not looked up, since DNS may change."""
        return self.host.lower() == "localhost" if self.ip is None else self.ip.is_loopback

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.host

    @property
    def endpoint(self) -> str:
        """The address in ZeroMQ's form, which always starts with `tcp://`."""
        return str(self._replace(plain=False))

    def __str__(self) -> str:
        host = f"[{self.host}]" if self.is_ipv6 else self.host
        return f"{'plain' if self.plain else 'tcp'}://{host}:{self.port}"


def listen_on(host: str) -> socket.socket:
    """Opens a listening TCP socket on any free port of `host`."""
    return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def address_of(listening: socket.socket, plain: bool = False) -> str:
    """The address at which a `Dialer` reaches this listening socket. A wildcard host becomes loopback."""
    host, port, *_ = listening.getsockname()
    return str(Address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port, plain))
