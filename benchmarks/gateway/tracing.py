"""What traces add to a call's CPU, with the export of their spans."""

from benchmarks.gateway.load import side_by_side, table
from benchmarks.gateway.stand import Stand

SAMPLING = {"OTEL_TRACES_SAMPLER": "parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0.01"}


async def measure():
    rows = []
    with Stand() as stand:
        backends = [stand.mcp("mcp"), stand.rest("rest")]
        tracing = {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{stand.url}/v1/traces"}
        plain = stand.toolway(backends)
        for traced, env in {"Every call": tracing, "One in 100": tracing | SAMPLING}.items():
            gateways = stand.toolway(backends, env=env), plain
            for backend in ("MCP", "REST"):
                targets = [one.target(f"{backend.lower()}__echo") for one in gateways]
                rows.append([traced, backend, *await side_by_side(*targets)])
    return table(["Traced", "Backend", "With, µs", "Without, µs", "Ratio (quartiles)"], rows)
