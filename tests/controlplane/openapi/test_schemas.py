import json

import jsonschema_rs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from controlplane.openapi.schemas.budget import render
from controlplane.openapi.schemas.graph import Schemas
from controlplane.openapi.source.document import Document
from tests.support.openapi import INTEGER, STRING, body, catalog, document, input_schema, parameter, ref, tool

NAMES = st.sampled_from("abc")
scalars = st.none() | st.booleans() | st.integers(-2, 2) | st.sampled_from(["", "a", "ab", 0.5])
values = st.recursive(scalars, lambda v: st.lists(v, max_size=2) | st.dictionaries(NAMES, v), max_leaves=5)
TYPES = st.sampled_from(["string", "integer", "number", "object", "array", "null", "boolean"])
leaves = (
    st.booleans()
    | st.fixed_dictionaries(
        {},
        optional={
            "type": TYPES | st.lists(TYPES, min_size=1, max_size=3, unique=True),
            "minimum": st.integers(-1, 1),
            "maxLength": st.integers(0, 2),
            "pattern": st.sampled_from(["^a", "b$", "^(?!ab)"]),
            "required": st.lists(NAMES, max_size=2, unique=True),
            "description": st.just("Words. " * 9),
        },
    )
    | st.fixed_dictionaries({"enum": st.lists(scalars, min_size=1, max_size=3)})
)


def composed(inner):
    member = inner | NAMES.map(ref)
    several = st.lists(inner, min_size=1, max_size=3)
    parts = {
        "properties": st.dictionaries(NAMES, member),
        "prefixItems": st.lists(member, min_size=1, max_size=2),
        **dict.fromkeys(("items", "additionalProperties", "contains", "unevaluatedProperties"), member),
        **dict.fromkeys(("allOf", "anyOf", "oneOf"), several),
        **dict.fromkeys(("not", "if", "then", "else"), inner),
    }
    chosen = st.lists(st.sampled_from(sorted(parts)), min_size=1, max_size=3, unique=True)
    return chosen.flatmap(lambda keys: st.fixed_dictionaries({key: parts[key] for key in keys}))


schemas = st.recursive(leaves, composed, max_leaves=6)


@settings(max_examples=250)
@given(
    st.fixed_dictionaries(dict.fromkeys("abc", schemas)),
    st.lists(values, min_size=6, max_size=6),
    st.integers(60, 1500),
)
def test_within_any_budget_a_schema_accepts_whatever_the_document_does(named, samples, budget):
    root = {"properties": {"value": ref("a")}, "components": {"schemas": named}}
    source = Document("d", {"d": json.dumps({"openapi": "3.1.0", **root}).encode()})
    rendered = render({"holder": Schemas(source).use(source.root)}, budget)
    assert len(json.dumps([rendered.schemas, rendered.definitions], separators=(",", ":"))) <= budget + 8
    original = jsonschema_rs.Draft202012Validator(root)
    written = jsonschema_rs.Draft202012Validator(rendered.schemas["holder"] | {"$defs": rendered.definitions})
    for sample in samples:
        assert written.is_valid({"value": sample}) or not original.is_valid({"value": sample})


PETS = {
    "Pet": {
        "oneOf": [ref("Cat"), ref("Dog")],
        "discriminator": {"propertyName": "kind"},
        "required": ["kind"],
    },
    "Cat": {"allOf": [ref("Pet"), {"properties": {"lives": INTEGER}}]},
    "Dog": {"allOf": [ref("Pet"), {"properties": {"lives": {"const": 1}}}]},
    "Name": {"type": "string", "minLength": 2},
    "Id": {"properties": {"id": {"readOnly": True}}},
    "Loop": {"anyOf": [ref("Pool"), STRING]},
    "Pool": {"anyOf": [ref("Loop"), INTEGER]},
}
CLOSED = {"additionalProperties": False}


