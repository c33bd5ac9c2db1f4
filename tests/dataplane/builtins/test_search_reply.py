import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dataplane.builtins.search_reply import search_reply
from tests.support.snapshots import tool
from toolway.v1.retrieval_pb2 import Hit, Step

TEXT = {"type": "string"}
KEYS = st.sampled_from(["type", "properties", "required", "enum", "items", "anyOf", "$ref", "$defs", "body"])
JSON = st.recursive(
    st.none() | st.integers() | KEYS,
    lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner),
    max_leaves=15,
)


def reply(*definitions, degraded="", hits=None):
    tools = {
        f"a__t{n}": tool(f"a__t{n}", definition=json.dumps(one).encode()) for n, one in enumerate(definitions)
    }
    result = json.loads(search_reply(hits or [Hit(name=name) for name in tools], tools, degraded))
    assert json.loads(result["content"][0]["text"]) == result["structuredContent"]
    return result["structuredContent"]


def taking(properties, required=(), **more):
    return {"inputSchema": {"type": "object", "properties": properties, "required": list(required)} | more}


@pytest.mark.parametrize(
    ("definition", "brief"),
    [
        (taking({"tag": TEXT, "id": {"type": "integer"}}, ["id"]), "id: integer, tag?: string"),
        (taking({"order": {"enum": ["asc", "desc", 1]}}), "order?: asc|desc|1"),
        (taking({"ids": {"type": "array", "items": TEXT}}), "ids?: string[]"),
        (taking({"at": {"anyOf": [TEXT, {"type": "null"}]}}), "at?: string"),
        (taking({"body": taking({"name": TEXT}, ["name"])["inputSchema"]}), "body?: {name: string}"),
        (
            taking(
                {"pet": {"$ref": "#/$defs/Pet"}}, ["pet"], **{"$defs": {"Pet": {"properties": {"age": TEXT}}}}
            ),
            "pet: {age?: string}",
        ),
        (taking({"loop": {"$ref": "#/$defs/L"}}, **{"$defs": {"L": {"$ref": "#/$defs/L"}}}), "loop?: any"),
    ],
)
def test_gives_arguments_in_brief(definition, brief):
    assert reply(definition)["tools"][0]["arguments"] == brief


def test_the_best_few_have_their_whole_schema():
    definition = taking({"id": TEXT | {"description": "Which one."}})
    schemas = [entry.get("inputSchema") for entry in reply(*[definition] * 5)["tools"]]
    assert schemas == [definition["inputSchema"]] * 3 + [None] * 2


def test_fifteen_huge_tools_make_a_small_reply_that_keeps_required_arguments():
    wide = {f"argument_{n}": TEXT | {"description": "x" * 200} for n in range(300)}
    found = reply(*[taking(wide, ["argument_299"]) | {"description": "Does it. " * 500}] * 15)
    assert len(json.dumps(found)) < 12_000
    last = found["tools"][-1]
    assert last["arguments"].startswith("argument_299: string, ") and last["arguments"].endswith(" more")
    assert last["description"].endswith("Does it.")


def test_names_only_tools_that_it_was_given():
    steps = [Step(name="a__t1", supplies="id", alternative="a__hidden"), Step(name="a__hidden")]
    found = reply({}, {}, hits=[Hit(name="a__hidden"), Hit(name="a__t0", requires=steps)])
    assert [(one["name"], one["requires"]) for one in found["tools"]] == [
        ("a__t0", [{"name": "a__t1", "supplies": "id"}])
    ]


def test_says_that_it_is_degraded_only_when_it_is():
    assert reply() == {"tools": []}
    assert reply(degraded="why") == {"tools": [], "degraded": "why"}


@given(JSON, JSON)
def test_a_schema_of_any_shape_comes_through_whole(schema, description):
    assert reply({"inputSchema": schema, "description": description})["tools"][0]["inputSchema"] == schema
