"""Starts whatever exports a service's telemetry. Nothing leaves the process unless it is asked for."""

import logging
import os

log = logging.getLogger(__name__)


def start_exporting(role: str, metrics_listen: str | None) -> None:
    if metrics_listen:
        from toolway.telemetry.prometheus import serve_own

        serve_own(metrics_listen)
    if signals := {signal for signal in ("TRACES", "METRICS") if _is_asked_for(signal)}:
        from toolway.telemetry.otlp import export

        export(role, signals)


def _is_asked_for(signal: str) -> bool:
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return False
    variable = f"OTEL_{signal}_EXPORTER"
    exporters = set(os.environ.get(variable, "").lower().replace(",", " ").split())
    # A cluster often sets these variables for all its programs, so their value must not stop this one.
    if others := sorted(exporters - {"otlp", "none"}):
        advice = " For Prometheus, use --metrics-listen." * ("prometheus" in others)
        log.warning(
            "%s: toolway exports only by otlp, and ignores %s.%s", variable, ", ".join(others), advice
        )
    endpoints = "OTEL_EXPORTER_OTLP_ENDPOINT", f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT"
    return "otlp" in exporters or (not exporters and any(map(os.environ.get, endpoints)))
