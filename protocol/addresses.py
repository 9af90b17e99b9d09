"""Where a socket is, and how to dial it: `tcp://HOST:PORT`, or `plain://HOST:PORT` for one that does not encrypt."""

import ipaddress
import re
import socket
from typing import NamedTuple

from .errors import SetupError

_ADDRESS = re.compile(r"(tcp|plain)://(?:\[([0-9a-f:.]+)\]|([a-z0-9][a-z0-9._-]*)):([0-9]{1,5})", re.I | re.A)


class Address(NamedTuple):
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
        """None if the host is a name."""
        try:
            return ipaddress.ip_address(self.host)
        except ValueError:
            return None

    @property
    def is_loopback(self) -> bool:
        """No name is looked up, since what it stands for may change."""
        return self.host.lower() == "localhost" if self.ip is None else self.ip.is_loopback

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.host

    @property
    def endpoint(self) -> str:
        """As ZeroMQ wants it."""
        return str(self._replace(plain=False))

    def __str__(self) -> str:
        host = f"[{self.host}]" if self.is_ipv6 else self.host
        return f"{'plain' if self.plain else 'tcp'}://{host}:{self.port}"


def listen_on(host: str) -> socket.socket:
    """At any free port."""
    return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def address_of(listening: socket.socket, plain: bool = False) -> str:
    """What a `Dialer` connects to, to reach the `Listener` on this socket. For one on every interface, loopback."""
    host, port, *_ = listening.getsockname()
    return str(Address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port, plain))
