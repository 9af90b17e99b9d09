"""Which images a frontend takes. This module imports no library for them, so the command line can use it."""

import re

from msgspec import Struct

from ..protocol.errors import SetupError

_HOST = re.compile(r"[a-z\d._-]+|[a-f\d]*:[a-f\d]*:[a-f\d:]*")


class ImageSettings(Struct, frozen=True):
    max_count: int = 100  # in one request
    allowed_hosts: tuple[str, ...] = ()  # in lower case; images are fetched from these, and from no other

    def __post_init__(self) -> None:
        for host in self.allowed_hosts:
            if not _HOST.fullmatch(host):
                raise SetupError(
                    f"--allowed-media-domains has {host!r}. Give each host's exact name or address in ASCII, with no "
                    "scheme, port, path or *: images.example.com."
                )
