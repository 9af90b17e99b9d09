"""Who may connect to a socket, and who may read what passes."""

import asyncio
import contextlib
import socket

import pytest
import zmq

from tests.protocol.peers import GREETING, Caller, Echo, bare_socket, hangs_up_on, relay
from tests.waiting import until
from tokenyard.protocol import wire
from tokenyard.protocol.addresses import Address, listen_on
from tokenyard.protocol.errors import SetupError
from tokenyard.protocol.generation import FromWorker, Ping, Pong
from tokenyard.protocol.routing import Fleet, Hello, Occupancy, Subscribe, WorkerInfo
from tokenyard.protocol.secret import new_secret, use_secret
from tokenyard.protocol.sockets.credentials import Credentials
from tokenyard.protocol.transfer import Blocks, Fetch
from tokenyard.router.server import RouterServer
from tokenyard.worker.kv_transfer.transport import ZmqTransport
from tokenyard.worker.settings import EngineSettings, WorkerSettings
from tokenyard.worker.worker import Worker

pytestmark = pytest.mark.anyio

SECRET, OTHER_SECRET = new_secret(), new_secret()
both_modes = pytest.mark.parametrize("plain", [False, True], ids=["encrypted", "plain"])


@both_modes
async def test_only_holders_of_the_secret_join_or_call_a_fleet(smollm2, plain):
    use_secret(SECRET)
    with contextlib.closing(RouterServer(listen_on("127.0.0.1"))) as router, Caller(router.address, Fleet) as insider:

        async def members():
            return [member.worker for member in (await insider.answer_to(Subscribe())).members]

        engine = EngineSettings(str(smollm2), kind="simulated")
        worker = Worker(WorkerSettings("w", "model", router.address, engine, encrypt_blocks=not plain))
        running = asyncio.ensure_future(asyncio.to_thread(worker.run))
        try:
            while not (known := await members()) or known[0].state != "ready":
                assert not running.done()
            blocks = known[0].blocks_address
            assert Address.parse(blocks).plain == plain
            calls = [
                (router.address, Fleet, Subscribe()),
                (worker.address, FromWorker, Ping([])),
                (blocks, Blocks, Fetch(7, [])),
            ]
            intruder = Hello(WorkerInfo("intruder", "model", "tcp://127.0.0.1:1", "host", 1), Occupancy(), [], 0)
            with contextlib.ExitStack() as stack:
                tries = []
                for secret in (None, OTHER_SECRET):
                    use_secret(secret)
                    for address, accepts, message in [*calls, (router.address, Fleet, intruder)]:
                        tries.append(stack.enter_context(Caller(address, accepts)).is_turned_away(message))
                assert all(await asyncio.gather(*tries))
                use_secret(SECRET)
                answers = [await stack.enter_context(Caller(*call[:2])).answer_to(call[2]) for call in calls]
            assert [type(answer) for answer in answers] == [Fleet, Pong, Blocks]
            assert [member.id for member in await members()] == ["w"]
        finally:
            worker.drain()
            await running


@both_modes
async def test_the_wire_shows_a_message_only_if_it_is_plain_and_never_the_secret(plain):
    use_secret(SECRET)
    with Echo(plain=plain) as echo:
        async with relay(echo.address) as (address, passed):
            with Caller(address) as caller:
                assert await caller.answer_to() == GREETING
    assert [GREETING.reason.encode() in direction for direction in passed] == [plain, plain]
    assert not any(SECRET.encode() in direction for direction in passed)


async def test_knowing_the_listeners_public_key_is_not_enough(caplog):
    use_secret(SECRET)
    with Echo() as echo, bare_socket() as stranger:
        stranger.curve_serverkey = zmq.curve_public(Credentials.of_process(plain=False).listener_key)
        stranger.curve_publickey, stranger.curve_secretkey = zmq.curve_keypair()
        stranger.connect(echo.address)
        stranger.send(wire.encode(GREETING))
        await until(lambda: "refused a peer" in caplog.text)
        assert not echo.heard


async def test_the_plain_password_does_not_open_an_encrypted_socket():
    use_secret(SECRET)
    with Echo() as echo, Caller(echo.address.replace("tcp:", "plain:")) as caller:
        assert await caller.is_turned_away()


@both_modes
async def test_zeromqs_first_protocol_which_has_no_handshake_is_refused(plain, caplog):
    use_secret(SECRET)
    frame = wire.encode(GREETING)
    with Echo(plain=plain) as echo:
        await hangs_up_on(echo.address, b"\x01\x00" + bytes([len(frame) + 1, 0]) + frame)
        await until(lambda: "not in the protocol" in caplog.text)
        assert not echo.heard


@pytest.mark.parametrize(
    ("listeners", "dialers", "plain", "expected_error"),
    [
        (SECRET, None, False, "has no secret"),
        (SECRET, OTHER_SECRET, False, "has a secret that it does not accept"),
        (SECRET, OTHER_SECRET, True, "has a secret that it does not accept"),
        (None, SECRET, False, "has a secret that it does not accept"),
    ],
    ids=["missing", "wrong", "wrong password", "unwanted"],
)
async def test_a_refused_dialer_says_why_once_and_gets_in_when_the_listener_is_put_right(
    listeners, dialers, plain, expected_error, caplog
):
    with listen_on("127.0.0.1") as held:
        use_secret(listeners)
        echo = Echo(held.dup(), plain)
        use_secret(dialers)
        with Caller(echo.address) as caller:
            with echo:
                await until(lambda: caller.disconnects >= 4)
            assert caplog.text.count(f"{echo.address} refuses this process, which {expected_error}") == 1
            with Echo(held.dup(), plain):
                assert await caller.answer_to() == GREETING
    assert SECRET not in caplog.text


async def test_without_a_secret_nothing_listens_off_loopback():
    with socket.socket() as everywhere:
        everywhere.bind(("0.0.0.0", 0))  # and not listening, so the test opens no port
        with pytest.raises(SetupError, match=r"Listening on 0\.0\.0\.0 needs the cluster's secret.*tokenyard secret"):
            Echo(everywhere)


@pytest.mark.parametrize("address", ["tcp://0.0.0.0:1", "plain://0.0.0.0:1", "tcp://[::]:1"])
async def test_without_a_secret_nothing_is_dialled_off_loopback(address, caplog):
    with pytest.raises(SetupError, match=r"Connecting to .* needs the cluster's secret"):
        Caller(address)
    with contextlib.closing(ZmqTransport(address)) as source, pytest.raises(ConnectionError):
        await source.read([b"hash"])
    assert "needs the cluster's secret" in caplog.text
