"""Corners of Swagger 2.0 and OpenAPI 3.0 to 3.2, each with the outcome that the specification gives."""

import json

import pytest
from jsonschema_rs import Draft202012Validator

from controlplane.openapi import compile_document
from dataplane.errors import Refused
from tests.support.openapi import (
    BINARY,
    INTEGER,
    STRING,
    body,
    canonical,
    catalog,
    config,
    document,
    input_schema,
    parameter,
    parts_of,
    ref,
    request,
    tool,
)

FORM, MULTIPART, JSON = "application/x-www-form-urlencoded", "multipart/form-data", "application/json"
OBJECT = {"type": "object"}


def array(items, **rest):
    return {"type": "array", "items": items} | rest


def fields(**properties):
    return OBJECT | {"properties": properties}


def swagger(place, schema):
    return {"name": "c", "in": place} | schema


def as_content(place, media_type, schema):
    return {"name": "c", "in": place, "content": {media_type: {"schema": schema}}}


GRID = array(array(INTEGER, collectionFormat="ssv"), collectionFormat="pipes")
PARAMETERS = {
    "empty matrix value": ("3.0.4", parameter("c", "path", style="matrix"), "", "/x/;c"),
    "delimiters in a matrix": (
        "3.0.4",
        parameter("c", "path", style="matrix"),
        ["a;", ","],
        "/x/;c=a%3B,%2C",
    ),
    "comma in an item": ("3.0.4", parameter("c", explode=False), ["a,b", "c"], "/x?c=a%2Cb,c"),
    "empty array": ("3.0.4", parameter("c", explode=False), [], "/x"),
    "empty array in a header": ("3.0.4", parameter("c", "header"), [], "/x"),
    "allowEmptyValue": ("3.0.4", parameter("c", schema=STRING, allowEmptyValue=True), "", "/x?c="),
    "exploded pipes": ("3.0.4", parameter("c", style="pipeDelimited", explode=True), [1, 2], "/x?c=1&c=2"),
    "null for a required one": ("3.1.0", parameter("c", required=True), None, "/x"),
    "allowReserved in a 3.0 path": ("3.0.4", parameter("c", "path", allowReserved=True), "a/:", "/x/a%2F%3A"),
    "allowReserved in a 3.2 path": (
        "3.2.0",
        parameter("c", "path", allowReserved=True),
        "a/b:c%20?#",
        "/x/a%2Fb:c%20%3F%23",
    ),
    "several segments": ("3.0.4", parameter("c", "path") | {"x-multi-segment": True}, "a/b c", "/x/a/b%20c"),
    "escaped dots": ("3.0.4", parameter("c", "path"), "%2e%2e", "/x/%252e%252e"),
    "form cookie": ("3.0.4", parameter("c", "cookie"), "a b;c", "c=a%20b%3Bc"),
    "JSON string": ("3.0.4", as_content("query", JSON, STRING), "a", "/x?c=%22a%22"),
    "JSON in a path": ("3.0.4", as_content("path", JSON, OBJECT), {"a": 1}, "/x/%7B%22a%22%3A1%7D"),
    "JSON in a header": ("3.0.4", as_content("header", JSON, array({})), ["é"], '["\\u00e9"]'),
    "plain text": ("3.0.4", as_content("query", "text/plain", STRING), "a b", "/x?c=a%20b"),
    "object as a JSON string": ("3.0.4", parameter("c", schema=OBJECT), '{"a": 1}', "/x?a=1"),
    "csv by default": ("2.0", swagger("query", array(INTEGER)), [1, 2], "/x?c=1,2"),
    "pipes in a path": ("2.0", swagger("path", array({}, collectionFormat="pipes")), [1, 2], "/x/1%7C2"),
    "spaces in a header": ("2.0", swagger("header", array({}, collectionFormat="ssv")), [1, 2], "1 2"),
    "nested arrays": ("2.0", swagger("query", GRID), [[1, 2], [3]], "/x?c=1%202%7C3"),
}


@pytest.mark.parametrize(("version", "spec", "value", "written"), PARAMETERS.values(), ids=PARAMETERS)
def test_a_parameter_is_written_as_specified(version, spec, value, written):
    compiled = tool({"parameters": [spec]}, "/x/{c}" if spec["in"] == "path" else "/x", version)
    sent = request(compiled, {"c": value})
    assert sent.headers.get("c", sent.headers.get("cookie", sent.target)) == written


