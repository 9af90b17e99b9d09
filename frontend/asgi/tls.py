"""Loads a server's certificate, and lets it be replaced while connections stay open."""

import ssl
from pathlib import Path
from typing import NoReturn

from ...protocol.errors import SetupError
from ..settings import Tls


def load_context(tls: Tls) -> ssl.SSLContext:
    """A context for TLS 1.2 and later. Raises `SetupError`, which names the flag at fault."""
    key_flag, key = ("--ssl-keyfile", tls.keyfile) if tls.keyfile else ("--ssl-certfile", tls.certfile)

    def refuse_passphrase() -> NoReturn:  # OpenSSL would ask for it on the terminal
        raise SetupError(f"The key in {key_flag} {key} has a passphrase. Remove it, with `openssl pkey`.")

    for flag, path in ("--ssl-certfile", tls.certfile), (key_flag, key):
        try:
            Path(path).open("rb").close()  # OpenSSL does not say which file it could not read
        except OSError as error:
            raise SetupError(f"Cannot read {flag} {path}: {error.strerror}.") from error
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.set_alpn_protocols(["http/1.1"])
    try:
        context.load_cert_chain(tls.certfile, tls.keyfile, refuse_passphrase)
    except OSError as error:
        reason = getattr(error, "reason", None)
        if reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise SetupError(f"The key in {key_flag} {key} is not that of the certificate {tls.certfile}.") from error
        raise SetupError(
            f"--ssl-certfile {tls.certfile} must hold certificates, and {key if tls.keyfile else '--ssl-keyfile'} "
            f"their private key, in PEM form. OpenSSL says: {reason or 'one is missing or damaged'}."
        ) from error
    if tls.ciphers is not None:
        try:
            context.set_ciphers(tls.ciphers)
        except ssl.SSLError as error:
            raise SetupError(f"--ssl-ciphers {tls.ciphers!r} names no cipher that OpenSSL has.") from error
    return context


class Certificates:
    """A server's TLS contexts. It listens with the first, and switches each handshake to the `current` one."""

    def __init__(self, context: ssl.SSLContext) -> None:
        self.listening = self.current = context
        context.sni_callback = self._choose  # OpenSSL calls this even if the client names no server

    def _choose(self, connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        connection.context = self.current
