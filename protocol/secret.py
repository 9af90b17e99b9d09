"""The cluster's secret. A process has one, which all of its sockets use."""

import hashlib
import os
import secrets

from .errors import SetupError

MIN_SECRET_LENGTH = 32
"""In characters. The sockets' keys are hashes of the secret, so a guessable secret protects nothing."""

_secret: str | None = None


def new_secret() -> str:
    return secrets.token_urlsafe(32)


def use_secret(secret: str | None) -> None:
    """Sets this process's secret, for the sockets that it opens from now on."""
    global _secret
    _secret = secret


def checked_secret(text: str, source: str) -> str:
    """The secret in `text`. Raises `SetupError`, which names `source`, if it is empty or short."""
    if len(secret := text.strip()) < MIN_SECRET_LENGTH:
        fault = f"has fewer than {MIN_SECRET_LENGTH} characters" if secret else "is empty"
        raise SetupError(f"{source} {fault}. Put a secret from `tokenyard secret` in it, or remove it.")
    return secret


def given_secret() -> str | None:
    """The secret in TOKENYARD_SECRET, if that is set. There is no flag, since other users can read a command line."""
    text = os.environ.get("TOKENYARD_SECRET")
    return None if text is None else checked_secret(text, "TOKENYARD_SECRET")


def use_secret_from_environment() -> None:
    use_secret(given_secret())


def current_secret() -> str | None:
    return _secret


def derived_key(secret: str, purpose: str) -> bytes:
    """A 32-byte key for one purpose. It reveals neither the secret nor the key for any other purpose."""
    return hashlib.blake2b(f"{purpose}\0{secret}".encode(), digest_size=32).digest()


def require_secret(what: str) -> None:
    """Raises `SetupError` if this process has no secret. `what` starts the message: "Listening on 10.0.0.5"."""
    if _secret is None:
        raise SetupError(
            f"{what} needs the cluster's secret. Make one with `tokenyard secret`, and give it to every process as "
            "TOKENYARD_SECRET."
        )
