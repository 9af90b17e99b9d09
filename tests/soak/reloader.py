"""Changes a running server's config, and reloads it as an operator would."""

import threading
from urllib.error import HTTPError

import pytest

from tests.e2e.fleet import START_TIMEOUT_S
from tests.soak.deployment import TENANTS, VALID_KEYS
from tests.waiting import wait_until


class Reloader:
    """Any thread may call it. It makes one change at a time."""

    def __init__(self, server, deployment):
        self._server = server
        self._deployment = deployment
        self._lock = threading.Lock()
        self.keys = {tenant: deployment.key(tenant) for tenant in TENANTS}  # the newest that the server has taken

    def replace_weights(self):
        with self._lock:
            self._deployment.weights_changes += 1
            self._reload()

    def replace_adapter(self):
        with self._lock:
            self._deployment.adapter_changes += 1
            self._reload()

    def rotate_keys(self):
        with self._lock:
            self._deployment.key_changes += 1
            self._reload()
            self.keys |= {tenant: self._deployment.key(tenant) for tenant in TENANTS}
            with pytest.raises(HTTPError, match="401"):
                self._server.open("/v1/models", key=self._deployment.key(TENANTS[0], age=VALID_KEYS))

    def _reload(self):
        """A reload may fail only because the router is away, and is then asked for again."""

        def reloaded():
            try:
                self._server.open("/fleet/reload", b"", START_TIMEOUT_S).close()
            except HTTPError as error:
                message = error.read().decode()
                assert "has not answered" in message, message
                return False
            return True

        self._deployment.write()
        wait_until(reloaded, START_TIMEOUT_S)
