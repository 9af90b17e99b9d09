"""Clients that stall, that offer another protocol, or that are too many. The time limits are cut short."""

import contextlib
import json
import re
import resource
import socket
from http.client import HTTPResponse
from pathlib import Path

import pytest
from msgspec.structs import replace

from tests.frontend.process import frontend_in_a_process
from tests.frontend.site import CARD, read
from tests.waiting import wait_until
from tokenyard.frontend.asgi import connections

POST = b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\n"
LIVE = b"GET /live HTTP/1.1\r\nhost: localhost\r\n\r\n"
H2C = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
FULL = (503, "This server has as many connections as it can hold. Try again shortly.")
SHORT_S = 0.2


@pytest.fixture(autouse=True)
def frequent_sweeps(monkeypatch):
    monkeypatch.setattr(connections, "SWEEP_S", 0.01)


@pytest.fixture
def client(frequent_sweeps, empty_site):
    with connect(empty_site) as client:
        yield client


def connect(site):
    return socket.create_connection(("127.0.0.1", site.port), timeout=30)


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
        ("timeout_keep_alive", POST.replace(b"completions", b"nothing") + b"content-length: 1000000\r\n\r\n"),
    ],
    ids=["headers", "body", "refused body"],
)
def test_a_trickle_of_bytes_buys_no_time(empty_site, client, monkeypatch, limit, start):
    monkeypatch.setattr(connections if limit.isupper() else empty_site.config, limit, SHORT_S)
    client.sendall(start)
    with pytest.raises(ConnectionError):
        wait_until(lambda: client.sendall(b"a"))


def test_a_connection_that_says_nothing_is_closed(empty_site, client, monkeypatch):
    monkeypatch.setattr(empty_site.config, "timeout_keep_alive", SHORT_S)
    assert client.recv(1) == b""


def test_endless_headers_are_refused(client):
    client.sendall((POST + b"x-long: ").ljust(connections.MAX_HEAD_BYTES + 1, b"a"))
    assert answer(client) == (431, f"The headers are larger than the limit of {connections.MAX_HEAD_BYTES} bytes.")


def test_endless_trailers_are_refused(client):
    client.sendall(POST + b"expect: 100-continue\r\ntransfer-encoding: chunked\r\n\r\n")
    assert client.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    client.sendall(b"0\r\nx-long: ".ljust(connections.MAX_HEAD_BYTES + 1, b"a"))
    assert answer(client)[0] == 431


def tokenizing(text, headers=b"", chunked=False):
    head, body = POST.replace(b"v1/completions", b"tokenize") + headers, json.dumps({"content": text}).encode()
    if chunked:
        return b"%btransfer-encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (head, len(body), body)
    return b"%bcontent-length: %d\r\n\r\n%b" % (head, len(body), body)


def tokens_until_closed(client):
    with client.makefile("rb") as stream:
        return [json.loads(found)["tokens"] for found in re.findall(rb"\{.*?\}", stream.read())]


def test_a_body_is_not_counted_among_the_headers_of_the_request_behind_it(client, monkeypatch):
    monkeypatch.setattr(connections, "MAX_HEAD_BYTES", 500)
    client.sendall(tokenizing("a" * 1000) + LIVE[:10])
    assert answer(client)[0] == 200
    client.sendall(LIVE[10:])
    assert answer(client)[0] == 200


@pytest.mark.parametrize("chunked", [False, True], ids=["whole", "chunked"])
def test_requests_that_offer_http2_are_served_one_after_another_and_pipelined(empty_site, client, chunked):
    texts = ["tide " * 50_000, "ebb", "flood", "slack"]
    first, *others = map(empty_site.tokenizer.encode, texts)
    client.sendall(tokenizing(texts[0], H2C, chunked))
    assert json.loads(answer(client)[1]) == {"tokens": first}
    offers = H2C, b"", H2C + b"connection: close\r\n"
    client.sendall(b"".join(tokenizing(*pair, chunked) for pair in zip(texts[1:], offers, strict=True)))
    assert tokens_until_closed(client) == others


def test_the_body_may_come_long_after_an_offer_to_upgrade(empty_site, client):
    head, blank, body = tokenizing("tide", H2C + b"expect: 100-continue\r\n").partition(b"\r\n\r\n")
    client.sendall(head + blank)
    assert client.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    client.sendall(body)
    assert json.loads(answer(client)[1]) == {"tokens": empty_site.tokenizer.encode("tide")}


