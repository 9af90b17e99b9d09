"""OpenTelemetry traces. Only --otlp-traces-endpoint imports this package, which needs the `otel` extra."""
