"""A named key, and what its holder may do. The command line imports this module, so it loads no frontend library."""

import hashlib
from fnmatch import fnmatchcase
from glob import escape

from msgspec import Struct

ANONYMOUS = "anonymous"
"""The name, in metrics and in the log, of a caller with no key."""


class Rights(Struct, frozen=True, kw_only=True):
    """What the holder of a key may do. The defaults are those of a key given with `--api-key`."""

    weight: float = 1.0
    best_priority: int = 0  # the lowest `priority` that it may ask for
    models: tuple[str, ...] | None = None  # served names, in which * matches anything; None is all
    cache_group: str | None = None  # keys of one group share cached prefixes; None shares with nobody
    admin: bool = False  # may change the fleet
    monitor: bool = True  # sees every key's usage and every model's workers
    max_concurrent_requests: int | None = None
    tokens_per_minute: int | None = None

    @property
    def sees_everything(self) -> bool:
        return self.monitor or self.admin

    def allows_model(self, name: str) -> bool:
        return self.models is None or any(matches(pattern, name) for pattern in self.models)


class NamedKey(Struct, frozen=True):
    """A tenant of the fleet. It has several keys while one is being replaced, and only their digests are kept."""

    name: str
    digests: tuple[bytes, ...]
    rights: Rights = Rights(monitor=False)


def key_digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def matches(pattern: str, model: str) -> bool:
    """Whether a model's name fits a pattern, in which only * is special."""
    return fnmatchcase(model, "*".join(map(escape, pattern.split("*"))))
