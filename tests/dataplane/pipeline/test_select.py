import json

import pytest

from dataplane.errors import Refused
from dataplane.pipeline.steps.select import check, select

ROWS = [{"id": 2**70, "name": "a"}, {"id": 2, "name": "b"}]
PAGING = {"type": "text", "text": "HTTP 200 OK\nlink: <next>"}


def selected(expression, value=ROWS, structured=True, **rest):
    result = {"content": [{"type": "text", "text": json.dumps(value)}, PAGING], "_meta": {"a": 1}} | rest
    if structured:
        result["structuredContent"] = value if isinstance(value, dict) else {"result": value}
    return json.loads(select(json.dumps(result).encode(), expression))


@pytest.mark.parametrize(
    ("expression", "structured"), [("[].id", True), ("result[].id", True), ("[].id", False)]
)
def test_select_trims_both_forms_and_keeps_the_rest(expression, structured):
    assert selected(expression, structured=structured) == {
        "content": [{"type": "text", "text": f"[{2**70},2]"}, PAGING],
        "structuredContent": {"result": [2**70, 2]},
        "_meta": {"a": 1},
    }


def test_an_expression_that_matches_nothing_names_the_keys():
    assert "the keys rows" in selected("items", {"rows": ROWS})["content"][-1]["text"]


@pytest.mark.parametrize(
    "expression",
    ["abs(@)", " | ".join(["[@, @]"] * 60), "[to_string(@)]" + " | [join(@[0], [@[0], @[0]])]" * 30],
)
def test_an_expression_that_fails_or_runs_away_loses_nothing(expression):
    result = selected(expression)
    assert result["structuredContent"] == {"result": ROWS}
    assert "was not applied" in result["content"][-1]["text"]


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
