import socket

import pytest

from tests.protocol.peers import GREETING, Caller, Echo, unused_port
from tests.waiting import until
from tokenyard.protocol.addresses import Address, address_of, listen_on
from tokenyard.protocol.errors import SetupError
from tokenyard.protocol.secret import new_secret, use_secret

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("text", "loopback"),
    [
        ("tcp://127.0.0.2:1", True),
        ("tcp://[::1]:65535", True),
        ("plain://localhost:7000", True),
        ("tcp://10.0.0.5:7000", False),
        ("tcp://[fd00::5]:7000", False),
        ("tcp://127.0.0.1.example:7000", False),
        ("tcp://router_1.fleet.svc.:7000", False),
    ],
)
def test_an_address_reads_back_as_it_was_written(text, loopback):
    address = Address.parse(text)
    assert (str(address), address.is_loopback) == (text, loopback)


@pytest.mark.parametrize(
    "text", ["", "host:1", "tcp://host", "tcp://host:0", "tcp://host:65536", "tcp://::1:1", "ipc:///a", "tcp://a;b:1"]
)
def test_a_malformed_address_is_refused_with_an_example(text):
    with pytest.raises(SetupError, match="is not an address like tcp://"):
        Address.parse(text)


def test_a_socket_on_every_interface_is_reached_over_loopback():
    with socket.socket() as bound:
        bound.bind(("0.0.0.0", 0))
        assert address_of(bound) == f"tcp://127.0.0.1:{bound.getsockname()[1]}"


async def test_ipv6_works():
    try:
        listening = listen_on("::1")
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    use_secret(new_secret())
    with Echo(listening) as echo, Caller(echo.address) as caller:
        assert echo.address.startswith("tcp://[::1]:")
        assert await caller.answer_to() == GREETING


async def test_a_dialer_says_that_nothing_answers_and_goes_on_trying(monkeypatch, caplog):
    monkeypatch.setattr("tokenyard.protocol.sockets.dialer.UNREACHED_S", 0.2)
    with unused_port() as bound, Caller(f"tcp://localhost:{bound.getsockname()[1]}") as caller:
        await until(lambda: "Nothing answers at tcp://localhost:" in caplog.text)
        bound.listen()
        with Echo(bound):
            assert await caller.answer_to() == GREETING
