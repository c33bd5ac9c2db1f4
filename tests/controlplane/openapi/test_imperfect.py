"""Documents that leave things out or get them wrong."""

import json
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from controlplane.openapi import compile_document
from controlplane.openapi.compiler import DEFINITION_BYTES
from tests.support.needs import program
from tests.support.openapi import (
    INTEGER,
    STRING,
    body,
    canonical,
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
from toolway.catalog.patterns import for_javascript
from toolway.errors import Refused


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def accepts(compiled, value):
    try:
        canonical(compiled, {"body": value})
    except Refused:
        return False
    return True


def vehicles(discriminator, kind=STRING):
    return {
        "Vehicle": record(["kind"], kind=kind, wheels=INTEGER) | {"discriminator": discriminator},
        "Van": {"allOf": [ref("Vehicle"), record(["size"], size=INTEGER) | {"additionalProperties": False}]},
        "Bike": {"allOf": [ref("Vehicle"), record(size={"enum": ["S", "L"]}, towed=ref("Vehicle"))]},
        "Tandem": {"allOf": [ref("Bike"), record(seats=INTEGER)]},
    }


@pytest.mark.parametrize(
    ("discriminator", "kind", "van"),
    [
        ("kind", STRING, "Van"),
        ({"propertyName": "kind"}, STRING, "Van"),
        ({"propertyName": "kind"}, {"enum": ["van", "Bike", "Tandem", "Boat"]}, "van"),
        ({"propertyName": "kind", "mapping": {"v": "Van"}}, STRING, "v"),
        ({"propertyName": "kind", "mapping": {"v": "#/components/schemas/Van", "x": "#/gone"}}, STRING, "v"),
    ],
)
def test_each_subtype_of_a_discriminator_has_its_own_fields(discriminator, kind, van):
    compiled = tool(body(ref("Vehicle")), schemas=vehicles(discriminator, kind))
    assert accepts(compiled, {"kind": van, "wheels": 4, "size": 9})
    assert accepts(compiled, {"kind": "Tandem", "size": "S", "seats": 2, "towed": {"kind": van, "size": 1}})
    assert accepts(compiled, {"kind": "Boat", "size": []})
    assert not accepts(compiled, {"kind": van})
    assert not accepts(compiled, {"kind": "Tandem", "seats": "two"})
    assert not accepts(compiled, {"kind": "Bike", "towed": {"kind": van, "size": "S"}})
    with pytest.raises(Refused, match=r"body.size: .*integer"):
        canonical(compiled, {"body": {"kind": van, "size": "S"}})


def test_of_a_thousand_subtypes_some_are_listed_in_full_and_all_are_accepted():
    schemas = {f"T{n}": {"allOf": [ref("Base"), record(**{f"size{n}": INTEGER})]} for n in range(1000)}
    schemas["Base"] = record(kind=STRING, name=STRING | {"description": "Its name."}) | {
        "discriminator": "kind"
    }
    paths = {f"/{name}": {"put": body(ref(name))} for name in schemas}
    compiled = catalog(document(paths, components={"schemas": schemas})).tools[-1]
    listed = input_schema(compiled)["properties"]["body"]
    assert listed["properties"]["name"]["description"] == "Its name."
    assert listed["anyOf"][20]["properties"] == {"kind": {"enum": ["T20"]}, "size20": INTEGER}
    assert accepts(compiled, {"kind": "T999", "size999": 1})


def test_a_subtype_offers_only_the_types_below_it():
    listed = input_schema(tool(body(record(bike=ref("Tandem"))), schemas=vehicles("kind")))
    assert "anyOf" not in listed["properties"]["body"]["properties"]["bike"]


def test_a_subtype_that_only_the_mapping_names_is_found_in_another_file():
    parent = record(kind=INTEGER) | {"discriminator": {"propertyName": "kind", "mapping": {"1": "van.json"}}}
    spec = document({"/x": {"post": body({"$ref": "models/vehicle.json"})}})
    files = {"api.json": spec, "models/vehicle.json": parent, "models/van.json": record(size=INTEGER)}
    files = {name: json.dumps(content).encode() for name, content in files.items()}
    [compiled] = compile_document(config(), "api.json", files).tools
    assert accepts(compiled, {"kind": 1, "size": 2})
    assert not accepts(compiled, {"kind": 1, "size": "large"})


def test_a_fixed_field_of_a_subtype_is_neither_listed_nor_asked_for():
    schemas = {name: vehicles("kind")[name] for name in ("Vehicle", "Van")}
    compiled = tool(body(ref("Vehicle")), schemas=schemas, tools={"op": {"fixed": {"body.size": 3}}})
    assert b"size" not in compiled.definition
    assert canonical(compiled, {"body": {"kind": "Van"}}) == {"body": {"kind": "Van", "size": 3}}


def test_names_in_other_scripts_keep_their_meaning():
    arguments = [parameter("状态", description="Open or shut."), parameter("страница")]
    compiled = tool({"operationId": "查询订单", "summary": "Orders.", "parameters": arguments})
    listed = json.loads(compiled.definition)
    assert (compiled.name, listed["description"]) == ("ChaXunDingDan", "查询订单: Orders.")
    described = {name: each["description"] for name, each in listed["inputSchema"]["properties"].items()}
    assert described == {"ZhuangTai": "状态: Open or shut.", "stranitsa": "страница"}
    assert request(compiled, {"ZhuangTai": "a"}).target == "/x?%E7%8A%B6%E6%80%81=a"


def test_a_name_that_was_stored_with_underscores_stays_and_still_filters():
    spec = document({"/a": {"get": {"operationId": "café"}}, "/b": {"get": {"operationId": "tea"}}})
    stored = catalog(spec)
    assert stored.tools[0].name == "cafe"
    stored.tools[0].name = "caf_"
    assert catalog(spec, stored).tools[0].name == "caf_"
    assert [each.name for each in catalog(spec, exclude={"names": ["caf_"]}).tools] == ["tea"]


PATTERNS = {
    r"^https\://": "^https://",
    r"^[A-Z\_\-]+$": r"^[A-Z_\-]+$",
    r"^\-?\d{1,3}\\\@$": r"^-?\d{1,3}\\@$",
    r"^[\w-.]+$": r"^[\w\-.]+$",
    r"\A(?P<id>{\w+}])\z": r"^(\{\w+\}\])$",
    "(?i)a": None,
    "(?i:a)": None,
    "a{,3}": None,
    "[[:alpha:]]": None,
}


def test_a_pattern_is_respelled_for_javascript_or_moved_to_the_description():
    arguments = [parameter(f"p{at}", schema=STRING | {"pattern": each}) for at, each in enumerate(PATTERNS)]
    listed = input_schema(tool({"parameters": arguments}))["properties"].values()
    assert [each.get("pattern") for each in listed] == list(PATTERNS.values())
    assert all("pattern" in each or "Must match" in each["description"] for each in listed)


def test_node_reads_a_mended_pattern_as_it_reads_the_original_without_the_flag():
    pairs = set()

    @given(st.lists(st.sampled_from([*"a-:_{}[]^$|+", r"\:", r"\-", r"\w", r"\&", r"\\", "{2}"]), max_size=7))
    def collect(tokens):
        if (mended := for_javascript("".join(tokens))) is not None:
            pairs.add(("".join(tokens), mended))

    collect()
    script = r"""
    const texts = ["", "a", "aa", "-", ":", "_", "{", "}", "]", "&", "\\", "a-", "a:", "a{", "0", "."];
    for (const [given, mended] of JSON.parse(require("fs").readFileSync(0))) {
        const strict = new RegExp(mended, "u");
        let lax;
        try { lax = new RegExp(given) } catch { continue }
        if (texts.some(text => lax.test(text) !== strict.test(text))) console.log(given, mended);
    }"""
    done = subprocess.run(
        [program("node"), "-e", script], input=json.dumps(sorted(pairs)), text=True, capture_output=True
    )
    assert any(given != mended for given, mended in pairs)
    assert (done.returncode, done.stdout) == (0, "")


FILTERS = [f"history__field_{number}__gte_or_empty" for number in range(600)]


def test_of_too_many_parameters_the_plain_ones_are_listed_and_the_rest_announced():
    states = {"enum": ["open", "shut"]}
    arguments = [*map(parameter, FILTERS), parameter("state", schema=states), parameter("page_size")]
    compiled = tool({"parameters": [each | {"schema": each["schema"] or STRING} for each in arguments]})
    listed = json.loads(compiled.definition)
    shown = listed["inputSchema"]["properties"]
    assert len(compiled.definition) <= DEFINITION_BYTES
    assert shown["state"] == states and "page_size" in shown
    assert f"{602 - len(shown)} more optional arguments" in listed["description"]
    assert listed["inputSchema"]["additionalProperties"] is True
    assert len(json.loads(compiled.detail)["inputSchema"]["properties"]) == 602
    assert request(compiled, {FILTERS[-1]: "a"}).target == f"/x?{FILTERS[-1]}=a"


def test_of_a_body_with_too_many_fields_the_required_and_plain_ones_are_listed():
    wide = record([FILTERS[-1]], **dict.fromkeys([*FILTERS, "title"], STRING)) | {
        "additionalProperties": False
    }
    compiled = tool(body(wide))
    listed = input_schema(compiled)
    assert {"title", FILTERS[-1]} < listed["properties"]["body"]["properties"].keys()
    assert "describe_tool" in listed["description"]
    sent = dict.fromkeys(FILTERS, "a")
    assert accepts(compiled, sent)
    assert Arguments(compiled).fields.note(sent) == ""


@pytest.mark.parametrize(
    ("schema", "said"),
    [
        ({"type": "object"}, True),
        ({"type": ["object", "null"], "properties": {}}, True),
        ({"additionalProperties": {}}, True),
        (record(a=STRING) | {"additionalProperties": True}, True),
        (record(a=STRING), None),
        ({"type": "object", "additionalProperties": STRING}, STRING),
        ({"type": "object", "additionalProperties": False}, False),
        ({"type": "object", "oneOf": [record(a=STRING), record(b=STRING)]}, None),
    ],
)
def test_an_open_object_says_so(schema, said):
    listed = input_schema(tool(body(record(inner=schema))))["properties"]["body"]["properties"]["inner"]
    assert listed.get("additionalProperties") == said


def test_a_body_field_that_the_schema_lacks_is_sent_and_noted():
    schema = record(
        email=STRING, tags={"type": "array", "items": record(name=STRING)}, meta={"type": "object"}
    )
    arguments = Arguments(tool(body(schema), tools={"op": {"fixed": {"body.email": "a"}}}))
    assert arguments.fields.note({"email": "a", "tags": [{"name": "a"}], "meta": {"b": 1}}) == ""
    given = arguments.canonical(b'{"body": {"tgs": [], "tags": [{"nmae": 1}, {"nmae": 2}]}}')
    assert given["body"]["tgs"] == []
    assert arguments.fields.note(given["body"]).splitlines()[1:] == [
        "- body.tgs. Did you mean 'tags'?",
        "- body.tags[].nmae. Did you mean 'name'?",
    ]


def test_without_validation_arguments_are_sent_as_given_but_hidden_ones_stay_hidden():
    operation = body(record(["name"], content=STRING, size=INTEGER, owner=STRING))
    operation["parameters"] = [parameter("id", "path", INTEGER)]
    override = {"validate": False, "hidden": ["body.owner"]}
    compiled = tool(operation, "/x/{id}", tools={"op": override})
    sent = request(compiled, {"id": "me", "body": {"content": {"cells": []}, "size": "7"}})
    assert (sent.target, sent.body) == ("/x/me", b'{"content":{"cells":[]},"size":"7"}')
    for wrong in ({"body": {}}, {"id": 1, "body": {"owner": "me"}}, {"id": ".."}, {"id": 1, "other": 1}):
        with pytest.raises(Refused):
            request(compiled, wrong)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)
MEDIA_TYPES = [
    "multipart/form-data",
    "application/x-www-form-urlencoded",
    "text/xml",
    "text/plain",
    "image/png",
]


@pytest.mark.parametrize("media_type", MEDIA_TYPES)
@given(value=JSON)
def test_without_validation_any_value_is_sent_or_refused(media_type, value):
    operation = body(
        record(a=STRING | {"format": "binary"}, b=INTEGER) if "form" in media_type else {}, media_type
    )
    places = ("path", "query", "header", "cookie")
    operation["parameters"] = [parameter(place, place, STRING) for place in places]
    compiled = tool(operation, "/x/{path}", tools={"op": {"validate": False}})
    for name in ("body", *places):
        try:
            assert request(compiled, {"path": "p", name: value}).target.startswith("/x/")
        except Refused as refusal:
            assert str(refusal)
