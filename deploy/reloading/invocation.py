"""How a server was started, which is all that it needs to read its settings again."""

import sys
from pathlib import Path
from typing import Self

from msgspec import Struct

from ...protocol.errors import SetupError
from ..flags.config import FLEET_WIDE
from ..flags.options import DEFAULT_MODEL, FleetOptions, ModelOptions, ProcessOptions

_RELOADABLE = {
    *("api_key", "api_key_file", "keys", "admin_key", "allowed_origins", "ssl_certfile", "ssl_keyfile"),
    *("scale_up_delay", "scale_down_delay", "allow_runtime_lora_updating"),
}
"""The fleet-wide flags that a reload can change. It can change every flag of a model."""


class Invocation(Struct, frozen=True):
    """A server's command line and current folder, and the values of the flags that cannot change while it runs."""

    words: list[str]  # from the command's name on
    folder: str
    fixed: dict[str, str]
    has_supervisor: bool  # it runs one itself
    names_model: bool  # it does not fall back on the default model

    @classmethod
    def of(cls, options: ProcessOptions) -> Self:
        """The invocation of this process, whose command line was parsed into `options`."""
        try:
            folder = str(Path.cwd())
        except FileNotFoundError:  # it has been removed, so no relative path was of any use
            folder = "/"
        has_supervisor = isinstance(options, FleetOptions)
        return cls(sys.argv[1:], folder, _fixed_values(options), has_supervisor, _names_model(options))

    def check_fixed(self, options: ProcessOptions) -> None:
        """Raises `SetupError` if `options` differ in a flag that cannot change. Values may be secret: none is shown."""
        values = _fixed_values(options)
        if changed := [f"--{name.replace('_', '-')}" for name in values if values[name] != self.fixed.get(name)]:
            raise SetupError(f"{', '.join(changed)} cannot change while it runs. Undo that, or restart it.")

    def check_names_model(self, options: ProcessOptions) -> None:
        """Refuses options that no longer name any model, as a half-written config file would give."""
        if self.names_model and not _names_model(options):
            raise SetupError(f"The config names no model any more. Name one, even if you mean {DEFAULT_MODEL}.")

    def __repr__(self) -> str:
        return f"Invocation({self.words[:1]})"  # the other words may be keys


def _names_model(options: ProcessOptions) -> bool:
    return isinstance(options, ModelOptions) and any(each.model is not None for each in options.each_model())


def _fixed_values(options: ProcessOptions) -> dict[str, str]:
    names = [name for name in FLEET_WIDE if name not in _RELOADABLE and hasattr(options, name)]
    return {name: repr(getattr(options, name)) for name in names}