def test_allow_reserved_cannot_spell_a_dot_segment():
    compiled = tool({"parameters": [parameter("c", "path", allowReserved=True)]}, "/x/{c}", "3.2.0")
    with pytest.raises(Refused):
        request(compiled, {"c": "%2e%2E"})


def test_an_operation_overrides_its_path_by_name_and_place_and_defaults_stay_unsent():
    shared = [{"$ref": "#/components/parameters/a~1b"}, parameter("n", "header", INTEGER | {"default": 1})]
    item = {"parameters": shared, "get": {"parameters": [parameter("n", schema=STRING)]}}
    parameters = {"a/b": parameter("n", schema=INTEGER, required=True)}
    (compiled,) = catalog(document({"/x": item}, components={"parameters": parameters})).tools
    assert (request(compiled, {}).target, "n" in request(compiled, {}).headers) == ("/x", False)
    assert request(compiled, {"n_query": "a"}).target == "/x?n=a"


def test_a_swagger_operation_replaces_the_body_of_its_path():
    shared, own = parameter("old", "body", INTEGER), parameter("new", "body", STRING)
    spec = document({"/x": {"parameters": [shared], "put": {"parameters": [own]}}}, "2.0")
    assert request(catalog(spec).tools[0], {"body": "a"}).body == b'"a"'


def offering(*media_types, schema=OBJECT):
    return {"requestBody": {"content": {name: {"schema": schema} for name in media_types}}}


def encoded(media_type, schema, **encoding):
    return body(fields(a=schema), media_type, encoding={"a": encoding})


def xml(**properties):
    return body(fields(**properties) | {"xml": {"name": "r"}}, "text/xml")


BODIES = {
    "JSON among several": (offering("application/xml", FORM, JSON), {}, JSON, "{}"),
    "vendor type": (
        offering("text/xml", "application/vnd.a+json; v=2"),
        {},
        "application/vnd.a+json; v=2",
        "{}",
    ),
    "JSON range": (offering("application/*+json"), {}, JSON, "{}"),
    "false": (offering(JSON, schema={"type": "boolean"}), False, JSON, "false"),
    "empty text": (offering("text/plain", schema=STRING), "", "text/plain", ""),
    "text that looks like JSON": (
        offering("text/plain", schema=STRING),
        '{"a": 1}',
        "text/plain",
        '{"a": 1}',
    ),
    "null for an optional one": (offering(JSON), None, None, None),
    "base64 on the wire": (body(STRING | {"format": "base64"}, "image/png"), "aGk=", "image/png", "aGk="),
    "contentEncoding": (
        body(STRING | {"contentEncoding": "base64"}, "image/png"),
        "aGk=",
        "image/png",
        "aGk=",
    ),
    "PEM": (body(STRING, "application/x-pem-file"), "-----BEGIN", "application/x-pem-file", "-----BEGIN"),
    "bytes inside JSON": (body(fields(a=BINARY)), {"a": "aGk="}, JSON, '{"a":"aGk="}'),
    "form field as JSON": (encoded(FORM, STRING, contentType=JSON), {"a": "b"}, FORM, "a=%22b%22"),
    "form object exploded": (encoded(FORM, OBJECT, explode=True), {"a": {"b": 1}}, FORM, "b=1"),
    "form signs": (
        body(OBJECT, FORM),
        {"a": "1+1=2 &", "b": [True, 0]},
        FORM,
        "a=1%2B1%3D2%20%26&b=true&b=0",
    ),
    "name of an unwrapped array": (
        xml(a=array(STRING, xml={"name": "b"})),
        {"a": ["1", "2"]},
        "text/xml",
        "<r><a>1</a><a>2</a></r>",
    ),
    "name of a wrapped array": (
        xml(a=array(STRING, xml={"name": "b", "wrapped": True})),
        {"a": ["1"]},
        "text/xml",
        "<r><b><b>1</b></b></r>",
    ),
    "text node": (
        xml(a=STRING | {"xml": {"nodeType": "attribute"}}, b=STRING | {"xml": {"nodeType": "text"}}),
        {"a": "1", "b": "<"},
        "text/xml",
        '<r a="1">&lt;</r>',
    ),
}


@pytest.mark.parametrize(("operation", "value", "media_type", "content"), BODIES.values(), ids=BODIES)
def test_a_body_is_written_as_specified(operation, value, media_type, content):
    sent = request(tool(operation), {"body": value})
    text = None if sent.body is None else sent.body.decode().rpartition("?>")[2]
    assert (sent.headers.get("content-type"), text) == (media_type, content)


