import contextlib
import copy
import json
import subprocess
import sys

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from controlplane.openapi import compile_document
from tests.support.needs import ROOT
from tests.support.openapi import (
    BINARY,
    INTEGER,
    STRING,
    body,
    catalog,
    config,
    document,
    input_schema,
    parameter,
    ref,
    request,
    tool,
)
from toolway.arguments import Arguments
from toolway.catalog import OperationLink, Outline
from toolway.catalog.plan import decode_plan
from toolway.documents.references import mappings
from toolway.errors import UserError


def named(name, **rest):
    return {"operationId": name} | rest


def names(compiled):
    return [each.name for each in compiled.tools]


def test_a_bad_operation_is_skipped_by_name_and_the_rest_mount():
    paths = {
        "/a": {"get": named("lost", **body(ref("Gone"))), "put": named("fine"), "post": "?"},
        "/b": {"get": named("odd", parameters=[{"in": "query", "required": True}]), "x-note": {}},
        "/c": {"$ref": "#/paths/~1c"},
    }
    compiled = catalog(document(paths))
    assert names(compiled) == ["fine"]
    assert [line.partition(":")[0] for line in compiled.skipped] == [
        "POST /a",
        "/c",
        "lost (GET /a)",
        "odd (GET /b)",
    ]


def test_the_page_that_shows_a_document_is_named_as_the_mistake():
    page = b"\n  <!DOCTYPE html>\n<html><script>ui({\n url: '/openapi.json',\n})</script></html>"
    with pytest.raises(UserError, match="docs is a web page"):
        compile_document(config(), "docs", {"docs": page}, None)


@pytest.mark.parametrize(
    ("spec", "settings", "message"),
    [
        ({"asyncapi": "3.0.0"}, {}, "not an OpenAPI document"),
        ({"openapi": "4.0.0"}, {}, "has version 4.0.0"),
        (document({"/a": {"get": {}}}), {"urls": []}, "set `urls`"),
        (document({"/a": {"get": {}}}), {"include": {"tags": ["x"]}}, "leave none"),
        (document({"/a": {"get": {}}}), {"credential": {"api_key": {"value": "k"}}}, "no security scheme"),
    ],
)
def test_a_document_that_gives_no_tool_is_refused(spec, settings, message):
    with pytest.raises(UserError, match=message):
        catalog(spec, **settings)


def test_operations_are_picked_by_tag_path_method_or_name():
    paths = {
        "/a/{id}": {"get": named("a", tags=["t"]), "delete": named("b", tags=["t"])},
        "/c": {"get": named("c")},
    }
    pick = lambda **settings: names(catalog(document(paths), **settings))  # noqa: E731
    assert pick(include={"tags": ["t"]}, exclude={"methods": ["delete"]}) == ["a"]
    assert pick(include={"paths": ["/a/*"]}) == ["a", "b"]
    assert pick(exclude={"names": ["[ab]"]}) == ["c"]


def test_hints_come_from_the_method():
    tools = catalog(document({"/a": {method: {} for method in ("get", "put", "post", "delete")}})).tools
    assert [(each.name, each.read_only, each.destructive, each.idempotent) for each in tools] == [
        ("get_a", True, False, True),
        ("put_a", False, True, True),
        ("post_a", False, True, False),
        ("delete_a", False, True, True),
    ]


def test_a_refresh_does_not_hand_a_name_to_another_operation():
    old = {"/old": {"get": named("a.b")}}
    before = catalog(document(old))
    after = catalog(document({"/new": {"get": named("a.b"), "put": named("a/b")}} | old), before)
    assert len(set(names(after))) == len({each.source for each in after.tools}) == 3
    assert {each.name: decode_plan(each.plan).path for each in after.tools}["a_b"] == ["/old"]


def test_references_are_relative_to_the_file_that_holds_them():
    files = {
        "api.yaml": b"openapi: 3.0.3\npaths: {/a: {$ref: 'paths/a.yaml'}}\nx-id: {type: integer}",
        "paths/a.yaml": b"get: {parameters: [$ref: '../shared/p.yaml#/one', $ref: '#/x-two']}\n"
        b"x-two: {name: two, in: query, schema: {$ref: '../api.yaml#/x-id'}}",
        "shared/p.yaml": b"one: {name: one, in: query, schema: {$ref: '#/Word'}}\nWord: {type: string}",
    }
    (compiled,) = compile_document(config(), "api.yaml", files).tools
    assert input_schema(compiled)["properties"] == {"one": STRING, "two": INTEGER}


REGIONAL = {"url": "https://{region}.x.test/v1/", "variables": {"region": {"default": "eu"}}}


