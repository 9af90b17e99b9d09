"""The middle of a stream is written without its task, which takes over for a slow client and for a failure."""

import contextlib
import json
import socket

import pytest

from tests.frontend.site import read
from tests.waiting import wait_until
from tokenyard.frontend.api.openai.writer import OpenAIWriter
from tokenyard.frontend.asgi.connections import Connection
from tokenyard.frontend.asgi.direct_writes import ClientSocket
from tokenyard.frontend.serving import generation

BODY = {"prompt": "x", "max_tokens": 200, "seed": 1}


@pytest.fixture
def written(monkeypatch):
    """The chunks that are written directly."""
    chunks, write_chunk = [], ClientSocket.write_chunk
    monkeypatch.setattr(ClientSocket, "write_chunk", lambda self, body: (chunks.append(body), write_chunk(self, body)))
    return chunks


def streamed_texts(reply, n=1):
    *events, done = (line.removeprefix("data: ") for line in reply.text.splitlines() if line.startswith("data: "))
    assert done == "[DONE]"
    choices = [choice for event in events for choice in json.loads(event)["choices"]]
    return ["".join(choice["text"] for choice in choices if choice["index"] == index) for index in range(n)]


def whole_texts(site, body):
    return [choice["text"] for choice in site.post("/v1/completions", body).json["choices"]]


def test_a_stream_that_is_written_directly_has_the_whole_answer(site, worker, written):
    body = BODY | {"n": 2}
    assert streamed_texts(site.post("/v1/completions", body | {"stream": True}), 2) == whole_texts(site, body)
    assert any(written)


def test_nothing_is_written_to_a_client_that_is_behind(site, worker, monkeypatch):
    connection_made = Connection.connection_made

    def with_small_buffers(connection, transport):
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        connection_made(connection, transport)

    monkeypatch.setattr(Connection, "connection_made", with_small_buffers)
    monkeypatch.setattr(generation, "MAX_BACKLOG_BYTES", 2**16)
    body = BODY | {"n": 8, "max_tokens": 500}
    with contextlib.closing(site.send("POST", "/v1/completions", body | {"stream": True})) as connection:
        wait_until(lambda: site.metric("resumptions_total") or site.metric("requests_total"))
        assert site.metric("completion_tokens_total") < 8 * 500
        streamed = streamed_texts(read(connection), 8)
    assert streamed == whole_texts(site, body)


def test_a_bug_in_one_streams_writer_ends_that_stream_alone(site, worker, monkeypatch, caplog):
    stream = OpenAIWriter.stream

    def failing_if_doomed(writer, events):
        if writer._options.request_id == "doomed":
            raise ZeroDivisionError
        return stream(writer, events)

    monkeypatch.setattr(OpenAIWriter, "stream", failing_if_doomed)
    worker.pause_at, body = 0, BODY | {"stream": True}
    doomed, other = (site.send("POST", "/v1/completions", body | {"request_id": name}) for name in ("doomed", "other"))
    wait_until(lambda: len(worker.runs) == 2)
    worker.pause_at = None
    assert streamed_texts(read(other)) == whole_texts(site, BODY)
    doomed.close()
    wait_until(lambda: "ZeroDivisionError" in caplog.text and len(caplog.records) > 1)  # uvicorn logs the cut too
    caplog.clear()


def test_a_client_that_leaves_after_a_large_body_cancels_its_work(site, worker):
    worker.pause_at = 1
    with contextlib.closing(site.send("POST", "/v1/completions", BODY | {"unknown": "x" * 100_000})):
        wait_until(lambda: worker.runs)
    wait_until(lambda: not worker.runs)
