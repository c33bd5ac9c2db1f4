"""Every route to a tool passes the same steps."""

import json

import pytest

from tests.support.gateway import Gateway, wait_until
from tests.support.servers.scripted import Scripted
from tests.support.wire import Wire

NAMES = ("searcher", "describer", "caller", "stranger")
KEYS = {name: f"{name}-" + "k" * 32 for name in NAMES}
LIMIT = 3


@pytest.fixture(scope="module")
def gateway():
    with Scripted() as backend:
        config = {
            "backends": [{"name": "old", "urls": [backend.url]}],
            "identities": [{"name": name, "api_key": {"value": key}} for name, key in KEYS.items()],
            "policies": [{"name": "all", "subjects": ["authenticated"], "allow": ["*"]}],
            "limits": [{"name": "few", "rate": f"{LIMIT}/day"}],
        }
        with Gateway(config, flags=["--audit-log", "audit.jsonl"]) as gateway:
            yield gateway


@pytest.mark.parametrize(
    ("who", "tool", "arguments", "audited_as"),
    [
        ("searcher", "search_tools", {"query": "count"}, "search_tools"),
        ("describer", "describe_tool", {"name": "old__count"}, "describe_tool"),
        ("caller", "call_tool", {"name": "old__count"}, "old__count"),
    ],
)
def test_a_limit_counts_each_call_of_a_built_in_tool_once(gateway, who, tool, arguments, audited_as):
    client = Wire(gateway.port, key=KEYS[who])
    results = [client.call(tool, arguments) for _ in range(LIMIT + 1)]
    assert [bool(result.get("isError")) for result in results] == [False] * LIMIT + [True]
    assert "The limit few" in results[-1]["content"][0]["text"]

    def audited():
        lines = map(json.loads, (gateway.folder / "audit.jsonl").read_text().splitlines())
        own = [(line["name"], line["outcome"]) for line in lines if line["subject"] == f"identity:{who}"]
        return len(own) > LIMIT and own

    assert wait_until(audited) == [(audited_as, "ok")] * LIMIT + [(audited_as, "limited")]


def test_a_call_that_an_earlier_step_refuses_uses_up_no_limit(gateway):
    client = Wire(gateway.port, key=KEYS["stranger"])
    for _ in range(LIMIT):
        assert client.call("call_tool", {"name": "old__missing"})["isError"]
        assert client.call("call_tool", {"name": "old__count", "select": "a["})["isError"]
    assert client.text("old__count") == "1"
