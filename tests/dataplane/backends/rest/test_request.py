import base64
import functools
import json
from urllib.parse import parse_qsl, unquote
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dataplane.errors import Refused
from tests.support.openapi import BINARY, INTEGER, STRING, body, parameter, parts_of, ref, request, tool

FORM = "application/x-www-form-urlencoded"
LIST, MAP = ["a", "b"], {"r": 1, "g": 2}
words = st.text(min_size=1, max_size=8)


@functools.cache
def styled(place, style, explode):
    path = "/x/{c}" if place == "path" else "/x"
    return tool({"parameters": [parameter("c", place, style=style, explode=explode)]}, path)


@pytest.mark.parametrize(
    ("place", "style", "explode", "written"),
    [
        ("path", "simple", False, ["/x/a", "/x/a,b", "/x/r,1,g,2"]),
        ("path", "simple", True, ["/x/a", "/x/a,b", "/x/r=1,g=2"]),
        ("path", "label", False, ["/x/.a", "/x/.a,b", "/x/.r,1,g,2"]),
        ("path", "label", True, ["/x/.a", "/x/.a.b", "/x/.r=1.g=2"]),
        ("path", "matrix", False, ["/x/;c=a", "/x/;c=a,b", "/x/;c=r,1,g,2"]),
        ("path", "matrix", True, ["/x/;c=a", "/x/;c=a;c=b", "/x/;r=1;g=2"]),
        ("query", "form", False, ["/x?c=a", "/x?c=a,b", "/x?c=r,1,g,2"]),
        ("query", "form", True, ["/x?c=a", "/x?c=a&c=b", "/x?r=1&g=2"]),
        ("query", "spaceDelimited", False, ["/x?c=a", "/x?c=a%20b", "/x?c=r%201%20g%202"]),
        ("query", "pipeDelimited", False, ["/x?c=a", "/x?c=a%7Cb", "/x?c=r%7C1%7Cg%7C2"]),
        ("query", "deepObject", True, ["/x?c=a", "/x?c%5B%5D=a&c%5B%5D=b", "/x?c%5Br%5D=1&c%5Bg%5D=2"]),
        ("header", "simple", False, ["a", "a,b", "r,1,g,2"]),
        ("header", "simple", True, ["a", "a,b", "r=1,g=2"]),
        ("cookie", "form", False, ["c=a", "c=a,b", "c=r,1,g,2"]),
        ("cookie", "cookie", True, ["c=a", "c=a; c=b", "r=1; g=2"]),
    ],
)
def test_every_style_writes_a_string_an_array_and_an_object(place, style, explode, written):
    sent = [request(styled(place, style, explode), {"c": value}) for value in ("a", LIST, MAP)]
    assert [each.headers.get("c") or each.headers.get("cookie") or each.target for each in sent] == written


@given(st.lists(words, min_size=1, max_size=3).filter(lambda items: items not in (["."], [".."])))
def test_any_path_value_stays_one_segment_and_reads_back(items):
    root, x, segment = request(styled("path", "simple", False), {"c": items}).target.split("/")
    assert (root, x, [unquote(item) for item in segment.split(",")]) == ("", "x", items)
    assert not set(segment) & set("?# ")


@given(st.dictionaries(words, st.text(max_size=8), max_size=3))
def test_any_query_or_form_reads_back(entries):
    query = request(styled("query", "form", True), {"c": entries}).target.partition("?")[2]
    form = request(tool(body({"type": "object"}, FORM)), {"body": entries}).body.decode()
    assert dict(parse_qsl(query, True)) == dict(parse_qsl(form, True)) == entries


@given(st.integers() | st.floats(allow_nan=False, allow_infinity=False))
def test_a_number_keeps_its_value_and_has_no_exponent(number):
    text = request(styled("query", "form", True), {"c": number}).target.partition("=")[2]
    assert (type(number)(text), "e" in text.lower()) == (number, False)


UPLOAD = tool(body({"properties": {"files": {"type": "array", "items": BINARY}}}, "multipart/form-data"))


@given(
    st.binary(max_size=40),
    st.text(max_size=20),
    st.sampled_from([base64.b64encode, base64.urlsafe_b64encode]),
)
def test_any_multipart_body_reads_back(data, text, encode):
    encoded = encode(data).decode()
    files = [encoded.rstrip("="), f"data:image/png;name=a%22.png;base64,{encoded}"]
    assert parts_of(request(UPLOAD, {"body": {"files": files, "note": text, "meta": {"a": 1}}})) == [
        ("files", "files", "application/octet-stream", data),
        ("files", "a%22.png", "image/png", data),
        ("note", None, None, text.encode()),
        ("meta", None, "application/json", b'{"a":1}'),
    ]


