"""Networks that fail silently. Each scenario runs in namespaces of its own, where there is only loopback."""

import asyncio
import logging.handlers
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.protocol.peers import GREETING, Caller, Echo
from tests.waiting import until
from tokenyard.protocol.secret import new_secret, use_secret
from tokenyard.protocol.sockets import dialer, options

ISOLATED = ["unshare", "--map-root-user", "--net", "--mount"]


def set_loopback(state):
    subprocess.run(["ip", "link", "set", "lo", state], check=True)


async def cut_off_without_a_fin_and_back():
    options.UNACKNOWLEDGED_S = 2
    with Echo() as echo, Caller(echo.address) as idle, Caller(echo.address) as busy:
        await idle.answer_to()
        await busy.answer_to()
        set_loopback("down")
        busy.dialer.send(GREETING)
        await until(lambda: idle.disconnects and busy.disconnects)
        set_loopback("up")
        assert await idle.answer_to() == await busy.answer_to() == GREETING


async def a_name_that_resolves_only_later():
    dialer.UNREACHED_S = 0
    logging.getLogger().addHandler(records := logging.handlers.BufferingHandler(capacity=100))
    with tempfile.NamedTemporaryFile("w") as hosts, Echo() as echo:
        subprocess.run(["mount", "--bind", hosts.name, "/etc/hosts"], check=True)
        with Caller(echo.address.replace("127.0.0.1", "router.test")) as caller:
            await until(lambda: records.buffer)
            print("127.0.0.1 router.test", file=hosts, flush=True)
            assert await caller.answer_to() == GREETING


@pytest.mark.parametrize("story", [cut_off_without_a_fin_and_back, a_name_that_resolves_only_later])
def test_a_dialer_reconnects(story):
    if not shutil.which("ip") or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("this needs iproute2, and leave to make network namespaces")
    command = [*ISOLATED, sys.executable, "-m", __name__, story.__name__]
    assert subprocess.run(command, cwd=Path(__file__).parents[2], timeout=90).returncode == 0


if __name__ == "__main__":
    set_loopback("up")
    use_secret(new_secret())
    asyncio.run(globals()[sys.argv[1]]())
