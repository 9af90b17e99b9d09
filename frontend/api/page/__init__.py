"""The page at `/`: the live fleet and a chat box. Its files are served as they are, and hold no data."""

from importlib.resources import files

from fastapi import FastAPI

from ...asgi.files import add_files, is_servable

_POLICY = (
    "img-src 'self' data:",
    "require-trusted-types-for 'script'",  # with the next line, the browser refuses to parse any string as HTML
    "trusted-types 'none'",
)


def add_routes(app: FastAPI) -> set[str]:
    """Adds a route for each of the page's files, and returns their paths.

    Those paths must load with no key, since it is the page that asks the user for one.
    """
    static = filter(is_servable, (files(__name__) / "static").iterdir())
    return add_files(
        app, {"/" if file.name == "index.html" else f"/page/{file.name}": file for file in static}, _POLICY
    )