@pytest.mark.parametrize(
    ("rest", "settings", "url"),
    [
        ({"servers": [REGIONAL, {"url": "https://sandbox.test"}]}, {}, "https://eu.x.test/v1"),
        ({"servers": [REGIONAL]}, {"server_variables": {"region": "us"}}, "https://us.x.test/v1"),
        ({"servers": [{"url": "../v2"}]}, {}, "http://docs.test/v2"),
        ({}, {}, "http://docs.test"),
        (
            {"version": "2.0", "host": "x.test", "basePath": "/v1", "schemes": ["http", "https"]},
            {},
            "https://x.test/v1",
        ),
        ({"version": "2.0", "basePath": "/v1"}, {}, "http://docs.test/v1"),
    ],
)
def test_the_document_gives_the_base_url(rest, settings, url):
    spec = document({"/a": {"get": {}}}, **rest)
    assert catalog(spec, root="http://docs.test/specs/api.json?key=1", urls=[], **settings).urls == [url]


def test_a_path_may_have_its_own_server_unless_the_config_names_one():
    spec = document(
        {"/a": {"get": {}}, "/b": {"servers": [{"url": "https://up.test"}], "get": {}}}, servers=[REGIONAL]
    )
    assert [decode_plan(each.plan).server for each in catalog(spec, urls=[]).tools] == ["", "https://up.test"]
    assert [decode_plan(each.plan).server for each in catalog(spec).tools] == ["", ""]


@pytest.mark.parametrize(
    "host", ["169.254.1.1", "[fe80::1]", "[::ffff:169.254.1.1]", "0xa9fe0101", "2851995905"]
)
def test_a_link_local_server_is_refused_at_mount_time(host):
    with pytest.raises(UserError, match="link-local"):
        catalog(document({"/a": {"get": {}}}, servers=[{"url": f"http://{host}/"}]), urls=[])


def test_a_refresh_cannot_move_the_credential():
    def at(url, previous=None):
        spec = document({"/a": {"get": {}}}, servers=[{"url": url}])
        return catalog(spec, previous, urls=[], credential={"bearer": {}})

    first = at("https://x.test/v1")
    assert at("https://x.test:443/v2", first).tools
    with pytest.raises(UserError, match="now sends the credential to"):
        at("https://y.test/v1", first)


def test_parameters_that_the_gateway_fills_are_no_arguments():
    parameters = [parameter("x-key", "header"), parameter("X-Org", "header"), parameter("Host", "header")]
    schemes = {"key": {"type": "apiKey", "in": "header", "name": "X-Key"}}
    spec = document(
        {"/a": {"get": {"parameters": [*parameters, parameter("q")]}}},
        components={"securitySchemes": schemes},
    )
    assert list(input_schema(catalog(spec, headers={"x-org": {}}).tools[0])["properties"]) == ["q"]


@pytest.mark.parametrize(
    ("path", "declared", "arguments", "target"),
    [
        ("/a/{id}", [], {"id": "1"}, "/a/1"),
        ("/a", [parameter("id", "path", required=True)], {}, "/a"),
        ("/a/{id}/b/{id}", [parameter("ID", "path")], {"ID": 1}, "/a/1/b/1"),
        ("/a", [parameter("", "header")], {}, "/a"),
        ("/a/:id", [parameter("id", "path")], {"id": 1}, "/a/1"),
        ("/a/{id:[0-9]{1,3}}", [], {"id": "1/2"}, "/a/1%2F2"),
        ("/a/{+name}:run", [], {"name": "b/c d"}, "/a/b/c%20d:run"),
        ("/#Action=List", [], {}, "/"),
        ("/a?beta=true#x", [parameter("beta"), parameter("q")], {"q": 1}, "/a?beta=true&q=1"),
        ("/a?q={term}", [parameter("term", "path")], {"q": 1}, "/a?q=1"),
        ("/a{?q,n}", [parameter("q")], {"q": 1, "n": 2}, "/a?q=1&n=2"),
        ("a b/é%20", [], {}, "/a%20b/%C3%A9%20"),
    ],
)
def test_paths_as_documents_really_write_them(path, declared, arguments, target):
    assert request(tool({"parameters": declared}, path), arguments).target == target


