"""Keeps a message that is too large, unreadable or mishandled from harming any other."""

from collections.abc import Callable
from typing import Any

import msgspec

from .. import wire
from ..faults import log_errors
from ..rate_limited_log import RateLimitedLog


class Codec:
    """The wire format for one socket. What does not fit it is logged and dropped."""

    def __init__(self, accepts: Any, address: str) -> None:
        self._decoder = wire.Decoder(accepts)
        self._address = address
        self._complaints = RateLimitedLog()

    def encode(self, message: msgspec.Struct) -> bytes | None:
        if len(frame := wire.encode(message)) <= wire.MAX_BYTES:
            return frame
        name = type(message).__name__
        self._complaints.warn("Dropped a %s of %d bytes at %s: it is too large.", name, len(frame), self._address)
        return None

    def deliver(self, frames: list[bytes], on_message: Callable[[Any], None]) -> None:
        for frame in frames:
            if (message := self._decode(frame)) is not None:
                log_errors(on_message, message)

    def _decode(self, frame: bytes) -> Any:
        try:
            return self._decoder.decode(frame)
        except wire.OtherVersion as kind:
            self._complaints.warn("Dropped a message at %s %s. Run one release everywhere.", self._address, kind)
        except wire.Undecodable as kind:
            self._complaints.warn("Dropped a message %s at %s: it is not in the protocol.", kind, self._address)
        return None
