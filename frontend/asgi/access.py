"""Decides who may call: which keys, which sites' pages, and who may change the fleet. It is all pure."""

import functools
import hashlib
import hmac
import ipaddress
from collections.abc import Mapping
from typing import TypeAlias
from urllib.parse import urlsplit

from msgspec import Struct

from ..core.errors import Forbidden, Unauthorized
from ..settings import Access

Headers: TypeAlias = Mapping[bytes, bytes]
"""By their names in lower case."""

_PROXY_HEADERS = (b"forwarded", b"x-forwarded-for", b"x-real-ip", b"via")
_RESERVED_DOMAINS = (".localhost", ".internal")  # no site can own a name in these


class Caller(Struct, frozen=True):
    """Each key has its own `tenant`, which goes before the caller's cache salts, so that no two keys share blocks."""

    tenant: str = ""  # none is the start of another, so no salt can make one into another
    has_key: bool = False
    is_admin: bool = False


class AccessPolicy:
    def __init__(self, access: Access) -> None:
        self._needs_key = bool(access.api_keys)
        self._has_admins = bool(access.admin_keys)
        self._origins = frozenset(access.allowed_origins)
        self._any_origin = "*" in self._origins
        self._hosts = {urlsplit(origin).hostname for origin in self._origins}
        self._holders = {
            _digest(key.encode()): Caller(_tenant(key), has_key=True, is_admin=key in access.admin_keys)
            for key in (*access.api_keys, *access.admin_keys)
        }
        self._stranger = Caller("anybody/" if self._holders else "")

    def identify(self, headers: Headers) -> Caller:
        """Compares digests, and all of them, so that the time taken tells nothing of any key."""
        caller = self._stranger
        if self._holders:
            scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
            offers = headers.get(b"x-api-key", b""), token.strip() if scheme.lower() == b"bearer" else b""
            for offer in map(_digest, offers):
                for digest, holder in self._holders.items():
                    if hmac.compare_digest(offer, digest):
                        caller = holder
        return caller

    def require_key(self, caller: Caller) -> None:
        if self._needs_key and not caller.has_key:
            raise Unauthorized(
                "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or as `x-api-key: KEY`."
            )

    def require_operator(self, caller: Caller, headers: Headers, client_address: str) -> None:
        if caller.is_admin:
            return
        if self._has_admins:
            raise (Forbidden if caller.has_key else Unauthorized)("Changing the fleet takes an admin key.")
        relayed = any(name in headers for name in _PROXY_HEADERS) or _may_be_a_site(_host(headers))
        if relayed or _is_foreign(headers) or not is_loopback(client_address):
            raise Forbidden(
                "With no --admin-key set, the fleet can be changed only from the server's own machine, over "
                "loopback, and not through a proxy or from another site's page."
            )

    def allows_origin(self, headers: Headers) -> bool:
        """Whether the request has an `Origin` that `--allowed-origins` covers."""
        origin = headers.get(b"origin")
        return origin is not None and (self._any_origin or origin.decode("latin-1") in self._origins)

    def check_origin(self, method: str, headers: Headers) -> None:
        """Refuses what a browser sends for another site's page, unless that site is allowed or only links here."""
        if self._any_origin or not _is_foreign(headers) or self.allows_origin(headers):
            return
        follows_link = method == "GET" and headers.get(b"sec-fetch-mode") == b"navigate"
        if not follows_link:
            origin = headers.get(b"origin")
            site = "another site" if origin is None else repr(origin.decode("latin-1"))
            raise Forbidden(f"Pages of {site} may not call this server. To let them, add it to --allowed-origins.")

    def check_host(self, headers: Headers, server_address: str) -> None:
        """Any site can point its own name at loopback, after which a browser takes this server for a part of it."""
        if self._needs_key or self._any_origin or not is_loopback(server_address):
            return
        if _may_be_a_site(host := _host(headers)) and host not in self._hosts:
            raise Forbidden(
                f"With no --api-key set, this server does not answer on loopback to the name {host!r}. If that is "
                "your proxy's, set a key or add the proxy's origin to --allowed-origins."
            )


@functools.lru_cache(maxsize=256)
def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return False


def _is_foreign(headers: Headers) -> bool:
    """Browsers say so themselves over TLS and on localhost, whatever a proxy then does to `Host`."""
    if (relation := headers.get(b"sec-fetch-site")) is not None:
        return relation not in (b"same-origin", b"none")
    origin = headers.get(b"origin")
    return origin is not None and origin.partition(b"://")[2] != headers.get(b"host", b"").lower()


def _host(headers: Headers) -> str:
    """Without its port."""
    host = headers.get(b"host", b"").decode("latin-1").lower()
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]


@functools.lru_cache(maxsize=256)
def _may_be_a_site(host: str) -> bool:
    """Whether a stranger's name server could answer for it."""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        name = host.removesuffix(".")
        return "." in name and not name.endswith(_RESERVED_DOMAINS)
    return False


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _tenant(key: str) -> str:
    """The same in every frontend. Workers see it, so it must not give the key away."""
    return hashlib.blake2b(key.encode(), digest_size=16, person=b"tokenyard realm").hexdigest() + "/"