def test_the_outline_tells_what_an_operation_returns_and_feeds():
    schemas = {
        "Page": {"properties": {"data": {"type": "array", "items": ref("Repo")}}},
        "Repo": {"properties": {"size": INTEGER, "id": INTEGER, "owner": {"properties": {"login": STRING}}}},
    }
    links = {
        "next": {"operationRef": "#/paths/~1r~1{id}/get", "parameters": {"path.id": "$response.body#/id"}}
    }

    def returning(name, **rest):
        return {"responses": {"200": {"content": {"application/json": {"schema": ref(name)}}} | rest}}

    paths = {
        "/r": {"get": returning("Page", links=links)},
        "/r/{id}": {"get": named("one", **returning("Repo"))},
    }
    tools = catalog(document(paths, components={"schemas": schemas})).tools
    assert [msgspec.msgpack.decode(each.outline, type=Outline) for each in tools] == [
        Outline("GET", "/r", [], "Page", ["data", "data[].id"], [OperationLink("one", ["id"])]),
        Outline("GET", "/r/{id}", [], "Repo", ["id", "size", "owner", "owner.login"]),
    ]


RICH = document(
    {
        "/a/{id}": {
            "parameters": [parameter("id", "path", INTEGER, style="label", examples={"a": {"value": 1}})],
            "servers": [REGIONAL],
            "get": named("a", tags=["t"], security=[{"key": []}], **body(ref("A"), "application/xml")),
            "put": body(
                ref("A"), "multipart/form-data", encoding={"f": {"contentType": "a/b", "style": "form"}}
            ),
            "post": {
                "parameters": [{"name": "f", "in": "formData", "type": "array", "items": STRING}],
                "consumes": ["multipart/form-data"],
                "responses": {"200": {"schema": ref("A"), "headers": {"X": {}}, "links": {"l": named("a")}}},
            },
        }
    },
    info={"title": "T"},
    components={
        "securitySchemes": {"key": {"type": "apiKey", "in": "query", "name": "k"}},
        "schemas": {
            "A": {
                "type": "object",
                "required": ["f"],
                "xml": {"name": "a"},
                "properties": {
                    "f": BINARY,
                    "e": {"type": ["string"], "enum": ["x"], "default": "x", "pattern": "x"},
                },
                "oneOf": [{"items": ref("A"), "minimum": 1}, {"allOf": [ref("A")], "multipleOf": 2}],
                "discriminator": {"propertyName": "e", "mapping": {"x": "A"}},
                "dependentRequired": {"e": ["f"]},
                "additionalProperties": {"not": {}, "maxLength": 1},
            }
        },
    },
)
JUNK = [
    None,
    True,
    False,
    -1,
    1e308,
    2**80,
    "",
    "a b",
    "{",
    "#/",
    [],
    [None],
    [[]],
    {},
    {"a": None},
    ref("A"),
    {"$ref": "#"},
]


@settings(max_examples=400)
@given(st.lists(st.tuples(st.integers(0, 999), st.sampled_from(JUNK)), min_size=1, max_size=4))
def test_anything_anywhere_gives_usable_tools_or_a_clear_refusal(changes):
    spec = json.loads(json.dumps(RICH))
    places = [(holder, key) for holder in mappings(spec) for key in holder]
    for at, junk in changes:
        holder, key = places[at % len(places)]
        holder[key] = copy.deepcopy(junk)
    with contextlib.suppress(UserError):
        for each in catalog(spec, root="http://x.test/", urls=[], output_schemas=True).tools:
            assert not Arguments(each).passes_raw


CAPPED = """
import resource, sys
from controlplane.openapi import compile_document
from tests.support.openapi import config
from toolway.errors import UserError
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
try:
    print(len(compile_document(config(), "d", {"d": sys.stdin.buffer.read()}).tools), "tools")
except UserError as error:
    print(error)
"""
WIDE = {"Wide": {"type": "string", "required": [f"f{n}" for n in range(20_000)]}}
CHAIN = {f"S{n}": {"allOf": [ref(f"S{n + 1}")] * 2, "items": ref(f"S{n + 1}")} for n in range(20_000)}


@pytest.mark.parametrize(
    ("make", "outcome"),
    [
        (
            lambda: document(
                {f"/{n}": {"put": body({"allOf": [ref("Wide"), STRING]})} for n in range(5_000)},
                components={"schemas": WIDE},
            ),
            "expand past the limit",
        ),
        (
            lambda: document(
                {"/a": {"put": body(ref("S0"))}}, components={"schemas": CHAIN | {"S20000": {}}}
            ),
            "1 tools",
        ),
        (lambda: document({f"/{n}": {"get": {}} for n in range(50_001)}), "over 50,000 operations"),
        (lambda: '{"openapi": "3.1.0", "x": ' + "[" * 1_000_000, "nest"),
    ],
    ids=["shared", "chained", "many", "deep"],
)
def test_a_hostile_document_ends_within_a_cap_on_memory_and_time(make, outcome):
    data = spec if isinstance(spec := make(), str) else json.dumps(spec)
    done = subprocess.run(
        [sys.executable, "-c", CAPPED], input=data, cwd=ROOT, capture_output=True, text=True
    )
    assert outcome in done.stdout, done.stderr
