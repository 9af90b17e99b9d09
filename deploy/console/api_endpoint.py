"""A server's URL and the credentials for it, kept apart so that the URL is safe to print and to store."""

import base64
import os
import sys
from dataclasses import dataclass, field
from urllib.parse import unquote_to_bytes, urlsplit

from ...protocol.addresses import Address
from ...protocol.errors import SetupError

_PORTS = {"http": 80, "https": 443}
_SHORTEST_SECRET = 8  # a shorter key is a placeholder such as "none", which also turns up in ordinary words


@dataclass(frozen=True)
class ApiEndpoint:
    url: str  # with no user, password or closing /v1
    authorization: str | None = field(default=None, repr=False)  # the value of that header

    @classmethod
    def parse(cls, text: str, key: str | None = None) -> "ApiEndpoint":
        """Parses a URL. Its user and password, or else `key`, become the Authorization header."""
        try:
            parts = urlsplit(text)
            is_valid = parts.scheme in _PORTS and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid or parts.query or parts.fragment:
            shown = text.rpartition("@")[2].partition("?")[0]  # what is left out may be a secret
            advice = " In a password, write / as %2F, ? as %3F and # as %23." if "@" in text else ""
            raise SetupError(f"{shown!r} is not a URL like http://127.0.0.1:8000, with no query.{advice}")
        login, _, host = parts.netloc.rpartition("@")
        url = f"{parts.scheme}://{host}{parts.path}".rstrip("/").removesuffix("/v1")
        if not login:
            return cls(url, bearer_authorization(key))
        if key:
            raise SetupError(f"{url} was given both a password and a key, and a request can carry only one of them.")
        pair = unquote_to_bytes(login if ":" in login else f"{login}:")
        return cls(url, f"Basic {base64.b64encode(pair).decode()}")

    @property
    def headers(self) -> dict[str, str]:
        """The headers for each request. aiohttp drops the credentials if it is redirected to another origin."""
        return {"Authorization": self.authorization} if self.authorization else {}

    @property
    def origin(self) -> tuple[str, str, int]:
        """The scheme, host and port."""
        parts = urlsplit(self.url)
        return parts.scheme, parts.hostname or "", parts.port or _PORTS[parts.scheme]

    @property
    def host(self) -> str:
        """The URL's host, with "localhost" for every address that means this machine."""
        address = Address(*self.origin[1:])
        return "localhost" if address.is_loopback or (address.ip and address.ip.is_unspecified) else address.host

    def redact(self, text: str) -> str:
        """Removes the credentials from a server's text, since some servers quote a key when they refuse it."""
        secret = (self.authorization or "").partition(" ")[2]
        return text.replace(secret, "[hidden]") if len(secret) >= _SHORTEST_SECRET else text


def key_from_environment(url: str, variable: str = "TOKENYARD_API_KEY") -> str | None:
    """The variable's key if `url` is the user's own server: one on this machine, or the one in TOKENYARD_URL.

    A variable stays set from one command to the next, so its key must not go to whatever server a command names.
    VLLM_API_KEY stands in for a missing TOKENYARD_API_KEY, as it does for a server.
    """
    if variable == "TOKENYARD_API_KEY" and not os.environ.get(variable):
        variable = "VLLM_API_KEY"
    endpoint, key, own_url = ApiEndpoint.parse(url), os.environ.get(variable), os.environ.get("TOKENYARD_URL")
    if not key or endpoint.authorization:
        return None
    if endpoint.host == "localhost" or (own_url and ApiEndpoint.parse(own_url).origin == endpoint.origin):
        return key
    flag = variable.partition("_")[2].lower().replace("_", "-")
    print(
        f"{variable} is not sent to {endpoint.url}, which is neither on loopback nor the server in TOKENYARD_URL. "
        f"If it needs a key, pass --{flag}.",
        file=sys.stderr,
    )
    return None


def bearer_authorization(keys: str | None) -> str | None:
    """The Authorization header's value for a key. Of several, as in a server's own variable, the first is used."""
    key, *_ = (keys or "").split() or [""]
    if not (key.isascii() and key.isprintable()):
        raise SetupError("The key has a character that no key has. Keys are printable ASCII.")
    return f"Bearer {key}" if key else None
