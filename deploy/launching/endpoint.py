"""Where a server's HTTP API listens, and who may use it, as the user is told at start-up."""

import socket
from typing import NamedTuple, Self

from ...frontend.settings import Access, Tls
from ...protocol.addresses import Address, address_of


class Endpoint(NamedTuple):
    """The address of the HTTP API, and whether it asks for a key."""

    bound: Address  # its host may stand for all of the machine's addresses
    local: Address  # where a client on this machine reaches it
    needs_key: bool
    scheme: str

    @classmethod
    def of(cls, listening: socket.socket, access: Access, tls: Tls | None = None) -> Self:
        host, port, *_ = listening.getsockname()
        return cls(
            Address(host, port), Address.parse(address_of(listening)), bool(access.api_keys), "https" if tls else "http"
        )

    @property
    def url(self) -> str:
        return self._url(self.bound)

    @property
    def local_url(self) -> str:
        return self._url(self.local)

    @property
    def is_loopback(self) -> bool:
        return self.bound.is_loopback

    def open_notice(self) -> str | None:
        """A sentence that warns who may use the server, or None if the server asks for a key."""
        if self.needs_key:
            return None
        who = "anyone on this machine" if self.is_loopback else "anyone who can reach it over the network"
        return f"This server has no API key, so {who} may use it. To require one, set TOKENYARD_API_KEY."

    def _url(self, address: Address) -> str:
        return address.endpoint.replace("tcp://", f"{self.scheme}://")
