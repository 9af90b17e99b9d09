"""A frontend's settings. This module imports none of the frontend's libraries, so the command line can use it."""

import re
from typing import Any

from msgspec import Struct

from ..protocol.errors import SetupError
from .collector import Collector
from .keys import NamedKey

KEEP_ALIVE_S = 75
"""How long an idle connection stays open by default. Most clients and proxies close theirs sooner."""

_HOST = re.compile(r"[a-z\d._-]+|[a-f\d]*:[a-f\d]*:[a-f\d:]*")
_KEY = re.compile("[!-~]+")
_ORIGIN = re.compile(r"\*|(?!http://.*:80$|https://.*:443$)[a-z][a-z\d+.-]*://([a-z\d._-]+|\[[a-f\d:]+\])(:\d+)?")


class ModelSettings(Struct, frozen=True):
    """One model that a frontend serves. The fields after `aliases` apply only to a model that generates."""

    name: str
    folder: str  # holds the tokenizer and the configs
    aliases: tuple[str, ...] = ()  # other names that it answers to, in which * matches anything
    chat_template: str | None = None  # replaces the model's own: a file's path, or the template itself
    template_variables: dict[str, Any] = {}  # for those that a request leaves unset
    generation_config: str = "auto"  # the model's own; "vllm" is none, and anything else a folder that has one
    generation_overrides: dict[str, Any] = {}
    tool_parser: str | None = None  # a name, "none" or "auto"; None is like "auto", but may find no format
    reasoning_parser: str | None = None
    blocked_phrases: str | None = None  # the path of a file of phrases for the content filter
    takes_adapters: bool = False


class Access(Struct, frozen=True):
    """Who may call a frontend: its keys, and the origins whose pages a browser may call it from."""

    api_keys: list[str] = []  # if empty, no key is needed
    admin_keys: list[str] = []  # needed to change the fleet; if empty, only clients on loopback may change it
    allowed_origins: list[str] = []  # other sites whose pages may call it, or "*"
    named_keys: list[NamedKey] = []  # if there is any, a key is needed
    adapter_routes: bool = False  # whether an admin key may load and unload adapters

    def __post_init__(self) -> None:
        for flag, keys in (("--api-key", self.api_keys), ("--admin-key", self.admin_keys)):
            if not all(map(_KEY.fullmatch, keys)):
                raise SetupError(f"Each {flag} must be one or more printable ASCII characters, with no space.")
        for origin in self.allowed_origins:
            if not _ORIGIN.fullmatch(origin):
                raise SetupError(
                    f"--allowed-origins has {origin!r}, which no browser would send. Give '*', or an origin in lower "
                    "case, with no path, closing slash or default port: https://example.com, http://localhost:3000."
                )

    def __repr__(self) -> str:
        return f"Access({len(self.api_keys)} API keys, {len(self.admin_keys)} admin keys, {self.allowed_origins})"


class ImageSettings(Struct, frozen=True):
    """Which images a frontend takes."""

    max_count: int = 100  # in one request
    allowed_hosts: tuple[str, ...] = ()  # in lower case; images are fetched from these, and from no other

    def __post_init__(self) -> None:
        for host in self.allowed_hosts:
            if not _HOST.fullmatch(host):
                raise SetupError(
                    f"--allowed-media-domains has {host!r}. Give each host's exact name or address in ASCII, with no "
                    "scheme, port, path or *: images.example.com."
                )


class Tls(Struct, frozen=True):
    """The files of the certificate with which a frontend serves HTTPS."""

    certfile: str
    keyfile: str | None = None  # None if the key is in `certfile`
    ciphers: str | None = None


class FrontendSettings(Struct, frozen=True):
    models: list[ModelSettings]
    router_address: str
    access: Access = Access()
    exports_workers: bool = True  # whether /metrics also has the workers' series, in place of the router
    collector: Collector | None = None  # of traces
    images: ImageSettings = ImageSettings()
    tls: Tls | None = None
    keep_alive_s: int = KEEP_ALIVE_S