@pytest.mark.parametrize(
    ("version", "schema", "accepted", "refused"),
    [
        ("3.0.3", {"type": "string", "enum": ["a"], "nullable": True}, [None, "a"], ["b"]),
        ("3.0.3", {"allOf": [ref("Name")], "nullable": True}, [None, "ab"], ["a"]),
        ("3.0.3", {"oneOf": [STRING, INTEGER], "nullable": True}, [None, 1], [[]]),
        ("2.0", {"type": "integer", "x-nullable": True}, [None], ["a"]),
        ("3.0.3", ref("Name") | {"maxLength": 2}, ["abc"], ["a"]),
        ("3.1.0", ref("Name") | {"maxLength": 2}, ["ab"], ["a", "abc"]),
        ("3.0.3", {"type": "number", "maximum": 5, "exclusiveMaximum": True}, [4.5], [5]),
        ("3.0.3", {"type": "number", "minimum": 5, "exclusiveMinimum": False}, [5], [4]),
        ("3.0.3", {"allOf": [ref("Id"), {"required": ["id", "a"]}]}, [{"a": 1}], [{}]),
        (
            "3.0.3",
            {"allOf": [{"properties": {"a": {}}} | CLOSED, {"properties": {"b": {}}}]},
            [{"b": 1}],
            [{"c": 1}],
        ),
        ("3.0.3", {"allOf": [{"pattern": "^a"}, {"pattern": "b$"}]}, ["ab"], ["a", "b"]),
        ("3.0.3", ref("Pet"), [{"kind": "Dog", "lives": 1}], [{"lives": 1}, {"kind": "Cat", "lives": "x"}]),
        ("3.0.3", {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"a": 1}], [{}, {"a": 1, "b": 1}]),
        ("3.0.3", {"type": "object", "oneOf": [STRING, {"type": "object"}]}, ["a", {}], [1]),
        ("3.1.0", ref("Loop"), ["a", 1], []),
        ("3.1.0", {"if": {"required": ["a"]}, "then": {"required": ["b"]}}, [{}], [{"a": 1}]),
        ("3.1.0", {"not": {"const": 1}}, [2], [1]),
        ("3.1.0", {"$defs": {"N": INTEGER}, "items": {"$ref": "#/$defs/N"}}, [[1]], [["a"]]),
        ("3.1.0", {"$defs": {"N": INTEGER | {"$anchor": "n"}}, "items": {"$ref": "#n"}}, [[1]], [["a"]]),
        # What real documents get wrong.
        ("3.0.3", {"type": "Int", "minimum": "2", "maxLength": -1, "multipleOf": 0}, [2], [1, "a"]),
        ("3.0.3", {"type": "string", "enum": [1, True], "default": {}}, ["1", "true"], [1]),
        ("3.0.3", {"type": "array", "enum": ["a"], "items": STRING}, [["a"]], [["b"]]),
        ("3.0.3", {"type": "string", "pattern": "([a-z"}, ["A"], [1]),
        ("3.0.3", {"type": "string", "pattern": "/^a$/i", "enum": []}, ["A"], [1]),
        ("3.0.3", {"properties": {"a": STRING | {"required": True}}, "required": True}, [{"a": ""}], [{}]),
        ("3.0.3", {"properties": {"$ref": STRING, "a": ref("Missing")}}, [{"a": 1}], [{"$ref": 1}]),
        ("3.0.3", {"type": "array", "items": [STRING], "id": "x", "$schema": "y"}, [["a"]], ["a"]),
    ],
)
def test_a_schema_keeps_the_meaning_that_its_author_gave_it(version, schema, accepted, refused):
    written = input_schema(tool(body({"properties": {"v": schema}}), version=version, schemas=PETS))
    is_valid = jsonschema_rs.Draft202012Validator(written).is_valid
    assert [value for value in accepted + refused if is_valid({"body": {"v": value}})] == accepted


def test_a_large_schema_keeps_its_top_within_the_budget_and_more_in_the_detail():
    fields = {f"field{n}": STRING | {"description": "Long words. " * 30} for n in range(40)}
    named = {
        f"S{n}": {"type": "object", "properties": fields | {"next": ref(f"S{n + 1}")}} for n in range(50)
    }
    compiled = tool(body(ref("S0")), schemas=named)
    assert 14_000 < len(compiled.named("n" * 64)) <= 16_384 < len(compiled.detail) <= 65_536
    assert input_schema(compiled)["properties"]["body"]["properties"]["field39"]["description"]


def test_a_schema_that_doubles_at_each_level_stays_small():
    named = {f"S{n}": {"properties": {"a": ref(f"S{n + 1}"), "b": ref(f"S{n + 1}")}} for n in range(500)}
    assert len(tool(body(ref("S0")), schemas=named).definition) < 4_000


def test_more_parameters_than_fit_leave_the_required_ones_listed():
    many = [parameter(f"filter_number_{n}", schema=STRING) for n in range(2_000)]
    compiled = tool({"parameters": [*many, parameter("last", required=True)]})
    assert len(compiled.definition) <= 16_384
    assert "last" in input_schema(compiled)["properties"]


def test_an_output_schema_is_listed_on_request_and_tolerates_a_careless_backend():
    schema = {"type": "array", "items": {"type": "object", "required": ["id"], "properties": {"id": INTEGER}}}
    spec = document(
        {"/x": {"get": {"responses": {"200": {"content": {"application/json": {"schema": schema}}}}}}}
    )
    assert b"outputSchema" not in catalog(spec).tools[0].definition
    output = json.loads(catalog(spec, output_schemas=True).tools[0].definition)["outputSchema"]
    is_valid = jsonschema_rs.Draft202012Validator(output).is_valid
    assert is_valid({"result": [{"id": None}, {"other": 1}]})
    assert not is_valid({"result": [{"id": "a"}]})
