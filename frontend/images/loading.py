"""Turns the URLs in a request into image files that are known to decode and to be within the limits."""

import asyncio
import binascii
import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeAlias
from urllib.parse import unquote_to_bytes

from PIL import Image as Pillow

from ...protocol.pixels import open_image, upright
from ..core.errors import InvalidRequest, Unsupported
from ..settings import ImageSettings
from .fetching import fetch_images

MAX_PIXELS = 64_000_000
"""The most pixels in one image, which takes up to four bytes a pixel while it is decoded."""

MAX_TOTAL_PIXELS = 256_000_000
"""The most pixels in all of a request's images together."""

KNOWN_IMAGES = 4096
"""How many checked files are remembered, since a chat sends all its images again with each turn."""

_SaltedDigest: TypeAlias = tuple[str, bytes]
_BASE64_FROM_URLSAFE = bytes.maketrans(b"-_", b"+/")


class ImageUrl(NamedTuple):
    """An image as a request gives it."""

    url: str
    field: str  # its path in the body, for errors


class Image(NamedTuple):
    """An image file that decodes."""

    data: bytes
    digest: bytes
    size: tuple[int, int]  # the width and height once it is upright
    field: str


class ImageLoader:
    """Loads images. One thread decodes them all, one at a time, which bounds the memory that decoding takes."""

    def __init__(self, settings: ImageSettings) -> None:
        self.settings = settings
        self._decoder = ThreadPoolExecutor(1)
        self._sizes: dict[_SaltedDigest, tuple[int, int]] = {}  # the oldest first; only the decoder writes to it

    async def load(self, urls: Sequence[ImageUrl], cache_salt: str) -> list[Image]:
        """Fetches and checks a request's images, or raises `InvalidRequest` for the first bad one.

        Every limit is checked before any image is decoded. An image is not decoded again for the same `cache_salt`.
        For another salt it is, or the time saved would show one tenant what another has sent.
        """
        if len(urls) > (limit := self.settings.max_count):
            field = urls[limit].field
            raise InvalidRequest(
                f"The request has {len(urls)} images, and `{field}` is past the limit of {limit}.", field
            )
        remote = {each.field: each.url for each in urls if not _is_data_url(each.url)}
        for field, url in remote.items():
            self._check_remote(url, field)
        fetched = await fetch_images(remote, self.settings.allowed_hosts) if remote else {}
        files = await asyncio.to_thread(_files, urls, fetched)
        return [
            Image(data, digest, await self._decoded_size(data, (cache_salt, digest), field), field)
            for data, digest, field in files
        ]

    def _check_remote(self, url: str, field: str) -> None:
        advice = "Send it as a data URL: data:image/png;base64,…"
        if not url[:8].lower().startswith(("http://", "https://")):
            raise InvalidRequest(f"The image in `{field}` has no data, http or https URL. {advice}", field)
        if not self.settings.allowed_hosts:
            raise Unsupported(
                f"The image in `{field}` is a link, and this server has no --allowed-media-domains. {advice}", field
            )

    async def _decoded_size(self, data: bytes, key: _SaltedDigest, field: str) -> tuple[int, int]:
        """The image's upright size. Unless that is remembered, the whole file is decoded, to find any damage."""

        def decode() -> tuple[int, int]:
            try:
                size = self._sizes[key] = upright(data).size
            except Exception as error:  # Pillow's decoders raise many kinds
                raise InvalidRequest(f"The image in `{field}` is damaged: {error}.", field) from error
            if len(self._sizes) > KNOWN_IMAGES:
                del self._sizes[next(iter(self._sizes))]
            return size

        return self._sizes.get(key) or await asyncio.get_running_loop().run_in_executor(self._decoder, decode)


def _is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def _files(urls: Sequence[ImageUrl], fetched: dict[str, bytes]) -> list[tuple[bytes, bytes, str]]:
    """Each image's bytes, digest and field, once the sizes in their headers have been checked."""
    files, total = [], 0
    for url, field in urls:
        data = fetched[field] if field in fetched else _data_of(url, field)
        if (total := total + _pixels(data, field)) > MAX_TOTAL_PIXELS:
            raise InvalidRequest(f"With `{field}`, the request's images have over {MAX_TOTAL_PIXELS:,} pixels.", field)
        files.append((data, hashlib.sha256(data).digest(), field))
    return files


def _data_of(url: str, field: str) -> bytes:
    """The bytes of a data URL. Its media type is not read, since clients often call every image a JPEG."""
    header, _, encoded = url.partition(",")
    try:
        if not header.lower().endswith(";base64"):
            raise binascii.Error("it does not say ;base64")
        return binascii.a2b_base64(unquote_to_bytes(encoded).translate(_BASE64_FROM_URLSAFE) + b"==")
    except binascii.Error as error:
        raise InvalidRequest(f"The data URL in `{field}` is not base64: {error}.", field) from error


def _pixels(data: bytes, field: str) -> int:
    """The number of pixels that a file's header declares."""
    too_large = f"The image in `{field}` has over {MAX_PIXELS:,} pixels. Scale it down."
    try:
        width, height = open_image(data).size
    except Pillow.DecompressionBombError as error:
        raise InvalidRequest(too_large, field) from error
    except Exception as error:
        raise InvalidRequest(f"The image in `{field}` is not a PNG, JPEG, WebP or GIF file.", field) from error
    if width * height > MAX_PIXELS:
        raise InvalidRequest(too_large, field)
    return width * height
