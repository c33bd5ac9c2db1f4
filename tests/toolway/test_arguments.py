import json

import pytest

from dataplane.backends.rest.request import Requests
from tests.support.openapi import INTEGER, STRING, body, canonical, input_schema, parameter, ref, tool
from toolway.arguments import Arguments
from toolway.catalog.plan import decode_plan
from toolway.errors import Refused, UserError

PET = {"properties": {"age": INTEGER, "kilos": {"type": "number"}, "name": STRING, "org": STRING}}
OPERATION = body(PET) | {
    "parameters": [
        parameter("page[size]", schema=INTEGER),
        parameter("ids", schema={"type": "array", "items": INTEGER}),
        parameter("key", schema={"anyOf": [STRING, INTEGER]}),
        parameter("sort", schema={"type": "string", "enum": ["up", "down"]}),
    ]
}
TOOL = tool(OPERATION)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"page_size": 5}, {"page[size]": 5}),
        ({"page[size]": "5"}, {"page[size]": 5}),
        ({"ids": None, "key": "12"}, {"key": "12"}),
        ({"ids": '[1, "2"]', "key": "12"}, {"ids": [1, 2], "key": "12"}),
        ({"body": '{"name": "7"}'}, {"body": {"name": "7"}}),
        ({"body": {"age": 12.0, "kilos": 2.0}}, {"body": {"age": 12, "kilos": 2.0}}),
        ({"body": {"age": 1e17}}, {"body": {"age": 10**17}}),
        ({"body": {"age": 2**70}}, {"body": {"age": 2**70}}),
    ],
)
def test_what_models_write_becomes_one_canonical_form(given, expected):
    found = canonical(TOOL, {"body": {}} | given)
    assert json.dumps(found) == json.dumps({"body": {}} | expected)


@pytest.mark.parametrize(
    ("raw", "advice"),
    [
        (b'{"body": {}, "page_size": 1, "page[size]": 2}', "both of its names"),
        (b'{"body": {"age": 1, "age": 2}}', "'age' appears twice"),
        (rb'{"body": {"age": 1, "age": 2, "name": "\u003a"}}', "'age' appears twice"),
        (rb'{"body": "{\"age\": 1, \"age\": 2}"}', "'age' appears twice"),
        (b'{"body": {}, "srot": "up"}', "Did you mean 'sort'"),
        (b'{"name": "Rex"}', "inside 'body'"),
        (b'{"body": {}, "sort": "left"}', 'sort: must be one of "up", "down"'),
        (b'{"body": {}, "ids": [1, "x"]}', r"ids\[1\]: .* not of type \"integer\""),
        (b'{"body": {"name": null}}', "body.name: null is not"),
        (None, '"body" is a required'),
        (b"[1]", "must be a JSON object"),
        (b'{"body": {"age": 1e999}}', "not valid JSON"),
        (b'{"body": {"x": %b}}' % (b"[" * 150 + b"]" * 150), "nested more than"),
        (b'{"body": {"x": %b}}' % (b"[" * 50_000 + b"]" * 50_000), "nested more than"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_refusal_says_what_to_change(raw, advice):
    with pytest.raises(Refused, match=advice):
        Arguments(TOOL).canonical(raw)


def test_of_failing_alternatives_the_nearest_is_explained():
    kinds = [{"properties": {"kind": {"const": kind}, "size": INTEGER}} for kind in ("cat", "dog")]
    with pytest.raises(Refused) as refusal:
        canonical(tool(body({"oneOf": [STRING, *kinds]})), {"body": {"kind": "dog", "size": "big"}})
    assert str(refusal.value).splitlines()[1:] == ['- body.size: "big" is not of type "integer"']


def test_a_group_of_alternatives_with_the_wrong_constant_is_not_the_nearest():
    def reply(author, *names):
        return {"required": names, "properties": {"by": {"const": author}} | dict.fromkeys(names, STRING)}

    users = {"description": "A user's", "oneOf": [reply("user", "email"), reply("user", "phone")]}
    schema = body({"oneOf": [ref("Users"), reply("admin", "id", "text")]})
    with pytest.raises(Refused) as refusal:
        canonical(tool(schema, schemas={"Users": users}), {"body": {"by": "admin", "id": 7, "text": "a"}})
    assert str(refusal.value).splitlines()[1:] == ['- body.id: 7 is not of type "string"']


def test_the_config_can_fix_parameters_and_fields_of_the_body():
    fixed = tool(OPERATION, tools={"op": {"fixed": {"page_size": 9, "body.org": "a"}, "hidden": ["sort"]}})
    listed = input_schema(fixed)["properties"]
    assert (list(listed), list(listed["body"]["properties"])) == (
        ["ids", "key", "body"],
        ["age", "kilos", "name"],
    )
    assert canonical(fixed, {"body": {"age": 1}}) == {"body": {"age": 1, "org": "a"}, "page[size]": 9}
    for attempt in ({"page_size": 1}, {"page[size]": 1}, {"sort": "up"}, {"body": {"ORG": "b"}}):
        with pytest.raises(Refused, match="has no argument"):
            canonical(fixed, {"body": {}} | attempt)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"op": {"fixed": {"srot": 1}}}, "Did you mean 'sort'"),
        ({"op": {"hidden": ["body"]}}, "is required"),
        ({"opp": {"name": "x"}}, "Did you mean 'op'"),
        ({"op": {"name": "a b"}}, "letters"),
    ],
)
def test_a_mistaken_override_fails_the_apply(overrides, message):
    with pytest.raises(UserError, match=message):
        tool(OPERATION, tools=overrides)


def filters():
    groups = [
        {"required": ["op", "args"], "properties": {"args": {"items": ref("Filter")}, "op": {"enum": [op]}}}
        for op in ("and", "or")
    ]
    leaf = {"required": ["equals"], "properties": {"equals": STRING}}
    return tool(body(ref("Filter")), schemas={"Filter": {"oneOf": [*groups, leaf]}})


def test_a_fault_deep_among_alternatives_is_found_without_trying_every_path():
    nested = {"equals": 5}
    for _ in range(45):
        nested = {"args": [nested], "op": "or"}
    with pytest.raises(Refused) as refusal:
        canonical(filters(), {"body": nested})
    assert str(refusal.value).count("\n") == 1


def test_a_refusal_names_the_first_few_of_very_many_faults():
    with pytest.raises(Refused, match=r"ids\[7\]: .* is not of type .integer.$"):
        canonical(TOOL, {"body": {}, "ids": ["x"] * 50_000})


@pytest.mark.parametrize(
    "number", ["1234567890.123456789012", "19.999999999999999999", "19.90", "0.00001", "1.5"]
)
def test_a_number_keeps_every_digit_in_each_place(number):
    places = [parameter(name, place, {"type": "number"}) for name, place in (("q", "query"), ("h", "header"))]
    compiled = tool(body(PET) | {"parameters": places})
    raw = f'{{"q": {number}, "h": "{number}", "body": {{"kilos": {number}, "age": 12.00}}}}'
    target, headers, sent = Requests(decode_plan(compiled.plan)).build(
        Arguments(compiled).canonical(raw.encode())
    )
    assert (target, headers["h"]) == (f"/x?q={number}", number)
    assert sent.decode() == f'{{"kilos":{number},"age":12}}'
