import json

import pytest

from dataplane.errors import Refused
from dataplane.pipeline.selecting import check, select
from dataplane.protocol.results import Result

ROWS = [{"id": 2**70, "name": "a"}, {"id": 2, "name": "b"}]
PAGING = {"type": "text", "text": "HTTP 200 OK\nlink: <next>"}


def selected(expression, value=ROWS, structured=True, **rest):
    result = {"content": [{"type": "text", "text": json.dumps(value)}, PAGING], "_meta": {"a": 1}} | rest
    if structured:
        result["structuredContent"] = value if isinstance(value, dict) else {"result": value}
    kept = select(Result(json.dumps(result).encode()), expression)
    return json.loads(kept.json) | ({"notes": " ".join(kept.notes)} if kept.notes else {})


@pytest.mark.parametrize(
    ("expression", "structured"), [("[].id", True), ("result[].id", True), ("[].id", False)]
)
def test_select_trims_both_forms_and_keeps_the_rest(expression, structured):
    assert selected(expression, structured=structured) == {
        "content": [{"type": "text", "text": f"[{2**70},2]"}, PAGING],
        "structuredContent": {"result": [2**70, 2]},
        "_meta": {"a": 1},
    }


@pytest.mark.parametrize(
    ("expression", "value", "told"),
    [
        ("items", {"rows": ROWS}, "no `items` in an object with the keys rows"),
        ("items[].name", ROWS, "no `items` in a list of 2 items, the first of which is an object with"),
        ("[].title", ROWS, "no `title` in an object with the keys id, name"),
        ("[].{id: id, title: title}", ROWS, "Part of `select` matched nothing. There is no `title`"),
        ("[].id", {"rows": ROWS}, "The result is an object with the keys rows"),
        ("[?name == 'c']", ROWS, "The result is a list of 2 items"),
    ],
)
def test_an_expression_that_matches_nothing_does_not_look_like_an_empty_result(expression, value, told):
    assert told in selected(expression, value)["notes"]


@pytest.mark.parametrize("value", [[], [{"id": 1}, {"other": 2}]])
def test_an_empty_result_and_an_optional_field_need_no_note(value):
    assert "notes" not in selected("[].id", value)


@pytest.mark.parametrize(
    "expression",
    ["abs(@)", " | ".join(["[@, @]"] * 60), "[to_string(@)]" + " | [join(@[0], [@[0], @[0]])]" * 30],
)
def test_an_expression_that_fails_or_runs_away_loses_nothing(expression):
    result = selected(expression)
    assert result["structuredContent"] == {"result": ROWS}
    assert "was not applied" in result["notes"]


def test_a_large_result_can_be_filtered_and_reshaped():
    rows = [{"id": n, "ok": n % 2} for n in range(50_000)]
    kept = selected("[?ok == `1` && id > `-1`].{n: id}", rows, structured=False)["structuredContent"]
    assert len(kept["result"]) == 25_000


def test_an_error_is_left_whole():
    assert selected("[].id", isError=True)["structuredContent"] == {"result": ROWS}


@pytest.mark.parametrize("expression", ["a[", "", 7, "(" * 999, "a" * 2_000])
def test_a_bad_expression_is_refused_before_the_call(expression):
    with pytest.raises(Refused, match="JMESPath"):
        check(expression)
