"""Turns the URLs and keys on a command line into the servers to measure, each with its own credentials."""

import re
from collections.abc import Sequence

from ..deploy.console.api_endpoint import ApiEndpoint, key_from_environment
from ..protocol.errors import SetupError

_SCHEME_OR_PORT = re.compile(r"://|:\d+(/|$)")


def parse_url(url: str, key: str | None = None) -> ApiEndpoint:
    """Like `ApiEndpoint.parse`, but http:// may be left out."""
    return ApiEndpoint.parse(_with_scheme(url), key)


def pair_with_keys(urls: Sequence[str], keys: Sequence[str] | None) -> list[ApiEndpoint]:
    """Gives each URL its --api-key. One key may serve several URLs only if they are on one host."""
    if not keys:
        return [parse_url(url, key_from_environment(_with_scheme(url))) for url in urls]
    if len(urls) > 1 and not all(map(_SCHEME_OR_PORT.search, urls)):  # as in `--api-key K1 K2`
        raise SetupError(
            "An argument has no scheme and no port, so it may be a key, and was not used. Repeat --api-key for each "
            "key, and start each URL with http:// or https://."
        )
    if len(keys) == 1 and len({parse_url(url).host for url in urls}) == 1:
        keys = [*keys] * len(urls)
    if len(keys) != len(urls):
        raise SetupError(
            f"The number of keys is {len(keys)}, and that of URLs is {len(urls)}. Give one --api-key for each URL, in "
            "the same order, with '' for a server that needs none."
        )
    return [parse_url(url, key) for url, key in zip(urls, keys, strict=True)]


def _with_scheme(url: str) -> str:
    return url if "://" in url else f"http://{url}"
