"""One `tokenyard serve`, with TLS and two frontends, is changed in every way that a reload allows, while in use."""

import collections
import contextlib
import json
import os
import re
import shutil
import signal
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPSConnection
from urllib.parse import urlsplit

import pytest

from tests.certificates import make_certificate
from tests.e2e.fleet import START_TIMEOUT_S, TOKENYARD, serving
from tests.waiting import wait_until

ADMIN = "the-admin-key"
SHARED = f"""
engine = "simulated"
simulated-step-ms = 20
frontends = 2
admin-key = "{ADMIN}"
api-key-file = "keys.txt"
ssl-certfile = "cert.pem"
ssl-keyfile = "key.pem"
"""


class Operator:
    """Edits the server's files, runs commands against it, and calls it with a new connection each time."""

    def __init__(self, folder):
        self.folder = folder
        self.trusted = folder / "trusted.pem"
        self.renew("first")

    def renew(self, name):
        make_certificate(self.folder / "cert.pem", self.folder / "key.pem", name)
        with self.trusted.open("a") as trusted:
            trusted.write((self.folder / "cert.pem").read_text())
        self.tls = ssl.create_default_context(cafile=self.trusted)

    def configure(self, *, top="", **models):
        tables = "".join(f'[[models]]\nname = "{name}"\n{table}\n' for name, table in models.items())
        (self.folder / "fleet.toml").write_text(f"{SHARED}{top}\n{tables}")

    def run(self, *words):
        env = os.environ | {"SSL_CERT_FILE": str(self.trusted), "TOKENYARD_URL": self.url}
        env |= {"TOKENYARD_ADMIN_KEY": ADMIN, "TOKENYARD_API_KEY": ADMIN}
        return subprocess.run([TOKENYARD, *words], env=env, capture_output=True, text=True, timeout=START_TIMEOUT_S)

    @contextlib.contextmanager
    def call(self, method, path, body=None, key=ADMIN):
        connection = HTTPSConnection(urlsplit(self.url).netloc, timeout=START_TIMEOUT_S, context=self.tls)
        with contextlib.closing(connection):
            connection.request(method, path, body and json.dumps(body), {"Authorization": f"Bearer {key}"})
            with connection.getresponse() as response:
                yield response

    def reload(self):
        with self.call("POST", "/fleet/reload") as response:
            answer = json.load(response)
        return answer.get("error", answer)["message"]

    def workers(self):
        with self.call("GET", "/fleet") as response:
            return {each["id"]: each["model"] for each in json.load(response)["workers"]}

    def stream(self, model, tokens, key=ADMIN):
        body = {"model": model, "prompt": "Hi", "max_tokens": tokens, "ignore_eos": True, "stream": True}
        return self.call("POST", "/v1/completions", body, key)

    def statuses(self, model, key=ADMIN):
        """The statuses of enough requests to reach both frontends."""
        found = set()
        for _ in range(8):
            with self.stream(model, 1, key) as response:
                found.add(response.status)
        return found

    def certificate_name(self):
        plain = socket.create_connection(("127.0.0.1", urlsplit(self.url).port))
        with self.tls.wrap_socket(plain, server_hostname="127.0.0.1") as secure:
            return secure.getpeercert()["subject"][0][0][1]


def ending(response):
    """How a stream ends: "length" if it is whole."""
    text = response.read().decode()
    return "length" if '"finish_reason":"length"' in text and text.endswith("[DONE]\n\n") else text[-300:]


@contextlib.contextmanager
def steady_use(operator, model):
    """Keeps streams open on a model throughout the block, and checks that each was whole."""
    stop, endings = threading.Event(), collections.Counter()

    def use(tokens):
        while not stop.is_set():
            with operator.stream(model, tokens) as response:
                endings[ending(response)] += 1

    with ThreadPoolExecutor() as threads:
        users = [threads.submit(use, tokens) for tokens in (5, 50, 100)]
        try:
            yield
        finally:
            stop.set()
    for user in users:
        user.result()
    assert list(endings) == ["length"]


def copy_without_weights(source, folder):
    return shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.mark.slow
def test_models_keys_and_the_certificate_change_under_open_streams(smollm2, tmp_path):
    operator, keys = Operator(tmp_path), tmp_path / "keys.txt"
    for name in ("v1", "v2", "other", "broken"):
        copy_without_weights(smollm2, tmp_path / name)
    (tmp_path / "v2/generation_config.json").write_text('{"eos_token_id": 2, "temperature": 0.5}')
    keys.write_text("old-key\n")
    operator.configure(main='model = "v1"', leaving='model = "other"')

    with serving("--config", "fleet.toml", cwd=tmp_path) as server:
        operator.url = server.url
        with steady_use(operator, "main"):
            first_workers = operator.workers()

            # A bad config changes nothing, not even the keys that were edited with it.
            keys.write_text("new-key\n")
            operator.configure(top="timeout-keep-alive = 620", main='model = "v1"')
            refused = operator.run("reload")
            assert refused.returncode == 1
            assert "nothing was changed. --timeout-keep-alive cannot change while it runs" in refused.stderr
            operator.configure(main='model = "v1"', added='model = "broken"\nmax-model-len = 1000000')
            assert re.search("nothing was changed. added: .*--max-model-len", operator.reload())
            assert operator.statuses("leaving", "old-key") == {200}
            assert operator.statuses("main", "new-key") == {401}
            wait_until(lambda: operator.workers() == first_workers)

            # One reload adds a model, removes one, rolls one, and changes the keys and the certificate.
            operator.renew("second")
            operator.configure(main='model = "v2"', added='model = "other"')
            with operator.stream("leaving", 8000, "old-key") as outlasting:
                assert outlasting.status == 200
                server.process.send_signal(signal.SIGHUP)
                outcome = wait_until(lambda: re.search("SIGHUP: (.*)", server.log), START_TIMEOUT_S)[1]
                assert outcome == "Reloaded 2 frontends. Added: added. Removed: leaving. Replaced the workers of: main."
                assert operator.statuses("added", "new-key") == {200}
                assert operator.statuses("leaving") == {404}
                assert operator.statuses("main", "old-key") == {401}
                assert {operator.certificate_name() for _ in range(8)} == {"second"}
                assert "leaving" in operator.workers().values()
                assert b"error" not in outlasting.read(100_000)
            wait_until(lambda: sorted(operator.workers().values()) == ["added", "main"], START_TIMEOUT_S)
            assert first_workers.keys().isdisjoint(operator.workers())

        # A frontend's replacement has the settings of the latest reload, whatever has become of the files.
        keys.write_text("old-key\n")
        for frontend in server.children("frontend"):
            frontend.kill()
            frontend.wait()
        assert operator.statuses("added", "new-key") == {200}
        assert operator.statuses("main", "old-key") == {401}
        assert operator.run("status").returncode == 0
        assert "Traceback" not in server.log