OCTETS, LATIN, VERSIONED = (
    "application/octet-stream",
    "text/plain; charset=latin-1",
    "application/a+json; v=1",
)
PARTS = {
    "no type is a file": (encoded(MULTIPART, {}), "/wA=", [(True, OCTETS, b"\xff\0")]),
    "items of no type": (encoded(MULTIPART, array({})), ["/wA="] * 2, [(True, OCTETS, b"\xff\0")] * 2),
    "file by its contentType": (
        encoded(MULTIPART, STRING, contentType="image/png, image/gif"),
        "/wA=",
        [(True, "image/png", b"\xff\0")],
    ),
    "optional file": (
        encoded(MULTIPART, {"anyOf": [STRING | {"contentMediaType": OCTETS}, {"type": "null"}]}),
        "/wA=",
        [(True, OCTETS, b"\xff\0")],
    ),
    "base64 stays": (
        encoded(MULTIPART, STRING | {"format": "byte"}),
        "/wA=",
        [(False, "text/plain", b"/wA=")],
    ),
    "string that holds JSON": (
        encoded(MULTIPART, STRING | {"contentMediaType": JSON}),
        "[1]",
        [(False, JSON, b"[1]")],
    ),
    "vendor JSON": (
        encoded(MULTIPART, OBJECT, contentType=VERSIONED),
        {},
        [(False, "application/a+json", b"{}")],
    ),
    "XML": (
        encoded(MULTIPART, fields(b=INTEGER), contentType="text/xml"),
        {"b": 1},
        [(False, "text/xml", b'<?xml version="1.0" encoding="UTF-8"?><a><b>1</b></a>')],
    ),
    "charset": (encoded(MULTIPART, STRING, contentType=LATIN), "é", [(False, "text/plain", b"\xe9")]),
    "joined": (
        encoded(MULTIPART, array(STRING), explode=False),
        ["a b", "c"],
        [(False, "text/plain", b"a b,c")],
    ),
}


def summary_of(sent):
    return [
        (bool(file), (kind or "text/plain").partition(";")[0], data) for _, file, kind, data in parts_of(sent)
    ]


@pytest.mark.parametrize(("operation", "value", "parts"), PARTS.values(), ids=PARTS)
def test_a_part_is_written_as_specified(operation, value, parts):
    assert summary_of(request(tool(operation), {"body": {"a": value}})) == parts


def test_a_part_that_is_a_file_asks_for_base64():
    listed = input_schema(tool(encoded(MULTIPART, {})))["properties"]["body"]
    assert listed["properties"]["a"]["contentEncoding"] == "base64"


def test_parts_without_names_go_by_position():
    encodings = {"prefixEncoding": [{"contentType": JSON}], "itemEncoding": {"contentType": "image/png"}}
    operation = body({"type": "array", "prefixItems": [OBJECT]}, "multipart/mixed", **encodings)
    sent = request(tool(operation, version="3.2.0"), {"body": [{"a": 1}, "/wA="]})
    assert parts_of(sent) == [(None, None, JSON, b'{"a":1}'), (None, None, "image/png", b"\xff\0")]


