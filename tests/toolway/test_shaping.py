import json

import pytest

from tests.support.openapi import canonical, config, input_schema
from toolway.arguments import Arguments
from toolway.catalog import Listing
from toolway.catalog.shaping import catalog_of
from toolway.errors import Refused

SCHEMA = {"type": "object", "properties": {"org": {}, "debug": {}, "q": {}}, "required": ["org", "q"]}


def entry(name, **rest):
    return {"name": name, "inputSchema": SCHEMA} | rest


def shaped(*entries, **settings):
    return catalog_of(config(openapi="", **settings), Listing(tools=list(entries)))


def test_a_tool_that_the_config_leaves_alone_keeps_every_field():
    given = entry("a.b", _meta={"n": 2**70}, future=[1])
    (tool,) = shaped(given).tools
    assert json.loads(tool.named(tool.name)) == given
    assert (tool.read_only, tool.destructive, Arguments(tool).passes_raw) == (False, True, True)


def test_exclude_wins_over_include():
    catalog = shaped(
        *map(entry, ["get_a", "get_b", "put"]), include={"names": ["get_*"]}, exclude={"names": ["*_b"]}
    )
    assert [tool.name for tool in catalog.tools] == ["get_a"]


@pytest.mark.parametrize(
    ("settings", "trusted"),
    [
        ({}, False),
        ({"trust_hints": True}, True),
        ({"tools": {"a": {"read_only": True}}}, True),
        ({"trust_hints": True, "tools": {"a": {"destructive": True}}}, False),
    ],
)
def test_only_an_admin_makes_a_read_only_hint_trusted(settings, trusted):
    (tool,) = shaped(entry("a", annotations={"readOnlyHint": True}), **settings).tools
    assert tool.trusted_read_only is trusted


def test_fixed_and_hidden_arguments_are_neither_listed_nor_settable():
    override = {"name": "find", "description": "Finds.", "fixed": {"org": 7}, "hidden": ["debug"]}
    (tool,) = shaped(entry("a"), tools={"a": override}).tools
    assert (tool.name, tool.source, json.loads(tool.definition)["description"]) == ("find", "a", "Finds.")
    assert input_schema(tool) == {"type": "object", "properties": {"q": {}}, "required": ["q"]}
    assert json.dumps(canonical(tool, {"q": None})) == '{"q": null, "org": 7}'
    for name in ("org", "debug", "Org"):
        with pytest.raises(Refused, match=name):
            canonical(tool, {name: 1})


def header(kind, name="Region"):
    return {"type": kind, "x-mcp-header": name}


@pytest.mark.parametrize(
    ("bad", "settings", "reason"),
    [
        (entry("ok"), {}, "another tool is named"),
        (entry("b"), {"tools": {"b": {"name": "ok"}}}, "another tool is named"),
        (entry("b"), {"tools": {"b": {"fixed": {"orgs": 1}}}}, "Did you mean 'org'"),
        (entry("b"), {"tools": {"b": {"hidden": ["org"]}}}, "is required"),
        (entry("b", inputSchema={"properties": {"r": header("array")}}), {}, "x-mcp-header"),
        (entry("b", inputSchema={"properties": {"r": {"items": header("string")}}}), {}, "x-mcp-header"),
        (entry("b", inputSchema={"properties": {"r": header("string", "a b")}}), {}, "x-mcp-header"),
        (entry("b", inputSchema={"properties": dict.fromkeys("rs", header("string"))}), {}, "used twice"),
        ({"description": "?"}, {}, "without a name"),
    ],
)
def test_a_tool_that_cannot_be_offered_is_skipped_with_the_reason(bad, settings, reason):
    catalog = shaped(entry("ok", inputSchema={"properties": {"r": header("string")}}), bad, **settings)
    assert [tool.source for tool in catalog.tools] == ["ok"]
    assert reason in catalog.skipped[0]


def test_an_argument_whose_name_model_apis_refuse_is_listed_under_an_alias():
    schema = {"properties": {"$filter": {"type": "string"}, "top": {}}, "required": ["$filter"]}
    (tool,) = shaped(entry("a", inputSchema=schema)).tools
    assert input_schema(tool)["properties"]["filter"] == {"type": "string", "description": "$filter"}
    assert input_schema(tool)["required"] == ["filter"]
    for name in ("filter", "$filter"):
        assert canonical(tool, {name: "x", "other": 1}) == {"$filter": "x", "other": 1}
    with pytest.raises(Refused, match="both of its names"):
        canonical(tool, {"filter": "x", "$filter": "y"})


def test_a_hint_that_is_no_boolean_vouches_for_nothing():
    (tool,) = shaped(entry("a", annotations={"readOnlyHint": "false", "title": None}), trust_hints=True).tools
    assert not tool.read_only
    assert json.loads(tool.definition)["annotations"] == {}
