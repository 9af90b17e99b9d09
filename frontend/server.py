"""Runs one frontend."""

import contextlib
import socket
from pathlib import Path
from types import FrameType

import msgspec
import uvicorn

from .app import create_app
from .fleet.client import FleetClient
from .model import Model, load_model
from .service import Service

KEEP_ALIVE_S = 75
"""Longer than clients and proxies keep an idle connection, so that none sends a request on one that is closing."""


class FrontendSettings(msgspec.Struct, frozen=True):
    model_name: str
    folder: str  # holds the tokenizer and the configs
    router_address: str
    chat_template: str | None = None  # the path of a file that replaces the model's own
    tool_parser: str | None = None  # a name, "none" or "auto"; None is "auto" that may find nothing
    reasoning_parser: str | None = None
    blocked_phrases: str | None = None  # the path of a file

    def load_model(self) -> Model:
        """Raises `SetupError` for a bad file or parser."""
        template, phrases = (Path(path) if path else None for path in (self.chat_template, self.blocked_phrases))
        return load_model(
            self.model_name, Path(self.folder), template, self.tool_parser, self.reasoning_parser, phrases
        )


class HttpServer(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        config = uvicorn.Config(
            create_app(service),
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_S,
        )
        super().__init__(config)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Uvicorn's own handler would raise the signal again once the streams are over, and so end the process."""
        self.should_exit = True


async def serve(settings: FrontendSettings, listening: socket.socket) -> None:
    """Serves on a bound socket, which other frontends may share. On SIGTERM, finishes its streams and returns."""
    model = settings.load_model()
    with contextlib.closing(FleetClient(settings.router_address)) as client:
        await client.fleet()  # requests may be waiting on the socket already, and need to find the workers
        await HttpServer(Service([model], client)).serve([listening])
