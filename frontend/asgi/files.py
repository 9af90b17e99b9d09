"""Serves the files of a web page from memory, under a policy that lets the page load and call only this server."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from importlib.resources.abc import Traversable

from fastapi import FastAPI, Response

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
)


def is_servable(file: Traversable) -> bool:
    return _extension(file) in _TYPES


def add_files(app: FastAPI, files: Mapping[str, Traversable], policy: Iterable[str]) -> set[str]:
    """Serves each file at its path, and returns the paths. `policy` has more Content-Security-Policy directives."""
    headers = {
        "Content-Security-Policy": "; ".join([*_POLICY, *policy]),
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "same-origin",
        "Cache-Control": "no-cache",
    }
    for path, file in files.items():
        app.add_api_route(path, _endpoint(file, headers), methods=["GET", "HEAD"], include_in_schema=False)
    return set(files)


def _endpoint(file: Traversable, headers: Mapping[str, str]) -> Callable[[], Awaitable[Response]]:
    content, media_type = file.read_bytes(), _TYPES[_extension(file)]

    async def serve() -> Response:
        return Response(content, headers=headers, media_type=media_type)

    return serve


def _extension(file: Traversable) -> str:
    return file.name.rpartition(".")[2]
