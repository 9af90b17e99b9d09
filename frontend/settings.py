"""What a frontend is told when it starts. Importing this imports none of the frontend's libraries."""

from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from ..protocol.tasks import read_task

if TYPE_CHECKING:
    from .model import AnyModel


class ModelSettings(Struct, frozen=True):
    """All but the first two are for a model that generates."""

    name: str
    folder: str  # holds the tokenizer and the configs
    chat_template: str | None = None  # the path of a file that replaces the model's own
    tool_parser: str | None = None  # a name, "none" or "auto"; None is "auto" that may find nothing
    reasoning_parser: str | None = None
    blocked_phrases: str | None = None  # the path of a file

    def load(self) -> "AnyModel":
        """Raises `SetupError` for a bad file or parser."""
        from .model import load_encoding_model, load_model

        folder = Path(self.folder)
        if (task := read_task(folder)) != "generate":
            return load_encoding_model(self.name, folder, task)
        template, phrases = (Path(path) if path else None for path in (self.chat_template, self.blocked_phrases))
        return load_model(self.name, folder, template, self.tool_parser, self.reasoning_parser, phrases)


class Access(Struct, frozen=True):
    """Who may call a frontend."""

    api_keys: list[str] = []  # with none, anybody may
    admin_keys: list[str] = []  # for changes to the fleet; with none, those are for clients on loopback
    allowed_origins: list[str] = []  # other sites whose pages may call it, or "*"


class FrontendSettings(Struct, frozen=True):
    models: list[ModelSettings]
    router_address: str
    access: Access = Access()
    exports_workers: bool = True  # /metrics also has the series that a router of its own would export
