import json

import pytest

from dataplane.protocol.notes import NOTES_KEY, with_notes
from dataplane.protocol.results import Result

OPEN = {"type": "object", "properties": {"id": {"type": "integer"}}}


def noted(structured, schema=None):
    body = b'{"content":[{"type":"text","text":"own"}]%b}' % (
        structured and b',"structuredContent":' + structured
    )
    definition = json.dumps({"outputSchema": schema} if schema else {}).encode()
    return bytes(with_notes(Result(body).noted("one").noted("two"), definition).json)


@pytest.mark.parametrize(
    ("structured", "expected"),
    [
        (b'{"id":1}', {NOTES_KEY: ["one", "two"], "id": 1}),
        (b"{ }", {NOTES_KEY: ["one", "two"]}),
        (b"[1]", {NOTES_KEY: ["one", "two"], "result": [1]}),
        (b'{"id":1,"_gateway_notes":["inner"]}', {NOTES_KEY: ["inner", "one", "two"], "id": 1}),
        (b"", None),
    ],
)
def test_a_note_is_in_the_text_and_leads_the_structured_content(structured, expected):
    result = json.loads(noted(structured))
    assert [block["text"] for block in result["content"]] == ["own", "one", "two"]
    assert json.dumps(result.get("structuredContent")) == json.dumps(expected)


def test_a_note_changes_no_digit():
    assert b"0.10000000000000000001" in noted(b'{"amount":0.10000000000000000001}')


@pytest.mark.parametrize(
    ("more", "has_notes"),
    [
        ({}, True),
        ({"additionalProperties": True}, True),
        ({"additionalProperties": False}, False),
        ({"additionalProperties": {"type": "integer"}}, False),
        ({"allOf": [{"maxProperties": 1}]}, False),
    ],
)
def test_a_note_never_breaks_a_listed_output_schema(more, has_notes):
    result = json.loads(noted(b'{"id":1}', OPEN | more))
    assert (NOTES_KEY in result["structuredContent"]) == has_notes
    assert result["content"][-1]["text"] == "two"
