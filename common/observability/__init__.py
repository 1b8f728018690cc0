"""Prometheus metrics, request timings and OpenTelemetry traces."""
