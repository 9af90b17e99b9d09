"""The flags of `tokenyard run-batch`: its own, and those of `serve` for the server that it starts."""

from dataclasses import dataclass
from typing import Annotated

import typer

from ..flags.options import ServeOptions

_INPUT = typer.Option("--input-file", "-i", metavar="FILE", help="The requests, one JSON object a line.")
_OUTPUT = typer.Option("--output-file", "-o", metavar="FILE", help="The results. Those that it has already are kept.")
_RETRY = typer.Option("--retry-failed", help="Send again the requests whose results are errors.")
_CONCURRENCY = typer.Option(metavar="N", min=1, help="Open requests. Default: twice what the workers run at once.")
_PORT = typer.Option(metavar="N", min=0, max=65535, help="For the server that it starts. 0 takes any free port.")

# These two read their variables by the rules of the other client commands.
_URL = typer.Option(
    "--url", metavar="URL", allow_from_autoenv=False, help="A running server. Default: TOKENYARD_URL, given no model."
)
_KEY = typer.Option(
    metavar="KEY",
    allow_from_autoenv=False,
    show_default=False,
    help="A key of the server. Default: TOKENYARD_API_KEY, for loopback and TOKENYARD_URL.",
)


@dataclass(frozen=True, kw_only=True)
class BatchOptions(ServeOptions):
    """Answer the requests in an OpenAI batch file.

    Give a model to start a server for the batch, or --url to use one that is running. After an interruption, the same
    command carries on.
    """

    input_file: Annotated[str, _INPUT]
    output_file: Annotated[str, _OUTPUT]
    url: Annotated[str | None, _URL] = None
    retry_failed: Annotated[bool, _RETRY] = False
    max_inflight: Annotated[int | None, _CONCURRENCY] = None
    port: Annotated[int, _PORT] = 0
    api_key: Annotated[list[str] | None, _KEY] = None
