import copy

import jsonschema_rs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from toolway.catalog.definitions import repaired_prompt, repaired_resource, repaired_tool
from toolway.catalog.schemas import repaired_schema
from toolway.errors import UserError

STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def test_a_sound_schema_stays_as_it_is():
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "object",
        "properties": {
            "id": {"type": ["string", "null"], "pattern": "^\\p{L}+$", "default": None},
            "required": {"$ref": "#/$defs/a%20b"},
            "next": {"$ref": "#"},
            "place": {"$ref": "#here", "x-extra": {"type": "int"}},
        },
        "$defs": {"a b": {"enum": [1, True, "1"]}, "c": {"$anchor": "there", "const": {"$ref": "gone"}}},
        "additionalProperties": False,
    }
    expected = copy.deepcopy(schema)
    del expected["properties"]["place"]["$ref"]
    assert repaired_schema(schema) == expected


@pytest.mark.parametrize(
    ("odd", "sound"),
    [
        ({"type": "int", "description": None}, INTEGER),
        ({"type": ["Str", "string", None]}, {"type": ["string", "null"]}),
        ({"type": "any", "nullable": True}, {}),
        ({"type": "array"}, {"type": "array", "items": {}}),
        ({"items": [STRING], "additionalItems": False}, {"prefixItems": [STRING], "items": {}}),
        ({"properties": [], "required": None}, {"properties": {}}),
        ({"properties": {"a": "string"}}, {"properties": {"a": STRING}}),
        ({"properties": {"a": {"required": True}}}, {"properties": {"a": {}}, "required": ["a"]}),
        ({"minimum": 0, "exclusiveMinimum": True, "maximum": None}, {"exclusiveMinimum": 0}),
        ({"enum": ["a", "a"], "anyOf": [], "maxLength": -1}, {"enum": ["a"]}),
        ({"pattern": "^a\\_b"}, {"pattern": "^a_b"}),
        ({"patternProperties": {"(": {}}, "additionalProperties": False}, {"patternProperties": {}}),
        ({"$ref": "https://example.com/pet.json", "title": "Pet"}, {"title": "Pet"}),
        ({"$defs": {"a": {"$ref": "#/$defs/a"}}}, {"$defs": {"a": {}}}),
        (
            {"$id": "urn:pet", "not": {"$ref": "urn:pet#/$defs/a"}, "$defs": {"a": {}}},
            {"not": {"$ref": "#/$defs/a"}, "$defs": {"a": {}}},
        ),
        (
            {"not": {"$ref": "#/components/a"}, "components": {"a": {"type": "int"}}},
            {"not": {"$ref": "#/components/a"}, "components": {"a": INTEGER}},
        ),
    ],
)
def test_an_odd_keyword_is_respelled_or_dropped(odd, sound):
    assert repaired_schema(odd) == sound


def test_alternatives_at_the_root_become_one_object_that_names_them():
    by_id = {"properties": {"id": INTEGER, "mode": {"const": "id"}}, "required": ["mode", "id"]}
    by_url = {"properties": {"url": STRING, "mode": {"const": "url"}}, "required": ["mode", "url"]}
    schema = {"oneOf": [by_id, {"$ref": "#/$defs/url"}], "$defs": {"url": by_url}}
    assert repaired_tool({"inputSchema": schema})["inputSchema"] == {
        "type": "object",
        "properties": {"id": INTEGER, "mode": {"anyOf": [{"const": "id"}, {"const": "url"}]}, "url": STRING},
        "required": ["mode"],
        "description": "Give id, or url.",
        "$defs": {"url": by_url},
    }


@pytest.mark.parametrize(
    "schema", [{"oneOf": [{"$ref": "#/gone"}, {"required": ["a"]}]}, {"x-old": {"$id": "result"}}]
)
def test_an_output_schema_that_cannot_be_made_safe_is_left_out(schema):
    assert "outputSchema" not in repaired_tool({"outputSchema": schema})


def test_prompts_and_resources_lose_only_their_wrong_fields():
    arguments = [{"name": "a", "required": "yes", "own": 1}, {"description": "nameless"}, None]
    prompt = {"name": "p", "description": None, "arguments": arguments, "icons": "x.png"}
    assert repaired_prompt(prompt) == {"name": "p", "arguments": [{"name": "a", "own": 1}]}
    resource = {"uri": "a:b", "name": None, "size": "1", "annotations": {"priority": 1, "audience": "user"}}
    assert repaired_resource(resource, "a:b") == {"uri": "a:b", "name": "a:b", "annotations": {"priority": 1}}


KEYWORDS = st.sampled_from(
    [
        *("type", "properties", "required", "items", "prefixItems", "enum", "allOf", "anyOf", "oneOf", "not"),
        *(
            "$ref",
            "$defs",
            "$id",
            "$anchor",
            "$schema",
            "pattern",
            "patternProperties",
            "minimum",
            "minItems",
        ),
        *("exclusiveMinimum", "multipleOf", "description", "additionalProperties", "dependencies", "a"),
    ]
)
WORDS = ["object", "array", "int", "a", "(", "#", "#a", "#/a", "#/$defs/a", "#/properties", "#/allOf/0"]
ANYTHING = st.recursive(
    st.sampled_from([None, True, False, 0, -1, 1.5, *WORDS]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYWORDS, inner, max_size=4),
    max_leaves=12,
)


@settings(max_examples=300)
@given(st.dictionaries(KEYWORDS, ANYTHING, max_size=5))
def test_any_schema_comes_out_valid_or_is_refused_with_a_reason(schema):
    try:
        tool = repaired_tool({"inputSchema": schema, "outputSchema": copy.deepcopy(schema)})
    except UserError:
        return
    assert tool["inputSchema"]["type"] == "object"
    assert tool["inputSchema"].keys().isdisjoint(("anyOf", "oneOf", "allOf", "$ref"))
    for each in (tool["inputSchema"], tool.get("outputSchema", {})):
        jsonschema_rs.Draft202012Validator(each)
        assert all(type(part) is dict for part in each.get("properties", {}).values())