XML = {
    "Pet": {
        "xml": {"prefix": "p", "namespace": "urn:pets"},
        "properties": {
            "id": INTEGER | {"xml": {"attribute": True}},
            "name": STRING | {"xml": {"attribute": True}},
            "tags": {"type": "array", "xml": {"wrapped": True}, "items": STRING | {"xml": {"name": "tag"}}},
            "young": {"type": "array", "items": {"properties": {"age": INTEGER}}},
        },
    }
}
PET = tool(body(ref("Pet"), "application/xml"), schemas=XML)


def test_an_xml_body_follows_its_schema():
    sent = request(PET, {"body": {"young": [{"age": 1}, {"age": 2}], "tags": ["a"], "id": 7}})
    assert sent.body.decode().partition("?>")[2] == (
        '<p:Pet xmlns:p="urn:pets" id="7"><tags><tag>a</tag></tags>'
        "<young><age>1</age></young><young><age>2</age></young></p:Pet>"
    )


@given(st.text(st.characters(exclude_categories=["Cc", "Cs", "Cn"], include_characters="\r\n\t"), min_size=1))
def test_any_text_stays_text_in_xml(text):
    root = ElementTree.fromstring(request(PET, {"body": {"name": text, "tags": [text]}}).body)
    assert root.get("name") == root.find("tags/tag").text == text


DEEP = {"encoding": {"a": {"style": "deepObject"}}}


@pytest.mark.parametrize(
    ("operation", "value", "media_type", "content"),
    [
        (body(STRING), "7", "application/json", b'"7"'),
        (body({"type": ["object", "null"]}), None, "application/json", b"null"),
        (body({"type": "object"}, "*/*"), MAP, "application/json", b'{"r":1,"g":2}'),
        (body(STRING, "text/plain"), "é", "text/plain; charset=utf-8", "é".encode()),
        (body(STRING, "text/csv; charset=latin-1"), "é", "text/csv; charset=latin-1", b"\xe9"),
        (body(None, "application/xml"), "<a/>", "application/xml", b"<a/>"),
        (body(None, "image/png"), "/wA=", "image/png", b"\xff\0"),
        (body(None, "image/*"), "data:image/gif;base64,/wA=", "image/gif", b"\xff\0"),
        (body(None, "application/jsonl", itemSchema=INTEGER), [1, 2], "application/jsonl", b"1\n2\n"),
        (body({}, FORM), {"a": MAP, "b": None}, FORM, b"a=%7B%22r%22%3A1%2C%22g%22%3A2%7D"),
        (body({}, FORM, **DEEP), {"a": [{"b": True}]}, FORM, b"a%5B0%5D%5Bb%5D=true"),
    ],
)
def test_a_body_is_written_in_its_media_type(operation, value, media_type, content):
    sent = request(tool(operation), {"body": value})
    assert (sent.headers["content-type"], sent.body) == (media_type, content)


def test_swagger_collection_formats():
    arrays = [
        {"name": name, "in": "query", "type": "array", "items": STRING, "collectionFormat": name}
        for name in ("csv", "ssv", "tsv", "pipes", "multi")
    ]
    sent = request(tool({"parameters": arrays}, version="2.0"), {each["name"]: LIST for each in arrays})
    assert sent.target == "/x?csv=a,b&ssv=a%20b&tsv=a%09b&pipes=a%7Cb&multi=a&multi=b"


def test_allow_reserved_never_lets_a_value_add_a_parameter():
    sent = request(tool({"parameters": [parameter("c", allowReserved=True)]}), {"c": "a/b:c&d=e#f+%20%"})
    assert sent.target == "/x?c=a/b:c%26d=e%23f%2B%20%25"


@pytest.mark.parametrize(
    ("compiled", "arguments"),
    [
        (styled("path", "simple", False), {"c": ".."}),
        (styled("path", "simple", False), {"c": ""}),
        (styled("path", "label", False), {"c": "."}),
        (tool({}, "/x/{a}{b}"), {"a": ".", "b": "."}),
        (tool({}, "/x/{+c}"), {"c": "a/../../b"}),
        (styled("header", "simple", False), {"c": "a\r\nb: c"}),
        (styled("header", "simple", False), {"c": ["a,b"]}),
        (styled("cookie", "cookie", True), {"c": "a; admin=1"}),
        (styled("query", "pipeDelimited", False), {"c": ["a|b"]}),
        (styled("query", "deepObject", True), {"c": {"a][b": 1}}),
        (tool({"parameters": [parameter("c"), parameter("org")]}), {"c": {"Org": "other"}}),
        (UPLOAD, {"body": {"files": ["plain text here"]}}),
        (PET, {"body": {"a><b": 1}}),
        (PET, {"body": {"name": "\0"}}),
    ],
    ids=lambda value: json.dumps(value) if isinstance(value, dict) else "",
)
def test_a_value_that_cannot_be_sent_faithfully_is_refused(compiled, arguments):
    with pytest.raises(Refused):
        request(compiled, arguments)
