"""Encodes and decodes a socket's messages, so that an oversized, unreadable or mishandled one harms no other."""

from collections.abc import Callable
from typing import Any

import msgspec

from .. import wire
from ..faults import log_errors
from ..rate_limited_log import RateLimitedLog


class Codec:
    """The wire format for one socket. A message that cannot be encoded or decoded is logged and dropped."""

    def __init__(self, accepts: Any, address: str) -> None:
        self._decoder = wire.Decoder(accepts)
        self._address = address
        self._warnings = RateLimitedLog()

    def encode(self, message: msgspec.Struct) -> bytes | None:
        """The message's frame, or None if the frame is too large to send."""
        if len(frame := wire.encode(message)) <= wire.MAX_BYTES:
            return frame
        name = type(message).__name__
        self._warnings.warn("Dropped a %s of %d bytes at %s: it is too large.", name, len(frame), self._address)
        return None

    def deliver(self, frames: list[bytes], on_message: Callable[[Any], None]) -> None:
        """Decodes each frame and passes it to `on_message`. A failure loses only that frame."""
        for frame in frames:
            if (message := self._decode(frame)) is not None:
                log_errors(on_message, message)

    def _decode(self, frame: bytes) -> Any:
        try:
            return self._decoder.decode(frame)
        except wire.OtherVersion as kind:
            self._warnings.warn("Dropped a message at %s %s. Run one release everywhere.", self._address, kind)
        except wire.Undecodable as kind:
            self._warnings.warn("Dropped a message %s at %s: it is not in the protocol.", kind, self._address)
        return None