PETS = {
    "Pet": fields(kind=STRING) | {"required": ["kind"], "discriminator": {"propertyName": "kind"}},
    "Cat": {"allOf": [ref("Pet"), fields(lives=INTEGER)]},
    "Dog": {"allOf": [ref("Pet"), fields(lives=INTEGER, bark=STRING)]},
}
SCHEMAS = {
    "boolean bound": ("3.0.4", {"type": "number", "minimum": 0, "exclusiveMinimum": True}, [0.1], [0]),
    "false bound": ("3.0.4", {"type": "number", "maximum": 1, "exclusiveMaximum": False}, [1], [1.1]),
    "numeric bound in 3.0": ("3.0.4", {"type": "number", "exclusiveMinimum": 0}, [1], [0]),
    "cents": ("3.0.4", {"type": "number", "multipleOf": 0.01}, [19.99, 0.07], [0.001]),
    "int64": ("3.0.4", INTEGER | {"maximum": 2**63 - 1}, [2**63 - 1], [2**63]),
    "nullable enum": ("3.0.4", STRING | {"nullable": True, "enum": ["a", None]}, ["a", None], ["b"]),
    "nullable allOf": ("3.0.4", {"nullable": True, "allOf": [ref("Pet")]}, [None], [{}]),
    "nullable oneOf": ("3.0.4", {"nullable": True, "oneOf": [STRING, INTEGER]}, [None, 1], [[]]),
    "discriminator": (
        "3.0.4",
        {"oneOf": [ref("Cat"), ref("Dog")], "discriminator": {"propertyName": "kind"}},
        [{"kind": "Cat", "lives": 9}],
        [{"lives": 9}],
    ),
    "one or the other": (
        "3.0.4",
        OBJECT | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}],
        [{}, {"a": 1, "b": 1}],
    ),
    "not beside distinct types": (
        "3.0.4",
        {"oneOf": [STRING, INTEGER], "not": {"enum": [0]}},
        ["a", 1],
        [0],
    ),
    "beside a 3.0 $ref": ("3.0.4", ref("Pet") | {"maxProperties": 0}, [{"kind": "a"}], [{}]),
    "keywords as names": (
        "3.0.4",
        fields(**{"$ref": STRING, "nullable": INTEGER, "properties": STRING, "required": STRING}),
        [{"$ref": "a", "nullable": 1}],
        [{"nullable": True}, {"$ref": 1}],
    ),
    "map": ("3.0.4", {"additionalProperties": INTEGER, "type": "object"}, [{"a": 1}], [{"a": []}]),
    "look-ahead": ("3.0.4", STRING | {"pattern": r"^(?!x)\p{L}+$"}, ["é"], [1]),
    "closed tuple": ("3.1.0", array(False, prefixItems=[INTEGER]), [[1]], [[1, 2]]),
    "contains": (
        "3.1.0",
        {"type": "array", "contains": INTEGER, "minContains": 2, "maxContains": 3},
        [[1, None, 2]],
        [[1, None], [1, 2, 3, 4]],
    ),
    "condition": (
        "3.1.0",
        OBJECT | {"if": {"required": ["a"]}, "then": {"required": ["b"]}},
        [{}, {"a": 1, "b": 1}],
        [{"a": 1}],
    ),
    "unevaluated": (
        "3.1.0",
        {"allOf": [fields(a=INTEGER), fields(b=INTEGER)], "unevaluatedProperties": False},
        [{"a": 1, "b": 1}],
        [{"c": 1}],
    ),
    "token is text": (
        "3.1.0",
        STRING | {"contentMediaType": "application/jwt", "minLength": 2},
        ["ab"],
        ["a"],
    ),
    "readOnly in alternatives": (
        "3.0.4",
        fields(id=STRING | {"readOnly": True}) | {"oneOf": [{"required": ["id", name]} for name in "ab"]},
        [{"a": 1}],
        [{}],
    ),
    "null constant": ("3.1.0", {"const": None}, [None], [0]),
}


@pytest.mark.parametrize(("version", "schema", "valid", "invalid"), SCHEMAS.values(), ids=SCHEMAS)
def test_a_schema_keeps_its_meaning(version, schema, valid, invalid):
    compiled = tool(body(fields(a=schema)), version=version, schemas=PETS)
    is_valid = Draft202012Validator(input_schema(compiled)).is_valid
    for arguments in ({"body": {"a": value}} for value in valid):
        assert is_valid(arguments)
        assert canonical(compiled, arguments) == arguments
    assert not [value for value in invalid if is_valid({"body": {"a": value}})]


def test_json_strings_and_whole_floats_are_mended_at_any_depth():
    schema = fields(a=array(OBJECT), b=STRING, c={"type": "array", "prefixItems": [INTEGER, OBJECT]})
    schema |= {"patternProperties": {"^x": OBJECT}}
    given = json.dumps({"a": ["{}"], "b": "{}", "c": [1.0, "{}"], "x": "{}", "y": "{}"})
    assert (
        request(tool(body(schema)), {"body": given}).body == b'{"a":[{}],"b":"{}","c":[1,{}],"x":{},"y":"{}"}'
    )


def test_yaml_anchors_merge_keys_and_names_that_are_not_text():
    text = b"""
    openapi: 3.0
    x-shared: &shared {in: query, required: true, schema: {type: string, enum: [1, true]}}
    paths:
      /x:
        get:
          operationId: 404
          parameters:
            - {<<: *shared, name: 2}
            - {<<: *shared, name: true}
            - {<<: *shared, name: n, required: false}
          responses: {200: {content: {text/csv: {}}}}
    """
    (compiled,) = compile_document(config(), "api.yaml", {"api.yaml": text}).tools
    sent = request(compiled, {"2": "1", "true": "true"})
    assert (compiled.name, sent.target, sent.headers["accept"]) == ("404", "/x?2=1&true=true", "text/csv")
