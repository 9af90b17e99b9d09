"""The address of a collector of traces. This module imports none of OpenTelemetry, so the command line can use it."""

import importlib.metadata
import os
from typing import Self
from urllib.parse import urlsplit

from msgspec import Struct

from ..protocol.errors import SetupError

PROTOCOL_VARIABLES = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"


class Collector(Struct, frozen=True):
    """An OpenTelemetry collector's OTLP endpoint."""

    url: str
    protocol: str  # "grpc" or "http/protobuf"

    @classmethod
    def at(cls, url: str) -> Self:
        """Checks `--otlp-traces-endpoint`. The protocol is gRPC, unless the URL has a path or a variable says so."""
        if not any(importlib.metadata.distributions(name="opentelemetry-exporter-otlp")):
            raise SetupError(
                "--otlp-traces-endpoint needs the otel extra. In Tokenyard's folder: pip install '.[otel]'"
            )
        try:
            parts = urlsplit(url)
            valid = parts.scheme in ("grpc", "http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise SetupError(
                "--otlp-traces-endpoint takes a URL, such as http://localhost:4317 for gRPC, "
                "or http://localhost:4318/v1/traces for HTTP."
            )
        default = "http/protobuf" if parts.path.strip("/") else "grpc"
        protocol = next(filter(None, map(os.environ.get, PROTOCOL_VARIABLES)), default)
        if protocol not in ("grpc", "http/protobuf"):
            raise SetupError(f"{' or '.join(PROTOCOL_VARIABLES)} is {protocol!r}. Use grpc or http/protobuf.")
        return cls(url, protocol)
