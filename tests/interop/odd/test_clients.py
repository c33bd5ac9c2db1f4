"""What real clients make of the odd servers' tools, and what their models are given."""

import json
import re
import subprocess
from pathlib import Path

import jsonschema_rs
import pytest

from tests.support.mcp_tools import installed
from tests.support.servers.odd import ODD_TOOLS

HERE = Path(__file__).parent
ENVIRONMENTS = {"pydantic_ai": "agents", "openai_agents": "agents", "langchain": "langchain"}


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout)


def agent(framework, url, calls):
    python = installed(f"{ENVIRONMENTS[framework]}/bin/python")
    return run(python, "-I", HERE / "scripted_agent.py", framework, url, json.dumps(calls))


def test_the_typescript_sdk_lists_and_calls_every_odd_tool(odd):
    sdk = installed("npm/node_modules/@modelcontextprotocol/sdk/dist/esm")
    script = [installed("node/bin/node"), HERE / "typescript_client.mjs", sdk]
    seen = run(*script, f"{odd.gateway.url}?tools=all", "^catalog__|^rest__things")
    assert seen["results"].keys() == {"rest__things", *(f"catalog__{name}" for name in ODD_TOOLS)}
    assert not any(result.get("isError") for result in seen["results"].values())
    assert {"name": "catalog__greet", "arguments": [{"name": "who"}]} in seen["prompts"]
    # The SDK has checked this result, note and all, against the listed schema.
    assert "outputSchema" in next(tool for tool in seen["tools"] if tool["name"] == "rest__things")
    assert "page=2" in json.dumps(seen["results"]["rest__things"]["structuredContent"])


@pytest.mark.parametrize("framework", ENVIRONMENTS)
def test_a_model_gets_sound_schemas_and_every_note(odd, framework):
    calls = [
        ["rest__things", {}],
        ["rest__export", {}],
        ["call_tool", {"name": "rest__things", "arguments": {}, "select": "items[].title"}],
        ["catalog__odata", {"filter": "a"}],
    ]
    seen = agent(framework, f"{odd.gateway.url}?tools=search", calls)
    paged, accepted, missed, _ = seen["results"]
    assert "page=2" in paged
    assert "202" in accepted
    assert "/jobs/7" in accepted
    assert "matched nothing" in missed
    assert seen["tools"]["call_tool"]["properties"]["arguments"]["additionalProperties"] is True
    assert seen["tools"].keys() >= {f"catalog__{name}" for name in ODD_TOOLS}
    for name, schema in seen["tools"].items():
        jsonschema_rs.Draft202012Validator(schema)
        assert schema.keys().isdisjoint(("anyOf", "oneOf", "allOf")), name
        assert all(re.fullmatch(r"[\w.-]{1,64}", each, re.ASCII) for each in schema.get("properties", ())), (
            name
        )
