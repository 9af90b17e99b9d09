"""The page at `/`: the live fleet and a chat box. Its files are served as they are, and hold no data."""

from collections.abc import Awaitable, Callable
from importlib.resources import files

from fastapi import FastAPI, Response

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # with the next line, the browser refuses to parse any string as HTML
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def add_routes(app: FastAPI) -> set[str]:
    """Adds a route for each of the page's files, and returns their paths.

    Those paths must load with no key, since it is the page that asks the user for one.
    """
    paths = set()
    for file in (files(__name__) / "static").iterdir():
        if media_type := _TYPES.get(file.name.rpartition(".")[2]):
            paths.add(path := "/" if file.name == "index.html" else f"/page/{file.name}")
            app.add_api_route(
                path, _file_endpoint(file.read_bytes(), media_type), methods=["GET", "HEAD"], include_in_schema=False
            )
    return paths


def _file_endpoint(content: bytes, media_type: str) -> Callable[[], Awaitable[Response]]:
    async def serve() -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    return serve
