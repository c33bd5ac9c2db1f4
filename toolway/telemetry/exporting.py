"""Starts whatever exports a service's telemetry. Nothing leaves the process unless it is asked for."""

import os

from toolway.errors import UserError


def start_exporting(role: str, metrics_listen: str | None) -> None:
    if metrics_listen:
        from toolway.telemetry.prometheus import serve_own

        serve_own(metrics_listen)
    if signals := {signal for signal in ("TRACES", "METRICS") if _is_asked_for(signal)}:
        from toolway.telemetry.otlp import export

        export(role, signals)


def _is_asked_for(signal: str) -> bool:
    if os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return False
    exporter = os.environ.get(f"OTEL_{signal}_EXPORTER", "").strip().lower()
    if exporter not in ("", "otlp", "none"):
        raise UserError(
            f"OTEL_{signal}_EXPORTER takes otlp or none; not {exporter!r}. "
            "For Prometheus, use --metrics-listen."
        )
    endpoints = "OTEL_EXPORTER_OTLP_ENDPOINT", f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT"
    return exporter == "otlp" or (not exporter and any(map(os.environ.get, endpoints)))
