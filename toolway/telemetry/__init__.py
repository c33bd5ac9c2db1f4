"""Metrics, traces and logs. The OpenTelemetry SDK is imported only by a process that exports with it."""
