"""Clients that stall, with the time limits cut short."""

import contextlib
import json
import socket
from http.client import HTTPResponse

import pytest
from msgspec.structs import replace

from tests.frontend.site import CARD, read
from tests.waiting import wait_until
from tokenyard.frontend import connections

POST = b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\n"
LIVE = b"GET /live HTTP/1.1\r\nhost: localhost\r\n\r\n"
SHORT_S = 0.2


@pytest.fixture(autouse=True)
def frequent_sweeps(monkeypatch):
    monkeypatch.setattr(connections, "SWEEP_S", 0.01)


@pytest.fixture
def client(frequent_sweeps, empty_site):
    with socket.create_connection(("127.0.0.1", empty_site.port), timeout=30) as client:
        yield client


def answer(client):
    with HTTPResponse(client) as response:
        response.begin()
        return response.status, response.read().decode()


@pytest.mark.parametrize("earlier", [0, 1], ids=["first", "second"])
@pytest.mark.parametrize(
    ("limit", "part", "start"),
    [
        ("HEAD_S", "headers", POST),
        ("BODY_S", "body", POST + b'content-length: 100\r\n\r\n{"prompt"'),
        ("BODY_S", "body", POST + b"transfer-encoding: chunked\r\n\r\n1\r\n{\r\n"),
    ],
    ids=["headers", "body", "chunks"],
)
def test_a_request_that_never_finishes_is_told_so_and_closed(client, monkeypatch, earlier, limit, part, start):
    for _ in range(earlier):
        client.sendall(LIVE)
        assert answer(client)[0] == 200
    monkeypatch.setattr(connections, limit, SHORT_S)
    client.sendall(start)
    assert answer(client) == (408, f"The {part} did not arrive in {SHORT_S} s.")
    assert client.recv(1) == b""


@pytest.mark.parametrize(
    ("limit", "start"),
    [
        ("HEAD_S", POST + b"x-long: "),
        ("BODY_S", POST + b"content-length: 1000000\r\n\r\n"),
        ("KEEP_ALIVE_S", POST.replace(b"completions", b"nothing") + b"content-length: 1000000\r\n\r\n"),
    ],
    ids=["headers", "body", "refused body"],
)
def test_a_trickle_of_bytes_buys_no_time(client, monkeypatch, limit, start):
    monkeypatch.setattr(connections, limit, SHORT_S)
    client.sendall(start)
    with pytest.raises(ConnectionError):
        wait_until(lambda: client.sendall(b"a"))


def test_a_connection_that_says_nothing_is_closed(client, monkeypatch):
    monkeypatch.setattr(connections, "KEEP_ALIVE_S", SHORT_S)
    assert client.recv(1) == b""


def test_endless_headers_are_refused(client):
    client.sendall((POST + b"x-long: ").ljust(connections.MAX_HEAD_BYTES + 1, b"a"))
    assert answer(client) == (431, f"The headers are larger than the limit of {connections.MAX_HEAD_BYTES} bytes.")


def test_a_reader_that_stops_is_cut_off_and_its_worker_is_freed(empty_site, monkeypatch):
    monkeypatch.setattr(connections, "UNREAD_S", SHORT_S)
    worker = empty_site.add_worker(replace(CARD, max_model_len=10**9))
    worker.tokens_per_step = 10
    body = {"prompt": "x", "max_tokens": 10**8, "logprobs": 20, "stream": True}
    connection = empty_site.send("POST", "/v1/completions", body)
    wait_until(lambda: worker.orders)
    wait_until(lambda: not worker.runs)
    connection.close()
    assert empty_site.complete(max_tokens=2).usage.completion_tokens == 2


def test_a_slow_readers_progress_shows_in_the_kernels_queue():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as reader,
        server.accept()[0] as writer,
    ):
        writer.setblocking(False)
        sent = 0
        with contextlib.suppress(BlockingIOError):
            while True:
                sent += writer.send(bytes(2**16))
        queued = connections.queued_in_kernel(writer.fileno())
        assert 0 < queued <= sent
        wait_until(lambda: reader.recv(8192) and connections.queued_in_kernel(writer.fileno()) < queued)


@pytest.mark.parametrize("stream", [False, True])
def test_the_time_that_the_server_takes_is_not_held_against_a_client(site, worker, client, monkeypatch, stream):
    worker.pause_at = 1
    connection = site.send("POST", "/v1/completions", json.dumps({"prompt": "x", "max_tokens": 3, "stream": stream}))
    wait_until(lambda: worker.runs)
    for limit in ("HEAD_S", "BODY_S", "UNREAD_S"):
        monkeypatch.setattr(connections, limit, SHORT_S / 4)
    monkeypatch.setattr(connections, "KEEP_ALIVE_S", SHORT_S)
    assert client.recv(1) == b""  # so all the limits have passed
    worker.pause_at = None
    assert '"finish_reason":"length"' in read(connection).text
