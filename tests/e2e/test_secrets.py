"""With no settings, the internal ports still admit only the processes that belong to the fleet."""

import asyncio
import contextlib
import re

import pytest

from tests.e2e.fleet import running, serving
from tests.waiting import until, wait_until
from tokenyard.deploy.user_secret import user_secret
from tokenyard.protocol.routing import Fleet, Subscribe
from tokenyard.protocol.secret import use_secret
from tokenyard.protocol.sockets.dialer import Dialer


def router_admits(port, secret):
    async def subscribe():
        heard, refused = [], []
        dialer = Dialer(f"tcp://127.0.0.1:{port}", Fleet, heard.append, lambda: refused.append(True))
        with contextlib.closing(dialer):
            dialer.send(Subscribe())
            await until(lambda: heard or refused)
        return bool(heard)

    use_secret(secret)
    try:
        return asyncio.run(subscribe())
    finally:
        use_secret(None)


@pytest.mark.slow
def test_serve_keeps_every_other_process_from_its_router(simulated):
    with serving(*simulated) as server:
        assert server.chat(3).usage.completion_tokens == 3
        assert "context of 8,192 tokens" in server.log and "anyone on this machine may use it" in server.log
        [router] = server.children("router")
        [port] = {each.laddr.port for each in router.net_connections() if not each.raddr}
        assert not router_admits(port, None)
        assert not router_admits(port, user_secret())


def test_a_router_on_its_own_admits_only_its_users_processes():
    with running("router", "--port", 0, "--metrics-port", 0) as router:
        port = wait_until(lambda: re.search(r"Starting on port (\d+)", router.log))[1]
        assert not router_admits(port, None)
        assert router_admits(port, user_secret())
