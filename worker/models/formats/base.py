"""The base class of the checkpoint formats, and the matching of module names that their configs share."""

import re
from collections.abc import Iterable

from msgspec import Struct

from .matrix import HostWeight, StoredMatrix


class CheckpointFormat(Struct, frozen=True, kw_only=True):
    """A `quantization_config`. A subclass has the fields that it reads, and knows its tensors' names and layout.

    A subclass's docstring is its row in docs/quantization.md.
    """

    quant_method: str

    @property
    def reorders_inputs(self) -> bool:
        """Whether the inputs that share a scale are scattered, which is called act-order.

        `read` is then asked only for all the inputs.
        """
        return False

    def unsupported(self) -> str | None:
        """What keeps such a checkpoint from being served, as a phrase for a message, or None if nothing does."""
        return None

    def excludes(self, module: str) -> bool:
        """Whether the config names this module as one that is not quantised."""
        raise NotImplementedError

    def is_quantized(self, matrix: StoredMatrix) -> bool:
        """Whether the matrix has this format's tensors. They decide, since configs omit some unquantised modules."""
        raise NotImplementedError

    def read(self, matrix: StoredMatrix) -> HostWeight:
        """Reads the held part of a quantised matrix. Under `Checkpoint.outline` its tensors have no values."""
        raise NotImplementedError


def is_listed(module: str, names: Iterable[str] | None) -> bool:
    """Whether one of the names is the module's full name, or a dotted suffix of it, such as `mlp.gate`."""
    return any(f".{module}".endswith(f".{name}") for name in names or ())


def check_patterns(patterns: Iterable[str]) -> None:
    """Raises `ValueError`, which msgspec reports with the field, for a regular expression that is malformed."""
    for pattern in patterns:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"{pattern!r} is not a regular expression: {error}") from error
