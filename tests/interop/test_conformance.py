"""The official conformance suite: against the gateway as a server, and as a client of the suite's mocks."""

import asyncio
import contextlib
import json
import os
import re
import subprocess
from pathlib import Path

import mcp
import pytest
import yaml

from tests.edge.kit import AT_LAB, edge_worker, wait_for_links, worker_token
from tests.support.gateway import (
    OPEN_TO_ALL,
    PATIENCE,
    Cluster,
    Gateway,
    Process,
    free_port,
    is_listening,
    is_ready,
)
from tests.support.mcp_tools import NODE_ENV, installed, loopback_only
from tests.support.servers.balancer import Balancer

pytestmark = pytest.mark.timeout(600)

ERAS = ["2025-11-25", "2026-07-28"]
SUITE = "npm/node_modules/@modelcontextprotocol/conformance"
# Stands in for a client: it notes the mock's URL, and lasts until the test has played the scenario.
STAND_IN = """
printf '%s' "$MCP_CONFORMANCE_CONTEXT" > context
printf '%s' "$1" > url.part && mv url.part url
while [ ! -e played ]; do sleep 0.2; done
"""


def suite(*words):
    return [installed("node/bin/node"), installed(f"{SUITE}/dist/index.js"), *map(str, words)]


def required(revision, side):
    scenarios = yaml.safe_load(Path(installed(f"{SUITE}/requirements/{revision}.yaml")).read_text())[side]
    return [name for name in scenarios if not name.startswith("auth/")]


def failures(checks):
    return [
        f"{check['id']}: {check.get('errorMessage')}"
        for check in json.loads(checks.read_bytes())
        if check["status"] == "FAILURE"
    ]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """A config that mounts the suite's reference server."""
    port, folder = free_port(), tmp_path_factory.mktemp("reference")
    with Process([installed("reference/bin/mcp-everything-server"), "--port", port], folder) as server:
        server.expect(lambda: is_listening(port))
        yield {
            "backends": [{"name": "ref", "urls": [f"http://127.0.0.1:{port}/mcp"]}],
            "policies": OPEN_TO_ALL,
        }


def check_server_scenarios(url, folder):
    for revision in ERAS:
        out = folder / revision
        command = suite("server", "--url", url, "--requirements", revision, "-o", out)
        subprocess.run(command, env=os.environ | NODE_ENV, capture_output=True, timeout=280)
        found = {
            re.sub(r"^server-|-\d{4}-\d\d-\d\dT.*", "", str(file.parent.relative_to(out))): failures(file)
            for file in out.rglob("checks.json")
        }
        outcomes = {name: found.get(name, ["did not run"]) for name in required(revision, "server")}
        assert len(outcomes) >= 30
        assert {name: faults for name, faults in outcomes.items() if faults} == {}


def test_the_gateway_passes_every_required_server_scenario(reference, tmp_path):
    with Gateway(reference) as gateway:
        check_server_scenarios(f"{gateway.url}/ref", tmp_path)


def test_so_do_three_workers_behind_a_round_robin_balancer(reference, tmp_path):
    with Cluster(reference, workers=3, retrievals=0) as cluster, Balancer(cluster.workers, tmp_path) as nginx:
        check_server_scenarios(f"http://127.0.0.1:{nginx.port}/mcp/ref", tmp_path)


def test_so_does_a_backend_behind_the_relay(reference, tmp_path):
    config = reference | {"backends": [backend | AT_LAB for backend in reference["backends"]]}
    with Cluster(workers=1, retrievals=0) as centre, edge_worker(centre, worker_token(centre)) as edge:
        edge.expect(lambda: is_ready(edge.port))
        centre.apply(config)
        wait_for_links(edge)
        check_server_scenarios(f"{centre.url}/ref", tmp_path)


async def accept_defaults(context, params):
    fields = params.requested_schema.get("properties", {})
    content = {name: field.get("default", True) for name, field in fields.items()}
    return mcp.types.ElicitResult(action="accept", content=content)


async def play(url, context):
    """Use all that the backend offers. The caller is legacy, so modern duties are the gateway's own."""
    async with mcp.Client(url, mode="legacy", elicitation_callback=accept_defaults) as client:
        tools = (await client.list_tools()).tools
        calls = context.get("toolCalls") or [
            {"name": tool.name, "arguments": sample_arguments(tool.input_schema)} for tool in tools
        ]
        for call in calls:
            with contextlib.suppress(mcp.MCPError):
                await client.call_tool(call["name"], call["arguments"])
        if client.server_capabilities.resources:
            for resource in (await client.list_resources()).resources:
                await client.read_resource(resource.uri)
        if client.server_capabilities.prompts:
            for prompt in (await client.list_prompts()).prompts:
                await client.get_prompt(prompt.name)


def sample_arguments(schema):
    fields = schema.get("properties", {})
    return {
        name: 2 if fields[name].get("type") == "number" else "text" for name in schema.get("required", ())
    }


def test_the_gateway_passes_every_client_scenario_that_needs_no_oauth(tmp_path, subtests):
    (tmp_path / "stand-in.sh").write_text(STAND_IN)
    env = loopback_only(tmp_path)
    scenarios = [(revision, name) for revision in ERAS for name in required(revision, "client")]
    assert len(scenarios) >= 11
    with contextlib.ExitStack() as stack:
        runs, backends = [], []
        for number, (revision, name) in enumerate(scenarios):
            folder = tmp_path / f"mock-{number}"
            folder.mkdir()
            flags = ["--scenario", name, "--spec-version", revision, "--timeout", 500_000, "-o", folder]
            command = suite("client", "--command", "sh ../stand-in.sh", *flags)
            runs.append((folder, stack.enter_context(Process(command, folder, env))))
        for (revision, _), (folder, run) in zip(scenarios, runs, strict=True):
            run.expect((folder / "url").exists)
            url = (folder / "url").read_text().replace("localhost", "127.0.0.1")
            backends.append(
                {"name": folder.name, "urls": [url], "revision": revision.replace(ERAS[0], "auto")}
            )
        with Gateway({"backends": backends, "policies": OPEN_TO_ALL}) as gateway:
            for folder, _ in runs:
                context = json.loads((folder / "context").read_text() or "{}")
                asyncio.run(play(f"{gateway.url}/{folder.name}", context))
        for (revision, name), (folder, run) in zip(scenarios, runs, strict=True):
            (folder / "played").touch()
            run.child.wait(PATIENCE)
            with subtests.test(revision=revision, scenario=name):
                [checks] = folder.rglob("checks.json")
                assert failures(checks) == []
                assert b'"SUCCESS"' in checks.read_bytes()
