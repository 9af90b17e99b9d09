"""Reads a trace in Mooncake's format: a JSON object for each request, one a line."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from ..protocol.checkpoint import read_text
from ..protocol.errors import SetupError

MOONCAKE_BLOCK_SIZE = 512
_OTHER_BLOCK_SIZES = [2**power for power in range(16)]


class Request(Struct, frozen=True):
    """One line of a trace."""

    timestamp_ms: Annotated[float, Meta(ge=0, le=2**53)] = msgspec.field(name="timestamp")
    input_length: Annotated[int, Meta(ge=1)]
    output_length: Annotated[int, Meta(ge=0)]
    hash_ids: list[int | str]  # one for each block of the prompt; equal ids mean equal prefixes

    def has_blocks_of(self, size: int) -> bool:
        """Whether the number of hash ids fits blocks of `size`.

        A last, partial block needs no id; no ids always fit.
        """
        return len(self.hash_ids) in (0, self.input_length // size, -(-self.input_length // size))


class Trace(Struct, frozen=True):
    requests: list[Request]  # in order of arrival
    block_size: int

    def arrivals_s(self, speed: float) -> Iterator[float]:
        """When each request is due, counted from the first."""
        first_ms = self.requests[0].timestamp_ms
        return ((request.timestamp_ms - first_ms) / 1000 / speed for request in self.requests)


def read_trace(path: Path, block_size: int | None = None, kv_tokens: int | None = None) -> Trace:
    """Reads and checks a trace. `block_size` is inferred if not given, and each request must fit in `kv_tokens`."""
    requests = _parse(path)
    block_size = block_size or _infer_block_size(list(requests.values()))
    capacity = math.inf if kv_tokens is None else kv_tokens // block_size * block_size
    for line, request in requests.items():
        if not request.has_blocks_of(block_size):
            raise SetupError(
                f"{path}, line {line}: {len(request.hash_ids)} hash_ids do not match {request.input_length:,} tokens "
                f"in blocks of {block_size}. If the blocks have another size, give it with --block-size."
            )
        if (tokens := request.input_length + request.output_length) > capacity:
            raise SetupError(
                f"{path}, line {line}: {tokens:,} tokens do not fit in a worker's {capacity:,}. Raise --kv-tokens."
            )
    return Trace(sorted(requests.values(), key=lambda request: request.timestamp_ms), block_size)


def _parse(path: Path) -> dict[int, Request]:
    """The requests in a file, by line number."""
    decoder = msgspec.json.Decoder(Request, strict=False)  # spreadsheets and data frames write 12.0 or "12" for 12
    requests = {}
    for line, text in enumerate(read_text(path).split("\n"), start=1):
        try:
            if text.strip():
                requests[line] = decoder.decode(text)
        except msgspec.DecodeError as error:
            raise SetupError(
                f"{path}, line {line}: {error}. "
                "Each line must be one JSON object with timestamp, input_length, output_length and hash_ids."
            ) from error
    if not requests:
        raise SetupError(f"{path} has no requests.")
    return requests


def _infer_block_size(requests: list[Request]) -> int:
    """The one power of two that fits every request, or else Mooncake's."""
    fitting = [size for size in _OTHER_BLOCK_SIZES if all(request.has_blocks_of(size) for request in requests)]
    return fitting[0] if len(fitting) == 1 else MOONCAKE_BLOCK_SIZE
