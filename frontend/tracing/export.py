"""Sends spans to an OTLP collector, in batches, on OpenTelemetry's own thread."""

import os
from typing import NamedTuple

from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Tracer

from ..collector import Collector


class Tracers(NamedTuple):
    """One tracer for each component, so that a viewer shows each as a service."""

    frontend: Tracer
    router: Tracer
    worker: Tracer


class Export:
    """The queue of spans for one collector. It drops spans when it is full, so a slow collector delays no request."""

    def __init__(self, collector: Collector) -> None:
        exporter = GrpcExporter if collector.protocol == "grpc" else HttpExporter
        self._processor = BatchSpanProcessor(exporter(collector.url))
        self.tracers = Tracers(*map(self._tracer, Tracers._fields))

    def close(self) -> None:
        """Sends the spans that are still queued."""
        self._processor.shutdown()  # type: ignore[no-untyped-call]

    def _tracer(self, component: str) -> Tracer:
        service = f"{os.environ.get('OTEL_SERVICE_NAME') or 'tokenyard'}-{component}"
        provider = TracerProvider(resource=Resource.create({SERVICE_NAME: service}), shutdown_on_exit=False)
        provider.add_span_processor(self._processor)
        return provider.get_tracer("tokenyard")
