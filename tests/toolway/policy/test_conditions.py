from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from toolway.policy.conditions import Condition, _cel

KEYS = st.sampled_from(["a", "b", "size", "a-b"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(0, 3) | st.sampled_from(["", "a", "args.b"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=8,
)
STEPS = st.sampled_from(
    [".a", ".b", ".size", '["a-b"]', "['a']", "[0]", " .a", ". b", "//c\n.a", '["\\x61"]']
)
PATHS = st.lists(STEPS, max_size=3).map(lambda steps: "args" + "".join(steps))
FORMS = [
    *(
        "has({})",
        "!has( {} )",
        "{} == 1",
        "{} != true",
        "{}",
        "size({}) > 1",
        "{}.size() == 2",
        "{}.size () == 2",
    ),
    *("'a' in {}", "{}.exists(x, x == 'a')", "{}.all(args, has(args.a))", "({}).a == 1", "type({}) == list"),
    *(
        "'has(' == 'x' || ({}) == 1",
        "{} == {{'a': 1}}",
        "{}/1 == 1",
        "size({} + [1]) == 2",
        "{}.size//c\n() == 1",
    ),
]
ATOMS = st.builds(str.format, st.sampled_from(FORMS), PATHS)
SOURCES = st.builds(
    str.join, st.sampled_from([" && ", " || ", " == "]), st.lists(ATOMS, min_size=1, max_size=3)
)


@settings(max_examples=600)
@given(SOURCES, st.lists(st.dictionaries(KEYS, VALUES), min_size=3, max_size=3))
def test_giving_a_condition_only_the_fields_that_it_names_never_changes_its_outcome(source, samples):
    condition = Condition(source)
    for arguments in samples:
        try:
            whole = _cel().evaluate(source, {"args": arguments})
        except Exception:
            whole = None
        pruned = condition.evaluate({"args": arguments})
        assert (pruned if isinstance(pruned, bool) else None) is (whole if isinstance(whole, bool) else None)


def test_large_arguments_that_a_condition_does_not_read_are_never_copied():
    rows = [object()] * 1000
    arguments = {"body": {"amount": 5, "rows": rows}, "notes": rows, "file": rows}
    source = "args.body.amount <= 100 && size(args.body.rows) == 1000 && has(args.notes)"
    assert Condition(source).evaluate({"args": arguments}) is True


@pytest.mark.parametrize("arguments", [{"a": {"n": 1, "N": 500}}, {"a": {"n": 1}, "A": {"n": 500}}])
def test_a_field_given_in_another_case_fails_the_condition(arguments):
    assert "just that case" in Condition("args.a.n <= 100").evaluate({"args": arguments})
    assert "just that case" in Condition("has(args.force)").evaluate({"args": {"Force": True}})


@pytest.mark.parametrize("amount", ["5", None, True, [5], {"a": 1}, "\ud800"])
def test_a_value_of_another_type_fails_without_being_quoted(amount):
    outcome = Condition("args.amount <= 100").evaluate({"args": {"amount": amount}})
    assert isinstance(outcome, str)
    assert "5" not in outcome


@pytest.mark.parametrize(("amount", "small"), [(100, True), (100.0, True), (100.5, False), (10**30, False)])
def test_numbers_compare_whatever_their_form(amount, small):
    assert Condition("args.amount <= 100").evaluate({"args": {"amount": amount}}) is small


@pytest.mark.parametrize(
    ("source", "mistake"),
    [
        ("args.amount <=", "Syntax error"),
        ("arguments.amount < 5", "'arguments' is not defined"),
        ("tool.readonly", "tool has no field 'readonly'"),
        ("caller.email == 'a'", "caller has no field 'email'"),
        ("args.path.startswith('/')", "no function 'startswith'"),
        ("(" * 500 + "true" + ")" * 500, "nests deeper"),
        ("true && " * 1000 + "true", "longer than"),
    ],
)
def test_a_condition_that_could_never_work_is_found_out_early(source, mistake):
    assert mistake in Condition(source).mistake()


@pytest.mark.parametrize(
    "source",
    [
        "args.to.all(x, x.lowerAscii().endsWith('@example.com'))",
        "args.path.startsWith('/a') && !args.path.contains('..') && args.path.matches('^/[a-z]$')",
        "int(args.n) < 5 && double(args.n) > 1.0 && string(args.n) == '2' && type(args.n) == int",
        "timestamp(args.at) - duration('1h') < timestamp('2031-01-01T00:00:00Z')",
        "args.path.split('/')[1] == 'a' && args.to.filter(x, size(x) > 1).size() == 1",
        "args.path != 'tool.other' && tool.read_only",
        " || ".join(["args.n==2"] * 300),
    ],
    ids=range(7),
)
def test_ordinary_conditions_are_accepted_and_hold(source):
    arguments = {"to": ["A@Example.com"], "path": "/a", "n": 2, "at": "2030-01-01T00:00:00Z"}
    assert Condition(source).mistake() == ""
    assert Condition(source).evaluate({"args": arguments, "tool": {"read_only": True}}) is True


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ('tool.method == "delete"', "as 'DELETE'"),
        ("tool.method != 'Get'", "as 'GET'"),
        ("tool.method in ['POST', 'put']", "as 'PUT'"),
        ("tool.kind == 'tools'", "never 'tools'"),
        ("tool.method in ['GET', ''] && tool.kind == 'tool'", None),
        ("tool.method.lowerAscii() == 'get' || args.tool.method == 'get'", None),
        ("tool.method == 'get'.upperAscii()", None),
    ],
)
def test_a_comparison_that_can_never_hold_is_named(source, cause):
    found = Condition(source).futile_test()
    assert cause in found if cause else not found


@pytest.mark.parametrize("step", [".a", "['a']"])
def test_fields_nested_too_deeply_are_refused_with_the_cause(step):
    assert "nest deeper than 100 levels" in Condition("args" + step * 800).mistake()
    assert not Condition("args" + step * 100).mistake()


@pytest.mark.parametrize(
    ("amount", "fits"), [("100.00", True), ("99.999999999999999999", True), ("100.000000000000000001", False)]
)
def test_digits_beyond_a_float_do_not_slip_past_a_bound(amount, fits):
    assert Condition("args.amount <= 100").evaluate({"args": {"amount": Decimal(amount)}}) is fits


def test_a_loop_over_many_items_runs_only_where_it_can_be_stopped():
    once, twice = Condition("args.a.all(x, x > 0)"), Condition("args.a.all(x, args.a.exists(y, y == x))")
    some, many = ({"args": {"a": [1] * count, "unread": [0] * 9999}} for count in (100, 1000))
    assert (once.evaluate(some), once.evaluate(many, bounded=False)) == (True, True)
    assert once.evaluate(many) == twice.evaluate(some) == "the arguments are too large for it"


@pytest.mark.parametrize(
    ("source", "is_heavy"),
    [
        ("args.text.split(',').size() > 9", True),
        ("args.text.replace('a', args.text) == ''", True),
        ("args.text.matches(args.text)", True),
        ("args.text.replace('a', 'b').matches('^b+$')", False),
    ],
)
def test_a_condition_without_a_loop_can_be_heavy_on_a_long_text(source, is_heavy):
    assert Condition(source).is_heavy({"text": "a" * 30_000}) == is_heavy
    assert not Condition(source).is_heavy({"text": "a" * 1000})
