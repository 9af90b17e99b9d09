"""Downloads the images that a request names by URL, from the hosts that the operator allows."""

import asyncio
from collections.abc import Collection
from http import HTTPStatus

import aiohttp
from yarl import URL

from ..core.errors import InvalidRequest

TIMEOUT_S = 10
"""The time in which all of a request's images must arrive."""

MAX_BYTES = 32 * 2**20
"""The most that one request may download, over all its images."""

MAX_REDIRECTS = 3
MAX_CONNECTIONS = 8
_REDIRECTS = (301, 302, 303, 307, 308)


class _Failure(Exception):
    """Why an image was not fetched, as the end of a sentence."""


async def fetch_images(urls: dict[str, str], hosts: Collection[str]) -> dict[str, bytes]:
    """Downloads the `urls`, which are given by the fields that name them. Raises `InvalidRequest` for any failure."""
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=MAX_CONNECTIONS),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"Accept-Encoding": "identity", "User-Agent": "tokenyard"},
        auto_decompress=False,
    ) as session:
        downloads = _Downloads(session, hosts)
        try:
            async with asyncio.TaskGroup() as group:
                tasks = {field: group.create_task(downloads.fetch(url, field)) for field, url in urls.items()}
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
    return {field: task.result() for field, task in tasks.items()}


class _Downloads:
    """The downloads of one request, which share its limits."""

    def __init__(self, session: aiohttp.ClientSession, hosts: Collection[str]) -> None:
        self._session = session
        self._hosts = hosts
        self._bytes_left = MAX_BYTES

    async def fetch(self, url: str, field: str) -> bytes:
        try:
            async with asyncio.timeout(TIMEOUT_S):
                return await self._follow(URL(url))
        except TimeoutError:
            cause = f"it took over {TIMEOUT_S} s"
        except (_Failure, aiohttp.ClientError, ValueError) as error:
            cause = str(error) or type(error).__name__
        raise InvalidRequest(f"The image in `{field}` was not fetched: {cause}.", field)

    async def _follow(self, url: URL) -> bytes:
        """Follows redirects by hand, so that each host is checked before it is contacted."""
        for _ in range(MAX_REDIRECTS + 1):
            if url.scheme not in ("http", "https") or url.raw_host not in self._hosts:
                raise _Failure(f"{url.scheme}://{url.raw_host} is not among this server's --allowed-media-domains")
            async with self._session.get(url, allow_redirects=False) as response:
                if response.status not in _REDIRECTS or "Location" not in response.headers:
                    return await self._read(response)
                url = url.join(URL(response.headers["Location"]))
        raise _Failure(f"it was redirected more than {MAX_REDIRECTS} times")

    async def _read(self, response: aiohttp.ClientResponse) -> bytes:
        if response.status != HTTPStatus.OK:
            raise _Failure(f"its server answered {response.status}")
        data = bytearray()
        async for chunk in response.content.iter_any():
            self._bytes_left -= len(chunk)
            if self._bytes_left < 0:
                raise _Failure(f"a request may fetch at most {MAX_BYTES} bytes")
            data += chunk
        return bytes(data)
