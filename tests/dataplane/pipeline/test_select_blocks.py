"""`select` drops a block of content only if the value that it selects from holds the same."""

import json

import pytest

from dataplane.pipeline.selecting import select
from dataplane.protocol.results import Result

PEOPLE = [{"name": name} for name in ("ann", "bob", "cy")]
WARNING = "WARNING: only 3 of 900 rows"


def selected(expression, texts, structured=None):
    result = {"content": [{"type": "text", "text": text} for text in texts]}
    result |= {"structuredContent": structured} if structured else {}
    return [
        block["text"]
        for block in json.loads(select(Result(json.dumps(result).encode()), expression).json)["content"]
    ]


@pytest.mark.parametrize("structured", [None, {"result": PEOPLE}])
def test_a_list_that_comes_as_one_block_for_each_item_is_a_list(structured):
    assert selected("[].name", map(json.dumps, PEOPLE), structured) == ['["ann","bob","cy"]']


def test_a_list_of_strings_is_not_repeated_beside_the_selection():
    assert selected("[0]", ["ann", "bob"], {"result": ["ann", "bob"]}) == ['"ann"']


@pytest.mark.parametrize("other", [WARNING, '{"more":true}'])
def test_a_block_that_is_no_copy_stays(other):
    assert selected("rows[0].name", [other], {"rows": PEOPLE}) == ['"ann"', other]


@pytest.mark.parametrize(
    ("expression", "kept"),
    [
        ("a", "[1234567890.123456789012,19.90,-0.10]"),
        ("max(a)", "1234567890.123456789012"),
        ("sort(a)[?@ > `1`]", "[19.90,1234567890.123456789012]"),
        ("sum(a)", "1234567909.923456789012"),
        ("abs(a[2])", "0.10"),
        ("[floor(d), ceil(d)]", "[12345678901234567890,12345678901234567891]"),
        ("to_string(a[1])", '"19.90"'),
        ("to_number(b)", "0.12345678901234567890"),
        ("c", "[1e999,123456789012345678901234567890]"),
    ],
)
def test_numbers_keep_every_digit(expression, kept):
    text = '{"a": [1234567890.123456789012, 19.90, -0.10], "b": "0.12345678901234567890",'
    text += '"d": 12345678901234567890.5, "c": [1e999, 123456789012345678901234567890]}'
    assert selected(expression, [text], None) == [kept]
