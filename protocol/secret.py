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
    if secret is not None and len(secret := secret.strip()) < SHORTEST:
        raise SetupError(
            f"The cluster's secret has fewer than {SHORTEST} characters. Make one with `tokenyard secret`."
        )
    _secret = secret


def use_secret_from_environment() -> None:
    """It has no flag, which any user of the machine could read."""
    use_secret(os.environ.get("TOKENYARD_SECRET") or None)


def make_up_secret() -> None:
    """For this process and its children, unless it was given one."""
    if _secret is None:
        os.environ["TOKENYARD_SECRET"] = new_secret()
        use_secret_from_environment()


def current_secret() -> str | None:
    return _secret


def derived_key(purpose: str) -> bytes | None:
    """32 bytes that tell nothing of the secret, or of the key for any other purpose. None if there is no secret."""
    return None if _secret is None else hashlib.blake2b(f"{purpose}\0{_secret}".encode(), digest_size=32).digest()


def require_secret(what: str) -> None:
    """`what` is the start of a sentence, such as "Listening on 10.0.0.5"."""
    if _secret is None:
        raise SetupError(
            f"{what} needs the cluster's secret. Make one with `tokenyard secret`, and give it to every process as "
            "TOKENYARD_SECRET."
        )
