"""The cluster's secret. A process has one, which all of its sockets use."""

import hashlib
import os
import secrets

from .errors import SetupError

SHORTEST = 32
"""Keys are hashes of the secret, so one that can be guessed protects nothing."""

_secret: str | None = None


def new_secret() -> str:
    return secrets.token_urlsafe(32)


def use_secret(secret: str | None) -> None:
    """For the sockets opened from now on."""
    global _secret
    _secret = secret


def checked_secret(text: str, source: str) -> str:
    """The secret in `text`. Raises `SetupError`, which names `source`, if it is empty or short."""
    if len(secret := text.strip()) < SHORTEST:
        fault = f"has fewer than {SHORTEST} characters" if secret else "is empty"
        raise SetupError(f"{source} {fault}. Put a secret from `tokenyard secret` in it, or remove it.")
    return secret


def given_secret() -> str | None:
    """The secret in TOKENYARD_SECRET, if that is set. It has no flag, which any user of the machine could read."""
    text = os.environ.get("TOKENYARD_SECRET")
    return None if text is None else checked_secret(text, "TOKENYARD_SECRET")


def use_secret_from_environment() -> None:
    use_secret(given_secret())


def current_secret() -> str | None:
    return _secret


def derived_key(secret: str, purpose: str) -> bytes:
    """32 bytes that tell nothing of the secret, or of the key for any other purpose."""
    return hashlib.blake2b(f"{purpose}\0{secret}".encode(), digest_size=32).digest()


def require_secret(what: str) -> None:
    """`what` is the start of a sentence, such as "Listening on 10.0.0.5"."""
    if _secret is None:
        raise SetupError(
            f"{what} needs the cluster's secret. Make one with `tokenyard secret`, and give it to every process as "
            "TOKENYARD_SECRET."
        )
