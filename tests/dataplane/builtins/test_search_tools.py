"""`search_tools` and its hints through a real gateway, for a caller from whom some tools are hidden."""

import json

import pytest

from dataplane.builtins import BUILT_IN_TOOLS
from dataplane.builtins.search.overview import overview
from dataplane.builtins.search.tool import SearchTools
from tests.support.gateway import Gateway, wait_until
from tests.support.snapshots import tool
from tests.support.wire import Wire

KEY = "k" * 32
APIS = {
    "farm": [
        ("get", "/v1/barns", "listBarns"),
        ("post", "/v1/barns", "createBarn"),
        ("delete", "/v1/barns/{barn}", "deleteBarn"),
        ("get", "/v1/weather", "getWeather"),
        ("post", "/v1/poisons", "spreadPoison"),
    ],
    "post": [("post", "/letters", "sendLetter")],
    "vault": [("get", "/secrets", "listSecrets")],
}


def document(operations):
    paths = {}
    for method, path, name in operations:
        parameters = [{"name": "barn", "in": "path", "required": True, "schema": {"type": "string"}}]
        operation = {"operationId": name, "parameters": parameters * ("{" in path), "responses": {}}
        paths.setdefault(path, {})[method] = operation
    return {"openapi": "3.0.3", "info": {"title": "An API", "version": "1"}, "paths": paths}


@pytest.fixture(scope="module")
def client():
    hidden = ["vault__*", "farm__spreadPoison"]
    config = {
        "backends": [
            {"name": name, "openapi": f"{name}.json", "urls": ["http://a.invalid"]} for name in APIS
        ],
        "identities": [{"name": "hand", "api_key": {"env": "KEY"}}],
        "policies": [{"name": "work", "subjects": ["identity:hand"], "allow": ["*"], "deny": hidden}],
    }
    gateway = Gateway(config, env={"KEY": KEY})
    for name, operations in APIS.items():
        (gateway.folder / f"{name}.json").write_text(json.dumps(document(operations)))
    with gateway:
        client = Wire(gateway.port, path="/mcp?tools=search", key=KEY)
        wait_until(lambda: "degraded" not in search(client, query="barn"))
        yield client


def search(client, **arguments):
    return client.call("search_tools", arguments)["structuredContent"]


def refusal(client, name, /, **arguments):
    result = client.call(name, arguments)
    assert result["isError"]
    return result["content"][0]["text"]


def test_the_description_names_only_the_callers_backends(client):
    description = client.request("tools/list")["tools"][0]["description"]
    assert ": farm, post." in description and "vault" not in description


def test_the_definitions_stay_small_with_thousands_of_backends():
    tools = [tool(f"backend-{n}__t") for n in range(5000)] + [tool("zoo__a"), tool("zoo__b")]
    description = SearchTools.describe(tools)
    assert len(description) <= 1024 and "zoo and 49" in description
    # A token of JSON is 3.5 bytes or more, and all the definitions together get a thousand.
    assert sum(len(one.definition(tools)) for one in BUILT_IN_TOOLS) < 3500


def test_each_phrase_gets_its_best_hit_with_a_whole_schema(client):
    hits = search(client, queries=["farm delete barn", "post send letter"])["tools"]
    assert {"farm__deleteBarn", "post__sendLetter"} <= {hit["name"] for hit in hits if "inputSchema" in hit}


def test_a_creating_step_comes_only_from_scratch(client):
    def step(**options):
        [only] = search(client, queries=["farm delete barn"], **options)["tools"][0]["requires"]
        return only["name"], only["alternative"]

    assert step() == ("farm__listBarns", "farm__createBarn")
    assert step(from_scratch=True) == ("farm__createBarn", "farm__listBarns")


def test_a_search_that_nothing_fits_says_so(client):
    assert "doubt" in search(client, query="book a flight to Paris")
    assert "doubt" not in search(client, query="farm delete barn")


def test_a_backend_alone_gives_an_overview_of_what_the_caller_may_use(client):
    found = search(client, backend="farm")
    assert (found["count"], found["groups"]) == (4, {"barns": 3, "weather": 1})
    assert len(found["tools"]) == 4 and "oison" not in json.dumps(found)


def test_an_mcp_servers_tools_are_grouped_by_their_names():
    tools = [tool(f"a__{name}") for name in ("get_issue", "list_issues", "createPage")]
    assert json.loads(overview("a", "", tools, frozenset()))["groups"] == {"issues": 2, "page": 1}


@pytest.mark.parametrize("name", ["deleteBarn", "farm__deleteBran", "fram__deleteBarn", "farm.delete_barn"])
def test_a_wrong_tool_name_gets_the_right_one(client, name):
    assert "Did you mean 'farm__deleteBarn'?" in refusal(client, "call_tool", name=name)


def test_a_wrong_backend_gets_the_right_one(client):
    assert "Did you mean 'farm'?" in refusal(client, "search_tools", query="barn", backend="fram")


def test_no_hint_names_what_is_hidden(client):
    for name in ("farm__spreadPoison", "farm__spreadPoisons", "spreadPoison"):
        assert (
            refusal(client, "describe_tool", name=name)
            == f"Unknown tool: {name}. Use search_tools to find one."
        )
    for name in ("vault", "vaults"):
        assert (
            refusal(client, "search_tools", backend=name)
            == f"Unknown backend: {name}. Choose from: farm, post."
        )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [({}, "Give `queries`"), ({"queries": [" "]}, "Give `queries`"), ({"queries": ["a"] * 9}, "at most 8")],
)
def test_a_search_without_a_phrase_or_with_too_many_is_refused(client, arguments, cause):
    assert cause in refusal(client, "search_tools", **arguments)


def test_a_huge_list_is_refused_before_it_is_decoded(client):
    assert "2,097,152 bytes at most" in refusal(client, "search_tools", queries=["ab"] * 600_000)


def test_a_huge_unknown_name_is_not_echoed(client):
    assert len(refusal(client, "call_tool", name="n" * 3_000_000)) < 500


def test_huge_arguments_in_a_string_are_read_like_small_ones(client):
    for size in (10, 3_000_000):
        said = refusal(client, "call_tool", name="farm__deleteBarn", arguments=json.dumps(["x" * size]))
        assert said == '"arguments" must be an object.'
        said = refusal(client, "call_tool", name="farm__deleteBarn", arguments=json.dumps({"b": "x" * size}))
        assert "barn" in said
