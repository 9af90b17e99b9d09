"""Makes certificates for servers on loopback."""

import subprocess

from tests.tools import require


def make_certificate(certfile, keyfile, name="first", passphrase=None):
    """Writes a self-signed certificate for 127.0.0.1, whose common name is `name`, and its key."""
    command = [require("openssl"), "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    command += ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1", "-out", certfile, "-keyout", keyfile]
    command += ["-passout", f"pass:{passphrase}"] if passphrase else ["-nodes"]
    subprocess.run(command, check=True, capture_output=True)
