"""The `tokenyard` command. A command imports what it needs when it runs, so that `--help` is instant."""

import functools
import io
import sys
from typing import Annotated, Any

import typer

from ..bench.cli import bench
from ..bench.replay.cli import replay
from ..protocol.errors import SetupError
from .options import ServeOptions

_FROM_VARIABLES = {"auto_envvar_prefix": "TOKENYARD"}

Url = Annotated[str, typer.Option(help="The server's address.")]

app = typer.Typer(
    help="Serve language models behind the OpenAI API.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


@app.command("serve", context_settings=_FROM_VARIABLES)
@functools.wraps(ServeOptions, updated=())  # Typer takes the fields for the command's parameters
def serve(**flags: Any) -> None:
    from .launcher import launch

    launch(ServeOptions(**flags))


@app.command(context_settings=_FROM_VARIABLES)
def drain(
    worker: Annotated[str, typer.Argument(help="An id from GET /fleet.")], url: Url = "http://127.0.0.1:8000"
) -> None:
    """Move a worker's streams elsewhere, then replace it."""
    import asyncio

    from . import remote

    asyncio.run(remote.drain(url, worker))
    print(f"Draining {worker}. It will be replaced once its streams have moved or finished.")


app.command()(bench)
app.command()(replay)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model's name may not fit the locale
    try:
        app(prog_name="tokenyard")
    except SetupError as error:
        sys.exit(f"Error: {' '.join(str(error).splitlines())}")
