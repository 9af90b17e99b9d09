"""How the two ends of a connection show that they hold the cluster's secret.

With CURVE, every listener has one key pair and every dialer another, so each end knows the other's public key and
accepts no other. A plain connection starts with a password instead, which reveals nothing of those keys.
"""

import hmac
from typing import NamedTuple

import zmq
from zmq.utils import z85

from ..secret import current_secret, derived_key

ZAP_ENDPOINT = "inproc://zeromq.zap.01"
"""Where ZeroMQ asks whether to admit a peer (RFC 27). If nothing is bound there, ZeroMQ admits anyone."""

REFUSAL_ADVICE = "Give every process the same TOKENYARD_SECRET and release: Tokenyard 0.1 has no secret on loopback."
"""Ends the warning about a failed handshake, which comes before any message could tell the peer's version."""

_USER = b"tokenyard"


class Credentials(NamedTuple):
    """The CURVE keys and the plain password that are derived from the cluster's secret."""

    listener_key: bytes  # both are private keys
    dialer_key: bytes
    password: bytes
    plain: bool

    @classmethod
    def of_process(cls, plain: bool) -> "Credentials | None":
        """The credentials for this process's secret, or None if it has no secret."""
        if (secret := current_secret()) is None:
            return None
        uses = "listener", "dialer", "password"
        listener, dialer, password = (derived_key(secret, f"zeromq {use}") for use in uses)
        return cls(z85.encode(listener), z85.encode(dialer), z85.encode(password), plain)

    def configure_listener(self, listener: zmq.Socket[bytes]) -> None:
        listener.set(zmq.ZAP_DOMAIN, _USER)
        if self.plain:
            listener.set(zmq.PLAIN_SERVER, 1)
        else:
            listener.set(zmq.CURVE_SERVER, 1)
            listener.set(zmq.CURVE_SECRETKEY, self.listener_key)

    def configure_dialer(self, dialer: zmq.Socket[bytes]) -> None:
        if self.plain:
            dialer.set(zmq.PLAIN_USERNAME, _USER)
            dialer.set(zmq.PLAIN_PASSWORD, self.password)
        else:
            dialer.set(zmq.CURVE_SERVERKEY, zmq.curve_public(self.listener_key))
            dialer.set(zmq.CURVE_PUBLICKEY, zmq.curve_public(self.dialer_key))
            dialer.set(zmq.CURVE_SECRETKEY, self.dialer_key)

    def authenticate(self, request: list[bytes]) -> list[bytes]:
        """Builds the reply to a ZAP request, whose last frame is the peer's password or public key."""
        version, request_id, *_, shown = request
        expected = self.password if self.plain else z85.decode(zmq.curve_public(self.dialer_key))
        return [version, request_id, b"200" if hmac.compare_digest(shown, expected) else b"400", b"", b"", b""]

    def __repr__(self) -> str:
        return "Credentials(...)"
