"""Traces, as a collector on loopback receives them."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import NamedTuple

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as services

from tests.frontend.scripted import sampled
from tests.frontend.site import MODEL, running_site
from tests.waiting import wait_until
from tokenyard.frontend.collector import Collector
from tokenyard.protocol.errors import SetupError

TRACE_ID, CALLER_ID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


class Span(NamedTuple):
    service: str
    name: str
    id: str
    parent: str
    trace: str
    attributes: dict
    failed: bool


def spans_in(exports):
    def values(attributes):
        return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}

    return [
        Span(
            values(resource.resource.attributes)["service.name"].removeprefix("tokenyard-"),
            span.name,
            span.span_id.hex(),
            span.parent_span_id.hex(),
            span.trace_id.hex(),
            values(span.attributes),
            span.status.code == span.status.STATUS_CODE_ERROR,
        )
        for export in exports
        for resource in export.resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    ]


@contextlib.contextmanager
def grpc_collector(exports):
    class Service(services.TraceServiceServicer):
        def Export(self, request, context):
            exports.append(request)
            return messages.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    services.add_TraceServiceServicer_to_server(Service(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield Collector.at(f"http://127.0.0.1:{port}")
    server.stop(None).wait()


@contextlib.contextmanager
def http_collector(exports):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            exports.append(messages.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield Collector.at(f"http://127.0.0.1:{server.server_port}/v1/traces")
        server.shutdown()


@pytest.mark.parametrize("collecting", [grpc_collector, http_collector])
def test_a_trace_continues_the_callers_through_frontend_router_and_worker(model, collecting):
    exports = []
    with collecting(exports) as collector, running_site(model, collector=collector) as site:
        site.add_worker()
        headers = {"traceparent": f"00-{TRACE_ID}-{CALLER_ID}-01", "authorization": "Bearer hush-key"}
        reply = site.post("/v1/completions", {"model": MODEL, "prompt": "hush-prompt", "max_tokens": 5}, headers)
    spans = spans_in(exports)
    names = {span.id: span.name for span in spans} | {CALLER_ID: "caller"}
    assert sorted((span.service, names[span.parent], span.name) for span in spans) == [
        ("frontend", "POST /v1/completions", "prepare"),
        ("frontend", "caller", "POST /v1/completions"),
        ("router", "POST /v1/completions", "route"),
        ("worker", "POST /v1/completions", "attempt"),
        ("worker", "attempt", "decode"),
        ("worker", "attempt", "prefill"),
        ("worker", "attempt", "queue"),
    ]
    assert {span.trace for span in spans} == {TRACE_ID}
    attributes = {span.name: span.attributes for span in spans}
    assert attributes["POST /v1/completions"]["gen_ai.request.id"] == reply.headers["x-request-id"]
    assert attributes["attempt"]["gen_ai.usage.output_tokens"] == 5
    assert "hush" not in str(exports)


def test_a_killed_worker_has_its_span_and_so_has_the_next(model):
    exports = []
    with http_collector(exports) as collector, running_site(model, collector=collector) as site:
        first = site.add_worker(pause_at=3)
        stream = iter(site.complete(stream=True, max_tokens=8))
        text = ""
        while text != site.tokenizer.backend.decode(first_tokens(first, 3)):
            text += next(stream).choices[0].text
        site.add_worker()
        site.kill(first)
        list(stream)
    attempts = [span for span in spans_in(exports) if span.name == "attempt"]
    keys = "tokenyard.worker", "tokenyard.ended_by", "gen_ai.usage.output_tokens"
    assert [(*map(span.attributes.get, keys), span.failed) for span in attempts] == [
        ("w0", "crash", 3, True),
        ("w1", "length", 5, False),
    ]


def first_tokens(worker, count):
    wait_until(lambda: worker.requests)
    return [sampled(worker.requests[0].sampling, position) for position in range(count)]


@pytest.mark.parametrize("url", ["localhost:4317", "http://", "ftp://collector", "http://collector:port"])
def test_an_endpoint_that_is_not_a_url_is_refused(url):
    with pytest.raises(SetupError, match="takes a URL"):
        Collector.at(url)
