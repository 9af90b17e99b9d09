"""A bad frame on a socket loses only that message, or at worst that connection."""

import logging

import msgspec
import pytest
import zmq
from hypothesis import given
from hypothesis import strategies as st

from tests.protocol.peers import GREETING, Caller, Echo, bare_socket, hangs_up_on
from tests.waiting import until
from tokenyard.protocol import rate_limited_log, wire
from tokenyard.protocol.generation import Generate, Refused, Sampling, Stopping, ToWorker
from tokenyard.protocol.prompt import Prompt
from tokenyard.protocol.secret import new_secret, use_secret

pytestmark = pytest.mark.anyio

pack = msgspec.msgpack.encode
WITH_A_FIELD = b"\x92" + pack(wire.VERSION) + b"\x82" + pack("type") + pack("Refused")
FRAMES = {
    "empty": b"",
    "text": b"private words",
    "cut short": wire.encode(GREETING)[:-3],
    "no version": pack(GREETING),
    "unknown tag": pack((wire.VERSION, {"type": "private words"})),
    "not UTF-8": WITH_A_FIELD + pack("reason") + b"\xa2\xff\xfe",
    "deeply nested": WITH_A_FIELD + pack("extra") + b"\x91" * 1_000_000 + b"\x00",
}


@pytest.mark.parametrize("kind", FRAMES)
async def test_garbage_is_logged_once_without_its_contents_and_the_next_message_arrives(kind, caplog):
    with Echo() as echo, bare_socket() as peer:
        peer.connect(echo.address)
        for frame in [FRAMES[kind]] * 3 + [wire.encode(GREETING)]:
            peer.send(frame)
        assert await until(lambda: echo.heard) == [GREETING]
    [record] = caplog.records
    assert "not in the protocol" in record.getMessage()
    assert "private" not in caplog.text


async def test_another_wire_version_is_named(caplog):
    with Echo() as echo, bare_socket() as peer:
        peer.connect(echo.address)
        peer.send(pack((wire.VERSION + 1, GREETING)))
        await until(lambda: f"wire version {wire.VERSION + 1}, where this process has {wire.VERSION}" in caplog.text)
        assert not echo.heard


def test_a_list_that_claims_billions_of_items_is_refused():
    with pytest.raises(wire.Undecodable):
        wire.Decoder(ToWorker).decode(
            b"\x92" + pack(wire.VERSION) + b"\x82" + pack("type") + pack("Ping") + b"\xa8attempts\xdd\xff\xff\xff\xff"
        )


@given(st.lists(st.tuples(st.integers(0), st.integers(0, 255)), max_size=4))
def test_a_damaged_frame_is_a_message_or_undecodable(damage):
    frame = bytearray(wire.encode(Generate(1, Prompt([2, 3]), Sampling(logit_bias={4: 1.0}), Stopping(5), grammar="é")))
    for position, value in damage:
        frame[position % len(frame)] = value
    try:
        assert isinstance(wire.Decoder(ToWorker).decode(bytes(frame)), ToWorker)
    except wire.Undecodable:
        assert damage


async def test_a_client_of_another_protocol_is_hung_up_on(caplog):
    use_secret(new_secret())
    with Echo() as echo, Caller(echo.address) as caller:
        await caller.answer_to()
        await hangs_up_on(echo.address, b"GET /private HTTP/1.1\r\nHost: localhost\r\n\r\n")
        await until(lambda: "not in the protocol" in caplog.text)
        assert await caller.answer_to() == GREETING
        assert caller.disconnects == 0


async def test_the_largest_message_passes_and_a_larger_one_is_not_sent(monkeypatch, caplog):
    use_secret(new_secret())
    largest = Refused(1, "x" * 1000)
    monkeypatch.setattr(wire, "MAX_BYTES", len(wire.encode(largest)))
    with Echo() as echo, Caller(echo.address) as caller:
        assert not caller.dialer.send(Refused(1, "x" * 1001))
        assert "too large" in caplog.text
        assert await caller.answer_to(largest) == largest


async def test_an_oversized_frame_costs_its_sender_the_connection(monkeypatch):
    monkeypatch.setattr(wire, "MAX_BYTES", 1000)
    with Echo() as echo, Caller(echo.address) as bystander, bare_socket() as peer:
        with peer.get_monitor_socket(zmq.EVENT_DISCONNECTED) as disconnects:
            peer.connect(echo.address)
            peer.send(wire.encode(Refused(2, "x" * 2000)))
            await until(lambda: disconnects.poll(0))
            peer.disable_monitor()
        assert await bystander.answer_to() == GREETING
        assert set(echo.heard) == {GREETING}


async def test_a_dialer_comes_back_after_an_oversized_frame(monkeypatch):
    with Echo() as echo:
        monkeypatch.setattr(wire, "MAX_BYTES", 1000)
        with Caller(echo.address) as caller:
            monkeypatch.undo()
            caller.dialer.send(Refused(2, "x" * 2000))
            await until(lambda: caller.disconnects)
            assert await caller.answer_to() == GREETING


def test_a_repeated_warning_is_counted_and_hides_no_other(monkeypatch, caplog):
    now_s = 0.0
    monkeypatch.setattr(rate_limited_log.time, "monotonic", lambda: now_s)
    log = rate_limited_log.RateLimitedLog()
    with caplog.at_level(logging.WARNING):
        for number in range(4):
            log.warn("Bad %d.", number)
        log.warn("Worse.")
        now_s += rate_limited_log.QUIET_S
        log.warn("Bad %d.", 4)
    assert caplog.messages == ["Bad 0.", "Worse.", "Bad 4. (3 more since this was last logged.)"]