def test_an_offer_to_upgrade_lets_no_hidden_request_through(client):
    in_the_body = b"GET /live HTTP/1.1\r\n%bcontent-length: %d\r\n\r\n%b" % (H2C, len(LIVE), LIVE)
    after_the_last = tokenizing("tide", H2C + b"connection: close\r\n") + LIVE
    client.sendall(in_the_body + after_the_last)
    with client.makefile("rb") as stream:
        assert re.findall(rb"HTTP/1.1 \d+|tokens", stream.read()) == [b"HTTP/1.1 200", b"HTTP/1.1 200", b"tokens"]


@pytest.mark.parametrize(
    ("sent", "words"),
    [
        (b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", "CONNECT"),
        (b"CONNECT localhost:1 HTTP/1.1\r\n" + H2C + b"\r\n", "CONNECT"),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", "HTTP/1.1"),
        (POST + H2C + b"transfer-encoding: chunked\r\n\r\nno chunk", "HTTP/1.1"),
        (POST + H2C + b"transfer-encoding: chunked\r\ncontent-length: 5\r\n\r\n0\r\n\r\n", "HTTP/1.1"),
    ],
    ids=["tunnel", "tunnel with an upgrade", "HTTP/2 unasked", "broken body", "two lengths"],
)
def test_another_protocol_is_refused(client, sent, words):
    client.sendall(sent)
    status, message = answer(client)
    assert status == 400
    assert words in message
    assert client.recv(1) == b""


def test_a_full_frontend_answers_its_probes_and_refuses_all_else_until_there_is_room(site, client, monkeypatch):
    monkeypatch.setattr(connections, "max_connections", lambda: 1)
    monkeypatch.setattr(connections, "SPARE_S", 60)
    client.sendall(LIVE)
    assert answer(client)[0] == 200
    assert (site.get("/live").status, site.get("/health").status) == (200, 200)
    refusal = site.post("/tokenize", {"content": "a" * 2**22})
    assert (refusal.status, refusal.text, refusal.headers["connection"]) == (*FULL, "close")
    monkeypatch.setattr(connections, "SPARE_S", SHORT_S)
    with connect(site) as silent:
        assert answer(silent) == FULL
    client.sendall(tokenizing("tide"))
    assert answer(client)[0] == 200
    client.close()
    wait_until(lambda: site.get("/v1/models").status == 200)


def test_more_clients_than_descriptors_harm_no_stream_and_no_failover(site, worker, smollm2):
    descriptors, worker.pause_at = 256, 1
    with frontend_in_a_process(smollm2, site.router.address, ulimit="-Sn 100") as (process, frontend):
        stream = frontend.complete(stream=True, max_tokens=5)
        soft, hard = resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (descriptors, descriptors))
        assert soft == hard
        with contextlib.ExitStack() as crowd:
            idle = [crowd.enter_context(connect(frontend)) for _ in range(descriptors + 50)]
            assert answer(idle[-1]) == FULL
            assert len(list(Path(f"/proc/{process.pid}/fd").iterdir())) < descriptors - 16
            site.add_worker()
            site.kill(worker)
            assert [chunk.choices[0].finish_reason for chunk in stream] == [None] * 5 + ["length"]
            idle[0].sendall(tokenizing("tide"))
            assert answer(idle[0])[0] == 200
        wait_until(lambda: frontend.get("/v1/models").status == 200)


def test_a_reader_that_stops_is_cut_off_and_its_worker_is_freed(empty_site, monkeypatch):
    monkeypatch.setattr(connections, "UNREAD_S", SHORT_S)
    worker = empty_site.add_worker(replace(CARD, max_model_len=10**9))
    worker.tokens_per_step = 10
    body = {"prompt": "x", "max_tokens": 10**8, "logprobs": 20, "stream": True}
    connection = empty_site.send("POST", "/v1/completions", body)
    wait_until(lambda: worker.requests)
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
    monkeypatch.setattr(site.config, "timeout_keep_alive", SHORT_S)
    assert client.recv(1) == b""  # the idle connection has been closed, so every time limit has passed
    worker.pause_at = None
    assert '"finish_reason":"length"' in read(connection).text
