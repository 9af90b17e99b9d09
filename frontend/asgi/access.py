"""Access control: which keys and which sites' pages may call, and who may change the fleet. It does no I/O."""

import functools
import hashlib
import ipaddress
from collections.abc import Iterator, Mapping
from typing import TypeAlias
from urllib.parse import urlsplit

from msgspec import Struct

from ...protocol.generation import Tenant
from ...protocol.quotas import Quota
from ..core.errors import Forbidden, Unauthorized
from ..keys import ANONYMOUS, Rights, key_digest
from ..settings import Access

Headers: TypeAlias = Mapping[bytes, bytes]
"""A request's headers, by their names in lower case."""

_PROXY_HEADERS = (b"forwarded", b"x-forwarded-for", b"x-real-ip", b"via")
_RESERVED_DOMAINS = (".localhost", ".internal")  # no site can own a name in these
_ANY_PRIORITY = Rights(best_priority=-(2**63))


class Caller(Struct, frozen=True):
    """Who sent a request, as its key shows."""

    name: str = ANONYMOUS  # for the series and the log
    tenant: Tenant = Tenant()
    # Goes before the request's own salt. No caller's prefix starts with another's, so whatever `cache_salt` a client
    # sends, it cannot reach another caller's blocks.
    cache_prefix: str = ""
    rights: Rights = Rights()
    has_key: bool = False
    quota: Quota | None = None  # None if it has no limits

    def priority(self, asked: int) -> int:
        """The priority that a request gets. Refuses one that is sooner than the key allows; 0 is never refused."""
        best = self.rights.best_priority
        if asked and asked < best:
            message = f"`priority` is {asked}, and the best that this key may ask for is {best}. Lower is sooner."
            raise Forbidden(message, "priority")
        return max(asked, best)


class AccessPolicy:
    """Applies the `Access` settings to a request's headers. Each `require_` or `check_` method raises to refuse."""

    def __init__(self, access: Access) -> None:
        self.update(access)

    def update(self, access: Access) -> None:
        """Applies new settings to later requests. Usage is counted by name, so a key that stays keeps its counts."""
        self._needs_key = bool(access.api_keys or access.named_keys)
        self._adapter_routes = access.adapter_routes
        self._origins = frozenset(access.allowed_origins)
        self._any_origin = "*" in self._origins
        self._hosts = {urlsplit(origin).hostname for origin in self._origins}
        self._callers = dict(_callers(access))
        self._has_admins = any(caller.rights.admin for caller in self._callers.values())
        # With no keys there is one tenant, which may order its own requests as it likes.
        self._anonymous = Caller(cache_prefix="anybody/") if self._callers else Caller(rights=_ANY_PRIORITY)

    def callers(self) -> Iterator[Caller]:
        """Everyone whose requests may be served."""
        yield from self._callers.values()
        if not self._needs_key:
            yield self._anonymous

    def identify(self, headers: Headers) -> Caller:
        """Finds the caller whose key is in the headers, or returns the anonymous caller.

        It looks up digests, so the time taken does not show how much of a key was right.
        """
        if self._callers:
            scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
            for offered in token.strip() if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key"):
                if offered and (caller := self._callers.get(key_digest(offered))):
                    return caller
        return self._anonymous

    def require_key(self, caller: Caller) -> None:
        if self._needs_key and not caller.has_key:
            raise Unauthorized(
                "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or as `x-api-key: KEY`."
            )

    def require_operator(self, caller: Caller, headers: Headers, client_address: str) -> None:
        """Refuses a change to the fleet without an admin key or, if none is set, from anywhere but loopback."""
        if caller.rights.admin:
            return
        if self._has_admins:
            raise (Forbidden if caller.has_key else Unauthorized)("Changing the fleet takes an admin key.")
        relayed = any(name in headers for name in _PROXY_HEADERS) or _may_be_a_site(_host(headers))
        if relayed or _is_foreign(headers) or not is_loopback(client_address):
            raise Forbidden(
                "With no --admin-key set, the fleet can be changed only from the server's own machine, over "
                "loopback, and not through a proxy or from another site's page."
            )

    def require_adapter_admin(self, caller: Caller) -> None:
        """Refuses a change to the adapters. Loopback is not enough for that, since it names files and downloads."""
        if not self._adapter_routes:
            raise Forbidden("Adapters cannot be changed by request here. That takes --allow-runtime-lora-updating.")
        if not self._has_admins:
            raise Forbidden("Changing the adapters takes an admin key, and this server has none. Set --admin-key.")
        if not caller.rights.admin:
            raise (Forbidden if caller.has_key else Unauthorized)("Changing the adapters takes an admin key.")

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
        """Refuses a public host name on a loopback server that needs no key, to prevent DNS rebinding.

        Any site can point its own name at loopback, after which a browser takes this server for a part of that site.
        """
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
    """Whether a browser sent the request for another site's page.

    `Sec-Fetch-Site` decides where it is present, which is over TLS and on localhost, since a proxy may rewrite `Host`.
    """
    if (relation := headers.get(b"sec-fetch-site")) is not None:
        return relation not in (b"same-origin", b"none")
    origin = headers.get(b"origin")
    return origin is not None and origin.partition(b"://")[2] != headers.get(b"host", b"").lower()


def _host(headers: Headers) -> str:
    """The name in the `Host` header, without its port."""
    host = headers.get(b"host", b"").decode("latin-1").lower()
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]


@functools.lru_cache(maxsize=256)
def _may_be_a_site(host: str) -> bool:
    """Whether `host` is a public DNS name, which anyone might own, and not an address or a local name."""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        name = host.removesuffix(".")
        return "." in name and not name.endswith(_RESERVED_DOMAINS)
    return False


def _callers(access: Access) -> Iterator[tuple[bytes, Caller]]:
    """The digest of each key, with its holder. A key with no name is named after its flag, as in `api-key-2`."""
    for flag, keys in (("api-key", access.api_keys), ("admin-key", access.admin_keys)):
        rights = Rights(admin=flag == "admin-key")
        for number, key in enumerate(keys, 1):
            own = _opaque(key, b"tokenyard tenant")
            yield (
                key_digest(key.encode()),
                Caller(f"{flag}-{number}", Tenant(own[:16]), f"{own}/", rights, has_key=True),
            )
    for named in access.named_keys:
        own, group = _opaque(named.name, b"tokenyard name"), named.rights.cache_group
        cache = own if group is None else _opaque(group, b"tokenyard group")
        tenant = Tenant(own[:16], named.rights.weight)
        limits = named.rights.max_concurrent_requests, named.rights.tokens_per_minute
        quota = Quota(tenant.id, *limits) if any(limits) else None
        caller = Caller(named.name, tenant, f"{cache}/", named.rights, has_key=True, quota=quota)
        yield from ((digest, caller) for digest in named.digests)


def _opaque(text: str, kind: bytes) -> str:
    """What workers see in place of a key or a name: a hash that is the same in every frontend."""
    return hashlib.blake2b(text.encode(), digest_size=16, person=kind).hexdigest()
