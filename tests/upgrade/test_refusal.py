"""A component of 0.1 is refused by name. stored/frames.json has a frontend's and a worker's messages to its router."""

import contextlib
import json
from pathlib import Path

import pytest

from tests.protocol.conftest import no_secret_afterwards
from tests.protocol.peers import Caller, Echo, bare_socket
from tests.waiting import until
from tokenyard.protocol import wire
from tokenyard.protocol.addresses import listen_on
from tokenyard.protocol.secret import new_secret, use_secret
from tokenyard.router.server import RouterServer

__all__ = ["no_secret_afterwards"]

pytestmark = pytest.mark.anyio

FRAMES = json.loads((Path(__file__).parent / "stored/frames.json").read_text())


@pytest.mark.parametrize("component", FRAMES)
async def test_the_router_names_the_release_and_answers_with_only_its_own_version(component, caplog):
    with contextlib.closing(RouterServer(listen_on("127.0.0.1"))) as router, bare_socket() as peer:
        peer.connect(router.address)
        peer.send(bytes.fromhex(FRAMES[component]))
        await until(lambda: peer.poll(0))
        assert peer.recv_multipart() == [wire.VERSION_FRAME]
    assert f"from Tokenyard 0.1, of wire version 1, where this process has {wire.VERSION}" in caplog.text


async def test_a_listener_names_the_release_that_has_no_secret(caplog):
    use_secret(new_secret())
    with Echo() as echo:
        use_secret(None)
        with Caller(echo.address):
            await until(lambda: any("refused a peer" in each and "Tokenyard 0.1" in each for each in caplog.messages))
        assert not echo.heard
